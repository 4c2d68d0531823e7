# Values that put three models behind one address, with no GPU and no gateway. docs/install.md has the commands.
provider: standalone
pools:
  - {name: smol, models: [HuggingFaceTB/SmolLM2-135M-Instruct]}
  - {name: olmo, models: [allenai/OLMo-2-0425-1B-Instruct]}
  - {name: granite, models: [ibm-granite/granite-4.0-350m]}
networkPolicy:
  engineEventPorts: [5557, 5558]

# Two simulated vLLM servers for each pool, from kvpick's own image. They download only their model's tokenizer.
# For real ones, delete this and run examples/vllm.yaml once for each pool, with the pool's name as the label `app`.
extraObjects:
  - |
    {{- range .Values.pools }}
    ---
    apiVersion: apps/v1
    kind: Deployment
    metadata:
      name: {{ .name }}
      namespace: {{ $.Release.Namespace }}
    spec:
      replicas: 2
      selector:
        matchLabels: {app: {{ .name }}}
      template:
        metadata:
          labels: {app: {{ .name }}}
        spec:
          automountServiceAccountToken: false
          imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
          securityContext:
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: engine
              image: {{ $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}
              command: [python3, -m, extproc.sim]
              args:
                - --model={{ first .models }}
                - --host=0.0.0.0
                - --port={{ first $.Values.pool.targetPorts }}
                - --events-port=5557
                - --replay-port=5558
              readinessProbe:
                httpGet: {path: /health, port: {{ first $.Values.pool.targetPorts }}}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
    {{- end }}
