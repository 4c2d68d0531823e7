{{- range include "kvpick.pools" . | fromJsonArray }}
{{- if .create }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
{{ include "kvpick.metadata" (dict "root" $ "name" .name) }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  selector:
    matchLabels: {{ toJson .matchLabels }}
  targetPorts:
    {{- range .targetPorts }}
    - number: {{ int . }}
    {{- end }}
  {{- /* Older releases of the CRD lack this field. */}}
  {{- with .appProtocol }}
  appProtocol: {{ . }}
  {{- end }}
  endpointPickerRef:
    name: {{ include "kvpick.name" $ }}
    port: {number: {{ int .port }}}
    failureMode: {{ .failureMode }}
{{- end }}
{{- if $.Values.prefixIndex.create }}
---
apiVersion: kvpick.dev/v1alpha1
kind: PrefixIndex
{{ include "kvpick.metadata" (dict "root" $ "suffix" .suffix) }}
spec:
  poolRef: {name: {{ quote .name }}}
{{- end }}
{{- end }}
