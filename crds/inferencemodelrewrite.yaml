# Optional. For a cluster that does not have llm-d's own definition.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencemodelrewrites.llm-d.ai
spec:
  group: llm-d.ai
  scope: Namespaced
  names: {kind: InferenceModelRewrite, plural: inferencemodelrewrites, singular: inferencemodelrewrite}
  versions:
    - name: v1alpha2
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Pool, type: string, jsonPath: .spec.poolRef.name}
      schema:
        openAPIV3Schema:
          description: Replaces the model that a request names, choosing among targets by weight.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [poolRef, rules]
              properties:
                poolRef:
                  type: object
                  required: [name]
                  properties:
                    group: {type: string, default: inference.networking.k8s.io}
                    kind: {type: string, default: InferencePool}
                    name: {type: string, minLength: 1, maxLength: 253}
                rules:
                  type: array
                  items:
                    type: object
                    properties:
                      matches:
                        description: Any one may match. With none, every model does.
                        type: array
                        items:
                          type: object
                          required: [model]
                          properties:
                            model:
                              type: object
                              required: [value]
                              properties:
                                type: {type: string, default: Exact, enum: [Exact]}
                                value: {type: string, minLength: 1}
                      targets:
                        description: If any has a weight, those without one are never chosen.
                        type: array
                        minItems: 1
                        items:
                          type: object
                          required: [modelRewrite]
                          properties:
                            modelRewrite: {type: string}
                            weight: {type: integer, format: int32, minimum: 1, maximum: 1000000}
