# Scales the model servers of examples/vllm.yaml on the picker's metrics, down to zero.
# Install the chart with serviceMonitor.create=true and flags: {hold-for-endpoints: true, hold-timeout: 10m}.
# With the chart's `pools`, add pool="NAME" to each query.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: qwen
spec:
  scaleTargetRef: {name: qwen}
  minReplicaCount: 0
  maxReplicaCount: 8
  triggers:
    # Saturation is a mean over the endpoints, so times their number it is the work in endpoints' worth.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: max(kvpick_pool_saturation{service="qwen-kvpick"} * kvpick_endpoints{service="qwen-kvpick"})
        threshold: "0.7"
    # Held requests are what wakes an empty pool.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(kvpick_held_requests{service="qwen-kvpick"})
        threshold: "20"
