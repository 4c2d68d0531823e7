apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: prefixindexes.kvpick.dev
spec:
  group: kvpick.dev
  scope: Namespaced
  names: {kind: PrefixIndex, plural: prefixindexes, singular: prefixindex}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Pool, type: string, jsonPath: .spec.poolRef.name}
        - {name: Endpoints, type: integer, jsonPath: .status.readyEndpoints}
        - {name: Blocks, type: integer, jsonPath: .status.indexedBlocks}
        - {name: Hit rate, type: string, jsonPath: .status.hitRate}
        - {name: Healthy, type: string, jsonPath: '.status.conditions[?(@.type=="Healthy")].status'}
        - {name: Updated, type: date, jsonPath: .status.updatedAt}
        - {name: Writer, type: string, jsonPath: .status.writer, priority: 1}
      schema:
        openAPIV3Schema:
          description: Reports how cache-aware routing is doing for one InferencePool. It configures nothing.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [poolRef]
              properties:
                poolRef:
                  type: object
                  required: [name]
                  properties:
                    name: {type: string, minLength: 1, maxLength: 253}
            status:
              type: object
              properties:
                readyEndpoints: {type: integer}
                indexedBlocks: {type: integer, format: int64}
                hitRate:
                  description: The share of recent prompt tokens that the writer expected to find cached.
                  type: string
                writer:
                  description: The replica that writes this status.
                  type: string
                updatedAt: {type: string, format: date-time}
                conditions:
                  description: One for each self-check, and Healthy for all of them together.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
