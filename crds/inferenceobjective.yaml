# Optional. For a cluster that does not have llm-d's own definition.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceobjectives.llm-d.ai
spec:
  group: llm-d.ai
  scope: Namespaced
  names: {kind: InferenceObjective, plural: inferenceobjectives, singular: inferenceobjective}
  versions:
    - name: v1alpha2
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Pool, type: string, jsonPath: .spec.poolRef.name}
        - {name: Priority, type: integer, jsonPath: .spec.priority}
      schema:
        openAPIV3Schema:
          description: A priority, which requests claim by naming this object in a header.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [poolRef]
              properties:
                priority:
                  description: Higher goes first, and below zero may be shed. Unset means zero.
                  type: integer
                  format: int32
                poolRef:
                  type: object
                  required: [name]
                  properties:
                    group: {type: string, default: inference.networking.k8s.io}
                    kind: {type: string, default: InferencePool}
                    name: {type: string, minLength: 1, maxLength: 253}
