# For tests, and for clusters that have no InferencePool CRD. A gateway usually brings the upstream one; prefer that.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencepools.inference.networking.k8s.io
  annotations:
    # The API server demands this annotation for any group under k8s.io.
    api-approved.kubernetes.io: unapproved, a stand-in written for kvpick
spec:
  group: inference.networking.k8s.io
  scope: Namespaced
  names: {kind: InferencePool, plural: inferencepools, singular: inferencepool, shortNames: [infpool]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          description: A set of model-server pods, and the picker that chooses among them.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [selector, targetPorts]
              properties:
                selector:
                  type: object
                  required: [matchLabels]
                  properties:
                    matchLabels:
                      description: Pods of this namespace that have all of these labels are members.
                      type: object
                      minProperties: 1
                      maxProperties: 64
                      additionalProperties: {type: string, maxLength: 63}
                targetPorts:
                  description: Each port of each pod is one endpoint.
                  type: array
                  minItems: 1
                  maxItems: 8
                  x-kubernetes-validations:
                    - rule: self.all(a, self.exists_one(b, a.number == b.number))
                      message: a port may be listed only once
                  items:
                    type: object
                    required: [number]
                    properties:
                      number: {type: integer, format: int32, minimum: 1, maximum: 65535}
                appProtocol: {type: string, default: http, enum: [http, kubernetes.io/h2c]}
                endpointPickerRef:
                  type: object
                  required: [name]
                  x-kubernetes-validations:
                    - rule: self.kind != 'Service' || has(self.port)
                      message: a Service needs a port
                  properties:
                    group: {type: string, default: "", maxLength: 253}
                    kind: {type: string, default: Service, minLength: 1, maxLength: 63}
                    name: {type: string, minLength: 1, maxLength: 253}
                    port:
                      type: object
                      required: [number]
                      properties:
                        number: {type: integer, format: int32, minimum: 1, maximum: 65535}
                    failureMode: {type: string, default: FailClose, enum: [FailOpen, FailClose]}
            status:
              description: Written by gateway controllers.
              type: object
              properties:
                parents:
                  type: array
                  maxItems: 32
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
