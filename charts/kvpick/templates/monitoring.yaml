{{- if .Values.dashboard.create }}
apiVersion: v1
kind: ConfigMap
{{ include "kvpick.metadata" (dict "root" . "suffix" "-dashboard" "labels" .Values.dashboard.labels) }}
data:
  kvpick.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- if .Values.prometheusRule.create }}
{{- /* These are the labels that the Prometheus Operator gives the ServiceMonitor's targets. */}}
{{- $own := printf "namespace=%q,job=%q" .Release.Namespace (include "kvpick.name" .) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "kvpick.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) }}
spec: {{ .Files.Get "files/alerts.yaml" | replace `job=~".*kvpick.*"` $own | fromYaml | toJson }}
{{- end }}
