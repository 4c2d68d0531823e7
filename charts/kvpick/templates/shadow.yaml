{{- $route := (.Values.shadow).httpRoute | default dict -}}
{{- if and (include "kvpick.shadowPort" .) $route.parentRefs }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "kvpick.metadata" (dict "root" . "suffix" "-shadow") }}
spec:
  parentRefs: {{ toJson $route.parentRefs }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - filters: {{- include "kvpick.mirrorFilter" . | nindent 8 }}
      {{- range $key := list "backendRefs" "matches" "timeouts" }}
      {{- with get $route $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
{{- end }}
