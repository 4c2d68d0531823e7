apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "kvpick.metadata" (dict "root" .) }}
spec:
  # A minimum would block a node's drain at one replica, and so would guarding a pod that is not ready.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvpick.pickerSelector" . | nindent 6 }}
{{- $scaling := .Values.autoscaling }}
{{- $source := include "kvpick.waitSource" . }}
{{- $milliseconds := ($scaling.wait).targetMilliseconds | default 50 | int }}
{{- if and $scaling.enabled (eq $source "keda") }}
{{- $own := printf "{namespace=%q,job=%q}" .Release.Namespace (include "kvpick.name" .) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "kvpick.metadata" (dict "root" .) }}
  # KEDA refuses a Deployment that has another autoscaler, and an upgrade removes the chart's only afterwards.
  annotations: {scaledobject.keda.sh/transfer-hpa-ownership: "true"}
spec:
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ include "kvpick.name" . }}
      {{- with $scaling.behavior }}
      behavior: {{ toJson . }}
      {{- end }}
  scaleTargetRef: {name: {{ include "kvpick.name" . }}}
  minReplicaCount: {{ int .Values.replicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  triggers:
    - type: cpu
      metricType: Utilization
      metadata: {containerName: picker, value: "{{ int $scaling.targetCPUUtilizationPercentage }}"}
    # The mean wait of a request. Counting at least one request a second keeps an idle pool from giving 0/0.
    - type: prometheus
      metricType: Value
      metadata:
        serverAddress: {{ quote $scaling.wait.prometheusAddress }}
        query: >-
          sum(rate(kvpick_pick_wait_seconds_sum{{ $own }}[2m]))
          / clamp_min(sum(rate(kvpick_pick_wait_seconds_count{{ $own }}[2m])), 1)
        threshold: "{{ divf $milliseconds 1000 }}"
        # Without this, a missing metric would read as no wait.
        ignoreNullValues: "false"
{{- else if $scaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "kvpick.metadata" (dict "root" .) }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "kvpick.name" . }}}
  minReplicas: {{ int .Values.replicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  {{- with $scaling.behavior }}
  behavior: {{ toJson . }}
  {{- end }}
  metrics:
    # The picker's own core is the limit. An average with a sidecar would hide it.
    - type: ContainerResource
      containerResource:
        name: cpu
        container: picker
        target: {type: Utilization, averageUtilization: {{ int $scaling.targetCPUUtilizationPercentage }}}
    {{- if eq $source "adapter" }}
    # CPU use misses a saturated router beside idle workers. examples/prometheus-adapter.yaml defines this metric.
    - type: Pods
      pods:
        metric: {name: kvpick_mean_pick_wait_seconds}
        target: {type: AverageValue, averageValue: {{ $milliseconds }}m}
    {{- end }}
{{- end }}
