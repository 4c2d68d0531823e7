# Raises Envoy AI Gateway's two limits of 1,024 requests in flight, for the release qwen in the namespace default.

# The limit on streams to kvpick. No policy or patch reaches that cluster, but Envoy's runtime does. Name this object in
# the Gateway's spec.infrastructure.parametersRef, or add the bootstrap to the EnvoyProxy that you have.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyProxy
metadata:
  name: kvpick
spec:
  bootstrap:
    type: Merge
    # The cluster is envoy.clusters.endpointpicker_POOL_NAMESPACE_ext_proc. Repeat both keys for each pool.
    value: |
      layered_runtime:
        layers:
          - name: kvpick
            static_layer:
              circuit_breakers.envoy.clusters.endpointpicker_qwen_default_ext_proc.default.max_requests: 40000
              circuit_breakers.envoy.clusters.endpointpicker_qwen_default_ext_proc.default.max_pending_requests: 40000
---
# The limit on requests to the model servers. If the route or its Gateway has such a policy already, add to that one.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata:
  name: qwen-kvpick
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: HTTPRoute, name: qwen-kvpick}
  circuitBreaker: {maxConnections: 40000, maxPendingRequests: 40000, maxParallelRequests: 40000}
