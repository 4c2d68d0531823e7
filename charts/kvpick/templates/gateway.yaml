{{- $v := .Values -}}
{{- if $v.httpRoute.create }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "kvpick.metadata" (dict "root" .) }}
spec:
  parentRefs: {{ toJson $v.httpRoute.parentRefs }}
  {{- with $v.httpRoute.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - {{ include "kvpick.poolRef" . }}
      {{- with $v.httpRoute.matches }}
      matches: {{ toJson . }}
      {{- end }}
      {{- /* GKE and NGINX take their timeouts from policies. */}}
      {{- if not (has $v.provider (list "gke" "nginx")) }}
      timeouts: {request: {{ int $v.requestTimeoutSeconds }}s}
      {{- end }}
{{- end }}
{{- if include "kvpick.gkePolicies" . }}
---
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
{{ include "kvpick.metadata" (dict "root" .) }}
spec:
  targetRef: {{ include "kvpick.poolRef" . }}
  default:
    checkIntervalSec: 2
    timeoutSec: 2
    config:
      {{- $scheme := ($v.engineTls).enabled | default false | ternary "https" "http" }}
      type: {{ upper $scheme }}
      {{ $scheme }}HealthCheck:
        portSpecification: USE_FIXED_PORT
        port: {{ first $v.pool.targetPorts | int }}
        requestPath: /health
---
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
{{ include "kvpick.metadata" (dict "root" .) }}
spec:
  targetRef: {{ include "kvpick.poolRef" . }}
  default:
    timeoutSec: {{ int $v.requestTimeoutSeconds }}
{{- end }}
{{- /* The rule sets no circuit breakers, because Istio's own default is no limit. */}}
{{- $workers := include "kvpick.workerCount" . | int }}
{{- if and (eq $v.provider "istio") (or $v.tls.enabled $workers) }}
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
{{ include "kvpick.metadata" (dict "root" .) }}
spec:
  # Istio completes a short name with this namespace and the cluster's own domain.
  host: {{ include "kvpick.name" . }}
  trafficPolicy:
    # Only this port: metrics are plaintext.
    portLevelSettings:
      - port: {number: 9002}
        {{- /* For a plaintext picker, any TLS setting would override the mesh's automatic mTLS. */}}
        {{- if $v.tls.enabled }}
        tls: {mode: SIMPLE, insecureSkipVerify: true}
        {{- end }}
        {{- if $workers }}
        connectionPool:
          http: {maxConcurrentStreams: {{ include "kvpick.streamsPerConnection" . }}}
        {{- end }}
{{- end }}
