# Fits NGINX Gateway Fabric's limits to LLM traffic, for the route of the release qwen.

# By default, NGINX refuses a request body over 1 MiB.
apiVersion: gateway.nginx.org/v1alpha1
kind: ClientSettingsPolicy
metadata:
  name: qwen-kvpick
spec:
  targetRef: {group: gateway.networking.k8s.io, kind: HTTPRoute, name: qwen-kvpick}
  body: {maxSize: 64m}
---
# NGINX ignores an HTTPRoute's timeouts, and waits only 60 seconds for a response that is not streamed.
apiVersion: gateway.nginx.org/v1alpha1
kind: ProxySettingsPolicy
metadata:
  name: qwen-kvpick
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: HTTPRoute, name: qwen-kvpick}
  timeout: {read: 1h}
  buffering: {disable: true}
