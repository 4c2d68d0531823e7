apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "kvpick.metadata" (dict "root" .) }}
spec:
  # A minimum would block a node's drain at one replica, and so would guarding a pod that is not ready.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvpick.pickerSelector" . | nindent 6 }}
{{- if .Values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "kvpick.metadata" (dict "root" .) }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "kvpick.name" . }}}
  minReplicas: {{ int .Values.replicas }}
  maxReplicas: {{ int .Values.autoscaling.maxReplicas }}
  metrics:
    # The picker's own core is the limit. An average with a sidecar would hide it.
    - type: ContainerResource
      containerResource:
        name: cpu
        container: picker
        target: {type: Utilization, averageUtilization: {{ int .Values.autoscaling.targetCPUUtilizationPercentage }}}
{{- end }}
