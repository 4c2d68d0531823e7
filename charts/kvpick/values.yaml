# No image is published. Build one with `make image`, push it, and name it here.
image:
  repository: kvpick
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The gateway in front: none, gke, istio, envoy (Envoy AI Gateway, agentgateway) or standalone (an Envoy sidecar).
provider: none

pool:
  name: ""  # Default: the release's name.
  create: true  # With false, the picker follows an InferencePool that you manage.
  matchLabels: {}  # The model pods. Default: {app: <the pool's name>}.
  targetPorts: [8000]  # One for each data-parallel rank.
  failureMode: FailOpen  # What a gateway does while no picker answers. FailClose refuses requests.

httpRoute:
  create: false
  parentRefs: []  # For example [{name: my-gateway}].
  hostnames: []

# The longest that a whole response may take: on the HTTPRoute, the GKE backend or the standalone Envoy.
requestTimeoutSeconds: 3600

tokenizer:
  hubName: ""  # For example Qwen/Qwen3-8B.
  hubTokenSecret: {name: "", key: token}  # For a gated or private model.
  volume: {}  # Instead of the hub: a volume source, such as {persistentVolumeClaim: {claimName: models}}.
  path: ""  # The tokenizer's folder within that volume.

# For engines that require an API key.
engineApiKeySecret: {name: "", key: api-key}

# On the ext-proc port.
tls:
  enabled: true
  secretName: ""  # Holds tls.crt and tls.key. Default: a self-signed pair.

# Replicas share their index and their load through Redis. By default the chart runs a small Valkey for them.
redis:
  enabled: true  # With false, and no URL, each replica works alone: use one.
  url: ""  # A server of your own, such as rediss://redis.example.com:6379/0, in place of the bundled one.
  passwordSecret: {name: "", key: password}  # Default: generated for the bundled server, and none for your own.
  image: valkey/valkey:9.1.0
  maxMemory: 384mb  # Allow 64 bytes for each block of all engines' caches. Half of that is headroom.
  resources:
    requests: {cpu: 100m, memory: 512Mi}
# Keys the index. Default: generated once, and kept across upgrades. Tools that only render the chart need both Secrets.
indexSecret: {name: "", key: index-secret}

replicas: 2
autoscaling:
  enabled: false  # `replicas` becomes the minimum.
  maxReplicas: 4
  targetCPUUtilizationPercentage: 70

shutdown:
  delaySeconds: 5  # New requests are still accepted, while gateways learn that the pod is leaving.
  timeoutSeconds: 120  # Then running requests may take this long. Make it no shorter than the engines' grace period.

prefixIndex:
  create: true  # Set it to false when installing with --skip-crds.

serviceMonitor:
  create: false
  labels: {}
prometheusRule:
  create: false  # Alerts on what the ServiceMonitor scrapes.
  labels: {}
dashboard:
  create: false  # A ConfigMap for Grafana's dashboard sidecar. One release's serves all.
  labels: {grafana_dashboard: "1"}

networkPolicy:
  create: true
  requestsFrom: []  # NetworkPolicy peers that may reach ext-proc, or the standalone Envoy. Empty admits all.
  metricsFrom: []  # Likewise for metrics.
  # The engines' event and replay ports, such as [5557, 5558]. Listing any adds a policy for the model pods, which
  # opens these to the picker, pool.targetPorts to all, and nothing else.
  engineEventPorts: []

standalone:
  image: envoyproxy/envoy:v1.40.2
  bindAddress: 0.0.0.0  # "::" for an IPv6 or dual-stack cluster.
  serviceType: ClusterIP
  resources:
    requests: {cpu: 500m, memory: 256Mi}

# Any other flag of `kvpick serve`, without its dashes: {max-index-memory: 2GiB}.
flags: {}
env: []
extraVolumes: []
extraVolumeMounts: []

# One process uses one core. The memory covers a full index of the default size and a large tokenizer.
resources:
  requests: {cpu: 1, memory: 2Gi}

podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
