{{- $policy := .Values.networkPolicy -}}
{{- $pools := include "kvpick.pools" . | fromJsonArray -}}
{{- if $policy.create }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvpick.metadata" (dict "root" .) }}
spec:
  podSelector:
    matchLabels: {{- include "kvpick.pickerSelector" . | nindent 6 }}
  # Egress stays open: the addresses of the API server and the model hub differ from cluster to cluster.
  policyTypes: [Ingress]
  ingress:
    - ports:
        {{- range eq .Values.provider "standalone" | ternary (list (dict "port" 8080)) $pools }}
        - port: {{ int .port }}
        {{- end }}
        {{- with include "kvpick.shadowPort" . }}
        - port: {{ . }}
        {{- end }}
      {{- with $policy.requestsFrom }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: 9090}]
      {{- with $policy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
    # A cloud load balancer probes from outside the cluster.
    - ports: [{port: 9003}]
{{- end }}
{{- range $pools }}
{{- if .engineEventPorts }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvpick.metadata" (dict "root" $ "suffix" (print "-engines" .suffix)) }}
spec:
  podSelector:
    matchLabels: {{ toJson .matchLabels }}
  policyTypes: [Ingress]
  ingress:
    # Selecting a pod closes all of its other ports, so the gateway's way in must be named too.
    - ports:
        {{- range .targetPorts }}
        - port: {{ int . }}
        {{- end }}
    # Events carry token ids, from which prompts can be rebuilt.
    - from:
        - podSelector:
            matchLabels: {{- include "kvpick.pickerSelector" $ | nindent 14 }}
      ports:
        {{- range .engineEventPorts }}
        - port: {{ int . }}
        {{- end }}
{{- end }}
{{- end }}
