{{- $v := .Values -}}
{{- $pools := include "kvpick.pools" . | fromJsonArray -}}
{{- range $pools }}
{{- $metadata := include "kvpick.metadata" (dict "root" $ "suffix" .suffix) }}
{{- /* Each pool has a route of its own, because a route holds only 16 rules and is patched as a whole. */}}
{{- if $v.httpRoute.create }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ $metadata }}
spec:
  parentRefs: {{ toJson $v.httpRoute.parentRefs }}
  {{- with $v.httpRoute.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - {{ include "kvpick.poolRef" . }}
      {{- with include "kvpick.matches" (list $ .) | fromJsonArray }}
      matches: {{ toJson . }}
      {{- end }}
      {{- /* GKE and NGINX take their timeouts from policies. */}}
      {{- if not (has $v.provider (list "gke" "nginx")) }}
      timeouts: {request: {{ int $v.requestTimeoutSeconds }}s}
      {{- end }}
{{- end }}
{{- if include "kvpick.gkePolicies" (list $ .) }}
---
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
{{ $metadata }}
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
        port: {{ first .targetPorts | int }}
        requestPath: /health
---
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
{{ $metadata }}
spec:
  targetRef: {{ include "kvpick.poolRef" . }}
  default:
    timeoutSec: {{ int $v.requestTimeoutSeconds }}
{{- end }}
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
    # Only the ext-proc ports: metrics are plaintext.
    portLevelSettings:
      {{- range $pools }}
      - port: {number: {{ int .port }}}
        {{- /* For a plaintext picker, any TLS setting would override the mesh's automatic mTLS. */}}
        {{- if $v.tls.enabled }}
        tls: {mode: SIMPLE, insecureSkipVerify: true}
        {{- end }}
        {{- if $workers }}
        connectionPool:
          http: {maxConcurrentStreams: {{ include "kvpick.streamsPerConnection" . }}}
        {{- end }}
      {{- end }}
{{- end }}
