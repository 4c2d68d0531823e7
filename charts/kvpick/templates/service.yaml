apiVersion: v1
kind: Service
{{ include "kvpick.metadata" (dict "root" .) }}
  {{- with include "kvpick.claimPlainName" . }}
  annotations: {kvpick.dev/alias: {{ quote . }}}
  {{- end }}
spec:
  selector: {{- include "kvpick.pickerSelector" . | nindent 4 }}
  ports:
    {{- range include "kvpick.pools" . | fromJsonArray }}
    - name: {{ include "kvpick.portName" . }}
      port: {{ int .port }}
      targetPort: {{ int .port }}
      appProtocol: {{ $.Values.tls.enabled | ternary "http2" "kubernetes.io/h2c" }}
    {{- end }}
    {{- with include "kvpick.shadowPort" . }}
    - {name: http-shadow, port: {{ . }}, targetPort: {{ . }}, appProtocol: http}
    {{- end }}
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
    - port: http-metrics
      path: /metrics
      {{- with .Values.serviceMonitor.interval }}
      interval: {{ . }}
      {{- end }}
{{- end }}
