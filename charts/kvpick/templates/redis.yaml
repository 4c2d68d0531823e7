{{- $v := .Values -}}
{{- $name := include "kvpick.name" . -}}
{{- with include "kvpick.generatedKeys" . | fromJsonArray }}
---
apiVersion: v1
kind: Secret
{{ include "kvpick.metadata" (dict "root" $) }}
{{- if not (include "kvpick.podsFillSecret" $) }}
{{- /* A new index secret would make every stored snapshot unreadable, so an upgrade keeps what it finds. */}}
{{- $found := include "kvpick.lookup" (list $ "Secret" $name) | fromJson }}
data:
  {{- range . }}
  {{ . }}: {{ dig "data" . "" $found | default (randAlphaNum 43 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- end }}
{{- if include "kvpick.bundledRedis" . }}
{{- $metadata := include "kvpick.metadata" (dict "root" . "suffix" "-redis" "component" "redis") }}
---
apiVersion: apps/v1
kind: Deployment
{{ $metadata }}
spec:
  replicas: 1
  # Two at once would part the pickers. It needs no volume either: they write everything again within seconds.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "kvpick.redisSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "kvpick.redisSelector" . | fromYaml) ($v.podLabels | default dict) ($v.commonLabels | default dict) | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
      {{- with get $v $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: valkey
          image: {{ quote $v.redis.image }}
          command: [valkey-server]
          args: [--requirepass, $(PASSWORD), --save, "", --maxmemory, {{ quote $v.redis.maxMemory }}]
          env:
            - name: PASSWORD
              valueFrom: {{ include "kvpick.secretRef" (list . $v.redis.passwordSecret "password") }}
          ports:
            - {name: tcp-redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 2
          resources: {{ toJson $v.redis.resources }}
          securityContext: {{- include "kvpick.containerSecurity" . | nindent 12 }}
---
apiVersion: v1
kind: Service
{{ $metadata }}
spec:
  selector: {{- include "kvpick.redisSelector" . | nindent 4 }}
  ports:
    - {name: tcp-redis, port: 6379}
{{- if $v.networkPolicy.create }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ $metadata }}
spec:
  podSelector:
    matchLabels: {{- include "kvpick.redisSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels: {{- include "kvpick.pickerSelector" . | nindent 14 }}
{{- end }}
{{- end }}
