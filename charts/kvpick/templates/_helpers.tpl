{{- define "kvpick.serviceAccount" -}}
{{ (.Values.serviceAccount).name | default (include "kvpick.name" .) }}
{{- end }}

{{- define "kvpick.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "kvpick.pickerSelector" -}}
app.kubernetes.io/name: {{ include "kvpick.appName" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: picker
{{- end }}

{{- define "kvpick.labels" -}}
app.kubernetes.io/name: {{ include "kvpick.appName" . | quote }}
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
  labels: {{- merge $own (.labels | default dict) (.root.Values.commonLabels | default dict) | toYaml | nindent 4 }}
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
{{- $flags := dict "pool-namespace" .Release.Namespace -}}
{{- $_ := set $flags "secure-serving" $v.tls.enabled -}}
{{- range include "kvpick.pools" . | fromJsonArray -}}
  {{- if $v.pools -}}
    {{- $_ = set $flags "pool" (append ($flags.pool | default list) (printf "%s=%d" .name (int .port))) -}}
  {{- else -}}
    {{- $_ = set $flags "pool-name" .name -}}
  {{- end -}}
{{- end -}}
{{- if and $v.pools (eq $v.provider "standalone") }}{{ $_ = set $flags "front-port" (include "kvpick.frontPort" .) }}{{ end -}}
{{- $_ = set $flags "drain-delay" (printf "%ss" (include "kvpick.drainDelay" .)) -}}
{{- $_ = set $flags "drain-timeout" (printf "%ds" (int $v.shutdown.timeoutSeconds)) -}}
{{- with include "kvpick.shadowPort" . }}{{ $_ = set $flags "shadow-port" . }}{{ end -}}
{{- if ($v.recordTrace).enabled -}}
  {{- /* Replicas may share the volume, so each has a file of its own. */ -}}
  {{- $_ = set $flags "record-trace" "/var/lib/kvpick/traces/$(POD_NAME).jsonl" -}}
  {{- $_ = set $flags "record-trace-max-bytes" (include "kvpick.traceBytes" .) -}}
{{- end -}}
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
{{- with $v.tokenizer.revision }}{{ $_ = set $flags "tokenizer-revision" . }}{{ end -}}
{{- if and $v.tokenizer.volume (or $v.tokenizer.path (not $v.tokenizer.models)) -}}
  {{- $_ = set $flags "tokenizer" (clean (print "/tokenizer/" $v.tokenizer.path)) -}}
{{- end -}}
{{- range $model, $source := $v.tokenizer.models -}}
  {{- $source = empty $v.tokenizer.volume | ternary $source (clean (print "/tokenizer/" $source)) -}}
  {{- $_ = set $flags "model-tokenizer" (append (get $flags "model-tokenizer" | default list) (printf "%s=%s" $model $source)) -}}
{{- end -}}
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
  "engine-ca-file" "engineTls.caSecret" "pool" "pools" "front-port" "provider=standalone"
  "shadow-port" "shadow.enabled and shadow.port" "record-trace" "recordTrace.enabled"
  "record-trace-max-bytes" "recordTrace.maxBytes" -}}
{{- $known := .Files.Get "files/flags.txt" | trim | splitList "\n" -}}
{{- range $name, $value := $v.flags -}}
  {{- if kindIs "invalid" $value -}}
    {{- /* A null removes a flag, so nothing reaches the pod. */ -}}
  {{- else if not (has $name $known) -}}
    {{- fail (printf "flags.%s is not a flag of kvpick serve: see docs/configuration.md" $name) -}}
  {{- else if and (eq $name "redis-password") (not (regexMatch `^\$\(\w+\)$` (toString $value))) -}}
    {{- fail "flags.redis-password would be visible in the pod's arguments: use redis.passwordSecret" -}}
  {{- else if hasKey $instead $name -}}
    {{- fail (printf "flags.%s must agree with other objects of the chart: use %s" $name (get $instead $name)) -}}
  {{- else if has $name (list "grpc-port" "grpc-health-port" "metrics-port") -}}
    {{- fail (printf "flags.%s cannot be set: the Service, probes and policies name the default port" $name) -}}
  {{- end -}}
{{- end -}}
{{- include "kvpick.checkShadow" . -}}
{{- include "kvpick.checkPools" . -}}
{{- if eq (toString $v.enabled) "false" -}}
  {{- fail (printf "enabled=false works through the umbrella chart: give this dependency `condition: %s.enabled`" .Chart.Name) -}}
{{- else if and (eq (toString ($v.serviceAccount).create) "false") (not $v.serviceAccount.name) -}}
  {{- fail "serviceAccount.create=false needs serviceAccount.name" -}}
{{- else if and $v.tokenizer.revision (not $v.tokenizer.hubName) -}}
  {{- fail "tokenizer.revision is a revision of tokenizer.hubName: set that too" -}}
{{- else if and $v.tokenizer.hubName $v.tokenizer.volume -}}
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
{{- else if and $v.autoscaling.enabled (or (lt (int $v.replicas) 1) (gt (int $v.replicas) (int $v.autoscaling.maxReplicas))) -}}
  {{- fail "with autoscaling, replicas must be from 1 to autoscaling.maxReplicas" -}}
{{- else if and $v.autoscaling.enabled (eq (include "kvpick.waitSource" .) "keda") (not $v.autoscaling.wait.prometheusAddress) -}}
  {{- fail "KEDA reads the wait from Prometheus: set autoscaling.wait.prometheusAddress" -}}
{{- end -}}
{{- end }}
