{{/* It is empty outside shadow mode. After --reuse-values, `shadow` and `recordTrace` may lack their defaults. */}}
{{- define "kvpick.shadowPort" -}}
{{ if (.Values.shadow).enabled }}{{ .Values.shadow.port | default 8090 | int }}{{ end }}
{{- end }}

{{- define "kvpick.mirrorFilter" -}}
- type: RequestMirror
  requestMirror:
    backendRef: {name: {{ include "kvpick.name" . }}, port: {{ include "kvpick.shadowPort" . }}}
{{- end }}

{{/* These are refused and not ignored, because ignoring them would delete the route of a release that serves traffic. */}}
{{- define "kvpick.checkShadow" -}}
{{- $v := .Values -}}
{{- $route := ($v.shadow).httpRoute | default dict -}}
{{- if include "kvpick.shadowPort" . -}}
  {{- if ne $v.provider "none" -}}
    {{- fail (printf "provider=%s prepares a gateway to route through kvpick: with shadow.enabled, leave provider at none" $v.provider) -}}
  {{- else if $v.httpRoute.create -}}
    {{- fail "httpRoute.create would route real traffic through kvpick: with shadow.enabled, use shadow.httpRoute" -}}
  {{- else if eq (toString $v.responseBodies) "false" -}}
    {{- fail "responseBodies=false patches the gateway's route: with shadow.enabled, remove it" -}}
  {{- else if ne (empty $route.parentRefs) (empty $route.backendRefs) -}}
    {{- fail "shadow.httpRoute needs both parentRefs and backendRefs" -}}
  {{- end -}}
  {{- range $pool := include "kvpick.pools" . | fromJsonArray -}}
    {{- if .engineEventPorts -}}
      {{- fail "engineEventPorts would close ports of the model pods to your present router: with shadow.enabled, remove it" -}}
    {{- end -}}
    {{- range $route.backendRefs -}}
      {{- $here := eq (.namespace | default $.Release.Namespace) $.Release.Namespace -}}
      {{- if and $pool.create $here (eq (toString .kind) "InferencePool") (eq (toString .name) $pool.name) -}}
        {{- fail (printf "shadow.httpRoute.backendRefs names the pool %s, whose picker is kvpick: name your present backend" .name) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "kvpick.traceBytes" -}}
{{- $size := .Values.recordTrace.maxBytes | default "1GiB" -}}
{{- if kindIs "string" $size -}}
  {{- $units := dict "" 1 "KiB" 1024 "MiB" 1048576 "GiB" 1073741824 -}}
  {{- mul (regexFind "^[0-9]+" $size | atoi) (get $units (regexFind "[A-Za-z]*$" $size)) -}}
{{- else -}}
  {{- int64 $size -}}
{{- end -}}
{{- end }}

{{/* The kubelet evicts a pod whose emptyDir passes its limit, so the limit leaves room above the trace's own. */}}
{{- define "kvpick.traceVolume" -}}
{{- $limit := printf "%dMi" (add 64 (div (include "kvpick.traceBytes" .) 1048576)) -}}
{{- $source := .Values.recordTrace.volume | default (dict "emptyDir" (dict "sizeLimit" $limit)) -}}
{{ set (deepCopy $source) "name" "traces" | toJson }}
{{- end }}
