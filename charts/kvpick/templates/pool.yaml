{{- $pool := include "kvpick.pool" . -}}
{{- if .Values.pool.create }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
{{ include "kvpick.metadata" (dict "root" . "name" $pool) }}
  {{- with .Values.pool.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  selector:
    matchLabels: {{ include "kvpick.poolLabels" . }}
  targetPorts:
    {{- range .Values.pool.targetPorts }}
    - number: {{ int . }}
    {{- end }}
  {{- /* Older releases of the CRD lack this field. */}}
  {{- with .Values.pool.appProtocol }}
  appProtocol: {{ . }}
  {{- end }}
  endpointPickerRef:
    name: {{ include "kvpick.name" . }}
    port: {number: 9002}
    failureMode: {{ .Values.pool.failureMode }}
{{- end }}
{{- if .Values.prefixIndex.create }}
---
apiVersion: kvpick.dev/v1alpha1
kind: PrefixIndex
{{ include "kvpick.metadata" (dict "root" .) }}
spec:
  poolRef: {name: {{ quote $pool }}}
{{- end }}
