# Two vLLM servers that publish KV events. examples/values.yaml installs a picker for them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen
spec:
  replicas: 2
  selector:
    matchLabels: {app: qwen}
  template:
    metadata:
      labels: {app: qwen}
    spec:
      automountServiceAccountToken: false
      # A Service named vllm would set VLLM_PORT, which vLLM reads as a setting.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-8B
            - --port=8000
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - --kv-events-config
            # Without the `*`, vLLM would connect to these addresses and not listen on them.
            - >-
              {"enable_kv_cache_events": true, "publisher": "zmq",
              "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}
          env:
            # This user is not in the image, and vLLM needs a name and a place for its caches.
            - {name: USER, value: vllm}
            - {name: HOME, value: /home/vllm}
          ports:
            - {name: http, containerPort: 8000}
            - {name: kv-events, containerPort: 5557}
            - {name: kv-replay, containerPort: 5558}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # The picker stops choosing a pod as soon as it is deleted. This is time for its requests to end.
            preStop:
              exec: {command: [sleep, "90"]}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
