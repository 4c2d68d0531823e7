# A packaged chart names the image of its release. From a checkout, build one with `make image`, push it and name it here.
image:
  repository: kvpick
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# For an umbrella chart. The schema also takes `global`, and `enabled` for a dependency's condition.
nameOverride: ""  # Replaces the chart's name, or its alias, in object names and selectors.
fullnameOverride: ""  # The name of the Deployment, with which the names of the other objects begin.
commonLabels: {}  # Added to every object and pod.

# The gateway that calls kvpick: gke, istio, envoy (Envoy AI Gateway or agentgateway), nginx (NGINX Gateway Fabric), or
# none for any other. With standalone, the chart adds an Envoy sidecar, so that no gateway is needed.
provider: none

pool:
  name: ""  # The InferencePool's name. Default: the release's name.
  create: true  # Set it to false to use an InferencePool that you manage.
  matchLabels: {}  # The labels that select the model pods. Default: {app: <the pool's name>}.
  targetPorts: [8000]  # The model pods' HTTP ports, one for each data-parallel rank.
  appProtocol: ""  # What the gateway speaks to the model pods: http or kubernetes.io/h2c. Default: the CRD's, http.
  annotations: {}
  # FailOpen asks the gateway to pick an endpoint itself while kvpick does not answer, and FailClose to reject requests.
  # Most gateways fail requests with a body in either mode, so run two replicas. docs/install.md has each gateway's rule.
  failureMode: FailOpen
  # Whether provider=gke adds the pool's HealthCheckPolicy and GCPBackendPolicy: true, false or auto. auto adds them to
  # a pool that the chart creates, and keeps them if the release has them already.
  gkePolicies: auto

# Several pools behind one deployment. An entry takes every field of `pool`, which then holds their defaults, and:
#   port: its ext-proc port. Default: 9002 for the first, and one that follows from its name for the others.
#   models: the model names that its HTTPRoute matches.
#   matches, engineEventPorts, gatewayPatch: {route, rules}: in place of the values of those names below.
pools: []  # For example [{name: qwen, models: [Qwen/Qwen3-8B]}, {name: phi, models: [microsoft/phi-4]}].

# An HTTPRoute for each pool, which sends requests to it.
httpRoute:
  create: false
  parentRefs: []  # For example [{name: my-gateway}].
  hostnames: []
  # The requests that it takes, such as [{headers: [{name: X-Gateway-Base-Model-Name, value: qwen}]}]. Default: all.
  matches: []
  # The header into which the gateway copies a request's model, for pools[].models. Default: x-ai-eg-model with
  # provider=envoy, and X-Gateway-Base-Model-Name otherwise.
  modelHeader: ""

# Runs kvpick beside your present router, on copies of its requests. It routes nothing, so leave provider at none.
shadow:
  enabled: false
  port: 8090  # The plain HTTP port for an HTTPRoute's RequestMirror filter.
  # With parentRefs and backendRefs, the chart creates a route that leads to those backends and mirrors to kvpick.
  httpRoute: {parentRefs: [], backendRefs: [], hostnames: [], matches: [], timeouts: {}}

# Each pod records its requests in /var/lib/kvpick/traces/POD.jsonl, for `kvpick replay`.
recordTrace:
  enabled: false
  maxBytes: 1GiB  # For each pod: a number of bytes, or a whole number of KiB, MiB or GiB.
  volume: {}  # A volume source, such as {persistentVolumeClaim: {claimName: traces}}. Default: an emptyDir.

# With false, the gateway sends kvpick no response bodies, which saves most of kvpick's CPU. It needs provider=istio, or
# provider=envoy with Envoy AI Gateway. NGINX and the standalone Envoy never send them.
responseBodies: true
# What the chart patches for responseBodies=false, in the Gateways of httpRoute.parentRefs.
gatewayPatch:
  route: ""  # Your own HTTPRoute or AIGatewayRoute in this namespace, in place of httpRoute.create.
  rules: [0]  # For Istio, that route's rules that lead to the pool: the name of each, or its position if it has none.
  clusterDomain: cluster.local  # For Istio, the cluster's DNS domain.
  routeConfigurations: []  # For Envoy AI Gateway, Envoy's names for them. Default: NAMESPACE/GATEWAY/SECTION_NAME.

# The time limit for a whole response. It is set on the HTTPRoute, the GKE backend or the standalone Envoy.
requestTimeoutSeconds: 3600

# By default, kvpick loads the tokenizer of the model that the engines report.
tokenizer:
  hubName: ""  # A model name on the Hugging Face Hub, such as Qwen/Qwen3-8B.
  revision: ""  # Its branch, tag or commit on the Hub.
  hubTokenSecret: {name: "", key: token}  # The Secret with a Hugging Face token, for a gated or private model.
  volume: {}  # A volume source to use instead of the Hub, such as {persistentVolumeClaim: {claimName: models}}.
  path: ""  # The tokenizer's folder within that volume.
  models: {}  # For several models, each one's tokenizer: a name on the Hub, or with `volume` a folder within it.

# The Secret with the engines' API key, if they require one.
engineApiKeySecret: {name: "", key: api-key}

# For engines that serve TLS. It covers kvpick and the standalone Envoy. Any other gateway needs its own setting.
engineTls:
  enabled: false
  verify: true  # With false, any certificate is accepted.
  caSecret: {name: "", key: ca.crt}  # The Secret with the PEM certificates to trust. Default: the system's authorities.

# TLS on the ext-proc port, which the gateway connects to.
tls:
  enabled: true
  secretName: ""  # The Secret with tls.crt and tls.key. Default: a self-signed certificate.

# Replicas share their index and in-flight requests through Redis. By default, the chart runs a small Valkey for this.
redis:
  enabled: true  # With false and no URL, replicas share nothing, so run only one.
  url: ""  # A server of your own, such as rediss://redis.example.com:6379/0, in place of the bundled one.
  passwordSecret: {name: "", key: password}  # Default: generated for the bundled server, and none for your own.
  image: valkey/valkey:9.1.0
  maxMemory: 384mb  # Allow 64 bytes for each KV cache block of all engines. About half of that is headroom.
  resources:
    requests: {cpu: 100m, memory: 512Mi}

# The Secret with the key that hashes prompt blocks and encrypts what is stored in Redis. Default: generated, and
# kept across upgrades.
indexSecret: {name: "", key: index-secret}

# The worker processes of each replica, beside its router. With 0, one process does everything. "auto" runs one for each
# core of resources.limits.cpu, less one for the router.
workers: 0

replicas: 2
autoscaling:
  enabled: false  # Scales kvpick on its CPU use and on the wait, with `replicas` as the minimum.
  maxReplicas: 4
  targetCPUUtilizationPercentage: 70
  behavior: {}  # As in a HorizontalPodAutoscaler.
  # The time that requests wait for kvpick. It shows a saturated router beside idle workers, which CPU use does not.
  wait:
    # adapter (prometheus-adapter, with examples/prometheus-adapter.yaml), keda, or none to scale on CPU use alone.
    # auto is adapter with workers, and none without.
    source: auto
    targetMilliseconds: 50  # The mean wait above which replicas are added.
    prometheusAddress: ""  # For keda, such as http://prometheus-operated.monitoring:9090.

shutdown:
  # How long a terminating pod still accepts requests, while gateways learn that it is not ready. With provider=gke,
  # this default becomes 30. Helm cannot tell it from a 5 in your values file, so write "5" to keep it there.
  delaySeconds: 5
  # How long it then waits for in-flight requests. Make it at least as long as the engines' grace period.
  timeoutSeconds: 120

# The object in which kvpick reports its status, for `kubectl get prefixindex`.
prefixIndex:
  create: true  # Set it to false when installing with --skip-crds.

serviceMonitor:
  create: false
  interval: ""  # Such as 15s. Default: that of your Prometheus.
  labels: {}
prometheusRule:
  create: false  # Alerts on the metrics that the ServiceMonitor scrapes.
  labels: {}
dashboard:
  create: false  # A ConfigMap for Grafana's dashboard sidecar. It covers all releases, so create it in only one.
  labels: {grafana_dashboard: "1"}

networkPolicy:
  create: true
  requestsFrom: []  # The peers that may reach the ext-proc and shadow ports, or the standalone Envoy. Empty allows everyone.
  metricsFrom: []  # The peers that may reach the metrics port. Empty allows everyone.
  # The engines' event and replay ports, such as [5557, 5558]. Listing any adds a policy for the model pods, which
  # opens these ports only to kvpick, opens pool.targetPorts to everyone, and closes every other port.
  engineEventPorts: []

# The Envoy sidecar of provider=standalone.
standalone:
  image: envoyproxy/envoy:v1.40.2
  bindAddress: 0.0.0.0  # "::" for an IPv6 or dual-stack cluster.
  serviceType: ClusterIP
  resources:
    requests: {cpu: 500m, memory: 256Mi}

# Any other flag of `kvpick serve`, without its leading dashes, such as {max-index-memory: 2GiB}.
# The chart refuses a name that is not a flag, and a secret, which would be visible in the pod's arguments.
# With provider=istio, fallback-endpoints is 2 unless you set it.
flags: {}
env: []
extraVolumes: []
extraVolumeMounts: []
initContainers: []
extraObjects: []  # More objects for the release, as maps or as text. Each is rendered as a template.

serviceAccount:
  create: true
  name: ""  # Default: the Deployment's name.
  annotations: {}
podSecurityContext: {}  # Added to that of kvpick's pods, such as {fsGroup: 10001}.

# The router uses one core. The memory covers a full index of the default size and a large tokenizer.
# A request that is left as it is here grows by 1 CPU or 512Mi for each worker, up to its limit. Any other is used as
# given, so write 1000m or 2048Mi to keep these amounts with workers.
resources:
  requests: {cpu: 1, memory: 2Gi}

podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
