{{/* A Service's name must begin with a letter, hold no dot and leave room for a suffix. A release's need not. */}}
{{- define "kvpick.name" -}}
{{- $name := contains "kvpick" .Release.Name | ternary .Release.Name (printf "%s-kvpick" .Release.Name) -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,51}$" $name -}}
{{ $name }}
{{- else -}}
kvpick-{{ .Release.Name | replace "." "-" | trunc 36 | trimAll "-" }}-{{ sha256sum .Release.Name | trunc 8 }}
{{- end -}}
{{- end }}

{{- define "kvpick.pool" -}}
{{ .Values.pool.name | default .Release.Name }}
{{- end }}

{{/* The default is here because Helm would merge one in values.yaml into the user's labels. */}}
{{- define "kvpick.poolLabels" -}}
{{ .Values.pool.matchLabels | default (dict "app" (include "kvpick.pool" .)) | toJson }}
{{- end }}

{{- define "kvpick.poolRef" -}}
{group: inference.networking.k8s.io, kind: InferencePool, name: {{ include "kvpick.pool" . | quote }}}
{{- end }}

{{/*
Whether to add GKE's two policies. A pool that someone else made usually has its own, and the chart does not know its
port. A release that has them already keeps them, because without them GKE would find no healthy model pod.
*/}}
{{- define "kvpick.gkePolicies" -}}
{{- $wanted := toString .Values.pool.gkePolicies -}}
{{- if and (eq .Values.provider "gke") (ne $wanted "false") -}}
  {{- if or .Values.pool.create (eq $wanted "true") -}}
    true
  {{- else if and .Release.IsUpgrade (.Capabilities.APIVersions.Has "networking.gke.io/v1/HealthCheckPolicy") -}}
    {{- if lookup "networking.gke.io/v1" "HealthCheckPolicy" .Release.Namespace (include "kvpick.name" .) }}true{{ end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "kvpick.pickerSelector" -}}
app.kubernetes.io/name: kvpick
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: picker
{{- end }}

{{- define "kvpick.labels" -}}
app.kubernetes.io/name: kvpick
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root context as `root`, and optionally a `name`, `suffix`, `namespace`, `component` and `labels`. */}}
{{- define "kvpick.metadata" -}}
{{- $own := include "kvpick.labels" .root | fromYaml -}}
{{- $_ := set $own "app.kubernetes.io/component" (.component | default "picker") -}}
metadata:
  name: {{ .name | default (print (include "kvpick.name" .root) (.suffix | default "")) | quote }}
  namespace: {{ .namespace | default .root.Release.Namespace | quote }}
  labels: {{- merge $own (.labels | default dict) | toYaml | nindent 4 }}
{{- end }}

{{- define "kvpick.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/*
GKE learns that a pod is leaving only from failed health checks, so the default delay is longer there. A number from a
values file is a float, as the default is, so only a 5 from --set or in quotes is known to be the user's.
*/}}
{{- define "kvpick.drainDelay" -}}
{{- $delay := .Values.shutdown.delaySeconds -}}
{{- $chosen := or (ne (toString $delay) "5") (typeIs "int64" $delay) (typeIs "string" $delay) -}}
{{ and (eq .Values.provider "gke") (not $chosen) | ternary 30 (int $delay) }}
{{- end }}

{{/* The user's --fallback-endpoints, from `flags` or else from `env`. It is empty if the user has not set it. */}}
{{- define "kvpick.givenFallbacks" -}}
{{- $given := "" -}}
{{- range .Values.env }}{{ if eq .name "KVPICK_FALLBACK_ENDPOINTS" }}{{ $given = .value | default "unknown" }}{{ end }}{{ end -}}
{{- $flag := get (.Values.flags | default dict) "fallback-endpoints" -}}
{{ kindIs "invalid" $flag | ternary "" (toString $flag) | default $given }}
{{- end }}

{{- define "kvpick.args" -}}
{{- $v := .Values -}}
{{- $flags := dict "pool-name" (include "kvpick.pool" .) "pool-namespace" .Release.Namespace -}}
{{- $_ := set $flags "secure-serving" $v.tls.enabled -}}
{{- $_ = set $flags "drain-delay" (printf "%ss" (include "kvpick.drainDelay" .)) -}}
{{- $_ = set $flags "drain-timeout" (printf "%ds" (int $v.shutdown.timeoutSeconds)) -}}
{{- with $v.workers }}{{ $_ = set $flags "workers" . }}{{ end -}}
{{- if $v.prefixIndex.create }}{{ $_ = set $flags "prefix-index" (include "kvpick.name" .) }}{{ end -}}
{{- if $v.tls.secretName }}{{ $_ = set $flags "cert-path" "/etc/kvpick/tls" }}{{ end -}}
{{- if $v.engineApiKeySecret.name }}{{ $_ = set $flags "engine-api-key-file" "/etc/kvpick/engine/api-key" }}{{ end -}}
{{- if ($v.engineTls).enabled -}}
  {{- $_ = set $flags "engine-tls" true -}}
  {{- if eq (toString $v.engineTls.verify) "false" }}{{ $_ = set $flags "engine-tls-verify" false }}{{ end -}}
  {{- if ($v.engineTls.caSecret).name }}{{ $_ = set $flags "engine-ca-file" "/etc/kvpick/engine-ca/ca.crt" }}{{ end -}}
{{- end -}}
{{- /* Istio's routes retry a refused connection twice by default, and take the next endpoint of the list each time. */ -}}
{{- if and (eq $v.provider "istio") (not (include "kvpick.givenFallbacks" .)) }}{{ $_ = set $flags "fallback-endpoints" 2 }}{{ end -}}
{{- with $v.tokenizer.hubName }}{{ $_ = set $flags "tokenizer" . }}{{ end -}}
{{- if $v.tokenizer.volume }}{{ $_ = set $flags "tokenizer" (clean (print "/tokenizer/" $v.tokenizer.path)) }}{{ end -}}
{{- /* `merge` would take false and 0 for unset. */ -}}
{{- range $name, $value := $v.flags }}{{ $_ = set $flags $name $value }}{{ end -}}
- serve
{{- range $name, $value := $flags }}
{{- range $each := kindIs "slice" $value | ternary $value (list $value) }}
{{- if kindIs "string" $each }}
- {{ printf "--%s=%s" $name $each | toJson }}
{{- else if not (kindIs "invalid" $each) }}
{{- /* Printed plainly, a large number would get an exponent and a map would not be JSON. */}}
- {{ printf "--%s=%s" $name (toRawJson $each) | toJson }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Mistakes that span several values. The schema could refuse them, but not say what to change. */}}
{{- define "kvpick.check" -}}
{{- $v := .Values -}}
{{- $instead := dict "pool-name" "pool.name" "pool-namespace" "helm's --namespace" "secure-serving" "tls.enabled"
  "prefix-index" "prefixIndex.create" "drain-delay" "shutdown.delaySeconds" "drain-timeout" "shutdown.timeoutSeconds"
  "proxy-port" "provider=standalone" "redis-url" "redis.url" "index-secret" "indexSecret"
  "workers" "the value workers" "engine-tls" "engineTls.enabled" "engine-tls-verify" "engineTls.verify"
  "engine-ca-file" "engineTls.caSecret" -}}
{{- range $name, $_ := $v.flags -}}
  {{- if hasKey $instead $name -}}
    {{- fail (printf "flags.%s must agree with other objects of the chart: use %s" $name (get $instead $name)) -}}
  {{- else if has $name (list "grpc-port" "grpc-health-port" "metrics-port") -}}
    {{- fail (printf "flags.%s cannot be set: the Service, probes and policies name the default port" $name) -}}
  {{- end -}}
{{- end -}}
{{- if and $v.tokenizer.hubName $v.tokenizer.volume -}}
  {{- fail "set tokenizer.hubName or tokenizer.volume, not both" -}}
{{- else if and $v.tokenizer.path (not $v.tokenizer.volume) -}}
  {{- fail "tokenizer.path is a folder within tokenizer.volume: set that too" -}}
{{- else if and $v.tls.secretName (not $v.tls.enabled) -}}
  {{- fail "tls.secretName needs tls.enabled=true" -}}
{{- else if and (eq $v.provider "envoy") (not $v.tls.enabled) -}}
  {{- fail "Envoy AI Gateway and agentgateway always use TLS to the picker: set tls.enabled=true" -}}
{{- else if and (($v.engineTls).caSecret).name (not $v.engineTls.enabled) -}}
  {{- fail "engineTls.caSecret needs engineTls.enabled=true" -}}
{{- else if and (($v.engineTls).caSecret).name (eq (toString $v.engineTls.verify) "false") -}}
  {{- fail "engineTls.caSecret has no effect with engineTls.verify=false: set only one" -}}
{{- else if and (has $v.provider (list "envoy" "nginx" "standalone")) (regexMatch "[1-9]" (include "kvpick.givenFallbacks" .)) -}}
  {{- fail (printf "fallback-endpoints does not work with provider=%s, whose gateway takes one address: remove it from flags or env" $v.provider) -}}
{{- else if and $v.httpRoute.create (not $v.httpRoute.parentRefs) -}}
  {{- fail "httpRoute.create needs a Gateway: set httpRoute.parentRefs[0].name" -}}
{{- else if and $v.networkPolicy.engineEventPorts (not $v.pool.create) (not $v.pool.matchLabels) -}}
  {{- fail "networkPolicy.engineEventPorts needs the existing pool's pool.matchLabels and pool.targetPorts" -}}
{{- else if and $v.autoscaling.enabled (or (lt (int $v.replicas) 1) (gt (int $v.replicas) (int $v.autoscaling.maxReplicas))) -}}
  {{- fail "with autoscaling, replicas must be from 1 to autoscaling.maxReplicas" -}}
{{- else if and $v.autoscaling.enabled (eq (include "kvpick.waitSource" .) "keda") (not $v.autoscaling.wait.prometheusAddress) -}}
  {{- fail "KEDA reads the wait from Prometheus: set autoscaling.wait.prometheusAddress" -}}
{{- end -}}
{{- end }}
