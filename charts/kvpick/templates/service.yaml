apiVersion: v1
kind: Service
{{ include "kvpick.metadata" (dict "root" .) }}
spec:
  selector: {{- include "kvpick.pickerSelector" . | nindent 4 }}
  ports:
    - name: grpc-ext-proc
      port: 9002
      targetPort: 9002
      appProtocol: {{ .Values.tls.enabled | ternary "http2" "kubernetes.io/h2c" }}
    - {name: http-metrics, port: 9090, targetPort: 9090}
{{- if .Values.serviceMonitor.create }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "kvpick.metadata" (dict "root" . "labels" .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "kvpick.pickerSelector" . | nindent 6 }}
  endpoints:
    - {port: http-metrics, path: /metrics}
{{- end }}
