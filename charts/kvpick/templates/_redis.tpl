{{- define "kvpick.bundledRedis" -}}
{{ if and .Values.redis.enabled (not .Values.redis.url) }}true{{ end }}
{{- end }}

{{- define "kvpick.redisSelector" -}}
app.kubernetes.io/name: {{ include "kvpick.appName" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: redis
{{- end }}

{{/* The keys of the chart's own Secret, as a JSON list. They are those for which the user names no Secret. */}}
{{- define "kvpick.generatedKeys" -}}
{{- $v := .Values -}}
{{- $keys := list -}}
{{- if and (or $v.redis.enabled $v.redis.url) (not $v.indexSecret.name) }}{{ $keys = append $keys "index-secret" }}{{ end -}}
{{- if and (include "kvpick.bundledRedis" .) (not $v.redis.passwordSecret.name) }}{{ $keys = append $keys "password" }}{{ end -}}
{{ toJson $keys }}
{{- end }}

{{/* Without a cluster, the chart cannot see the Secret's values, and any that it made up would differ at every render. */}}
{{- define "kvpick.podsFillSecret" -}}
{{- if include "kvpick.generatedKeys" . | fromJsonArray -}}
  {{- if not (include "kvpick.lookup" (list . "Secret" (include "kvpick.name" .)) | fromJson) -}}
    {{- if not (include "kvpick.live" .) }}true{{ end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/*
Helm cannot remove an init container that another tool applied, and no pod would start if that lost its right to read the
Secret. So a release that was taken over from a render keeps both.
*/}}
{{- define "kvpick.hasSecretContainer" -}}
{{- if include "kvpick.podsFillSecret" . -}}
  true
{{- else if include "kvpick.generatedKeys" . | fromJsonArray -}}
  {{- $deployment := lookup "apps/v1" "Deployment" .Release.Namespace (include "kvpick.name" .) -}}
  {{- range dig "metadata" "managedFields" list $deployment -}}
    {{- if and (not (contains "helm" .manager)) (contains "fill-secret" (toJson .fieldsV1)) }}true{{ end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "kvpick.secretContainer" -}}
name: fill-secret
{{ include "kvpick.image" . }}
command: [python3, -c, {{ .Files.Get "files/fill_secret.py" | toJson }}]
args: {{ concat (list .Release.Namespace (include "kvpick.name" .)) (include "kvpick.generatedKeys" . | fromJsonArray) | toJson }}
terminationMessagePolicy: FallbackToLogsOnError
# The picker's own amounts add nothing to the pod's, and keep its quality of service class.
resources: {{ include "kvpick.resources" . }}
securityContext: {{- include "kvpick.containerSecurity" . | nindent 2 }}
{{- end }}

{{/* Takes the root context, the user's {name, key}, and the key that the generated Secret has in its place. */}}
{{- define "kvpick.secretRef" -}}
{{- $given := index . 1 -}}
{{- $generated := dict "name" (include "kvpick.name" (first .)) "key" (last .) -}}
{{ dict "secretKeyRef" (empty $given.name | ternary $generated $given) | toJson }}
{{- end }}

{{- define "kvpick.redisEnv" -}}
{{- $v := .Values -}}
{{- if or $v.redis.enabled $v.redis.url }}
- name: KVPICK_REDIS_URL
  value: {{ $v.redis.url | default (printf "redis://%s-redis:6379" (include "kvpick.name" .)) | quote }}
- name: KVPICK_INDEX_SECRET
  valueFrom: {{ include "kvpick.secretRef" (list . $v.indexSecret "index-secret") }}
{{- if or (not $v.redis.url) $v.redis.passwordSecret.name }}
- name: KVPICK_REDIS_PASSWORD
  valueFrom: {{ include "kvpick.secretRef" (list . $v.redis.passwordSecret "password") }}
{{- end }}
{{- end }}
{{- end }}
