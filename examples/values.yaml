# A picker with its own Envoy, for the servers of examples/vllm.yaml.
provider: standalone
pool:
  matchLabels: {app: qwen}
tokenizer:
  hubName: Qwen/Qwen3-8B
flags:
  # For versions of vLLM that do not report it.
  kv-replay-port: 5558
networkPolicy:
  engineEventPorts: [5557, 5558]
