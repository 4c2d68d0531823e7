{{- define "kvpick.bundledRedis" -}}
{{ if and .Values.redis.enabled (not .Values.redis.url) }}true{{ end }}
{{- end }}

{{- define "kvpick.redisSelector" -}}
app.kubernetes.io/name: kvpick
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: redis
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
