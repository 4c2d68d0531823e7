# Stand-ins that let the API server store other projects' kinds. Only the HealthCheckPolicy checks its spec.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: httproutes.gateway.networking.k8s.io
  annotations:
    api-approved.kubernetes.io: unapproved, a stand-in for tests
spec:
  group: gateway.networking.k8s.io
  scope: Namespaced
  names: {kind: HTTPRoute, plural: httproutes}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: healthcheckpolicies.networking.gke.io
spec:
  group: networking.gke.io
  scope: Namespaced
  names: {kind: HealthCheckPolicy, plural: healthcheckpolicies}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                targetRef: {type: object, x-kubernetes-preserve-unknown-fields: true}
                default:
                  type: object
                  properties:
                    checkIntervalSec: {type: integer}
                    timeoutSec: {type: integer}
                    config:
                      type: object
                      oneOf:
                        - {required: [httpHealthCheck], properties: {type: {enum: [HTTP]}}}
                        - {required: [httpsHealthCheck], properties: {type: {enum: [HTTPS]}}}
                      properties:
                        type: {type: string}
                        httpHealthCheck: &probe
                          type: object
                          # Google's rules cannot be evaluated without portSpecification, so they refuse such a probe.
                          required: [portSpecification]
                          oneOf:
                            - {required: [port], properties: {portSpecification: {enum: [USE_FIXED_PORT]}}}
                            - {not: {required: [port]}, properties: {portSpecification: {enum: [USE_SERVING_PORT]}}}
                          properties:
                            portSpecification: {type: string}
                            port: {type: integer}
                            requestPath: {type: string}
                        httpsHealthCheck: *probe
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gcpbackendpolicies.networking.gke.io
spec:
  group: networking.gke.io
  scope: Namespaced
  names: {kind: GCPBackendPolicy, plural: gcpbackendpolicies}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: destinationrules.networking.istio.io
spec:
  group: networking.istio.io
  scope: Namespaced
  names: {kind: DestinationRule, plural: destinationrules}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: servicemonitors.monitoring.coreos.com
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
