{{- if eq .Values.provider "standalone" }}
apiVersion: v1
kind: ConfigMap
{{ include "kvpick.metadata" (dict "root" . "suffix" "-envoy" "component" "proxy") }}
data:
  envoy.yaml: |
    {{- include "kvpick.envoyConfig" . | nindent 4 }}
---
# Apart from the picker's Service, so that a load balancer exposes neither ext-proc nor metrics.
apiVersion: v1
kind: Service
{{ include "kvpick.metadata" (dict "root" . "suffix" "-proxy" "component" "proxy") }}
spec:
  type: {{ .Values.standalone.serviceType }}
  selector: {{- include "kvpick.pickerSelector" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: 8080, appProtocol: http}
{{- end }}
