{{- include "kvpick.check" . -}}
{{- $v := .Values -}}
{{- $pools := include "kvpick.pools" . | fromJsonArray -}}
{{- $standalone := eq $v.provider "standalone" -}}
{{- $shadowPort := include "kvpick.shadowPort" . -}}
{{- $selector := include "kvpick.pickerSelector" . | fromYaml -}}
{{- $annotations := dict "kubectl.kubernetes.io/default-container" "picker" -}}
{{- if $standalone -}}
{{- /* Envoy reads its file once, so a changed one must replace the pods. */ -}}
{{- $_ := set $annotations "checksum/envoy" (include "kvpick.envoyConfig" . | sha256sum) -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
{{ include "kvpick.metadata" (dict "root" .) }}
spec:
  {{- if not $v.autoscaling.enabled }}
  replicas: {{ int $v.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge $selector ($v.podLabels | default dict) ($v.commonLabels | default dict) | toYaml | nindent 8 }}
      annotations: {{- merge $annotations ($v.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "kvpick.serviceAccount" . | quote }}
      # A Service named kvpick-proxy would set KVPICK_PROXY_PORT, which the picker reads as a flag.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add (include "kvpick.drainDelay" .) $v.shutdown.timeoutSeconds 10 }}
      {{- $security := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
      {{- range $key, $value := $v.podSecurityContext }}{{ $_ := set $security $key $value }}{{ end }}
      securityContext: {{ toJson $security }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" }}
      {{- with get $v $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- $first := list }}
      {{- if include "kvpick.hasSecretContainer" . }}
      {{- $first = append $first (include "kvpick.secretContainer" . | fromYaml) }}
      {{- end }}
      {{- $first = concat $first ($v.initContainers | default list) }}
      {{- if $standalone }}{{ $first = append $first (include "kvpick.envoyContainer" . | fromYaml) }}{{ end }}
      {{- with $first }}
      initContainers: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: picker
          {{- include "kvpick.image" . | nindent 10 }}
          args: {{- include "kvpick.args" . | nindent 12 }}
          env:
            {{- $own := list (dict "name" "HF_HOME" "value" "/var/cache/huggingface") }}
            {{- /* The picker compares this with the pool's endpointPickerRef. The standalone Envoy and a mirror do not use that. */}}
            {{- $service := or $standalone (ne $shadowPort "") | ternary "none" (printf "%s:%d" (include "kvpick.name" .) (int (first $pools).port)) }}
            {{- $own = append $own (dict "name" "KVPICK_OWN_SERVICE" "value" $service) }}
            {{- if ($v.recordTrace).enabled }}
            {{- $own = append $own (dict "name" "POD_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.name"))) }}
            {{- end }}
            {{- $own = concat $own (include "kvpick.redisEnv" . | fromYamlArray) }}
            {{- with $v.tokenizer.hubTokenSecret }}{{ if .name }}
            {{- $own = append $own (dict "name" "HF_TOKEN" "valueFrom" (dict "secretKeyRef" .)) }}
            {{- end }}{{ end }}
            {{- /* Server-side apply refuses a name that appears twice, so the user's replaces ours. */}}
            {{- $given := dict }}
            {{- range $v.env }}{{ $_ := set $given .name true }}{{ end }}
            {{- range $own }}{{ if not (hasKey $given .name) }}
            - {{ toJson . }}
            {{- end }}{{ end }}
            {{- range $v.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            {{- range $pools }}
            - {name: {{ include "kvpick.portName" . }}, containerPort: {{ int .port }}}
            {{- end }}
            {{- with $shadowPort }}
            - {name: http-shadow, containerPort: {{ . }}}
            {{- end }}
            - {name: grpc-health, containerPort: 9003}
            - {name: http-metrics, containerPort: 9090}
          # Nothing listens until the tokenizer has been downloaded. This allows ten minutes for it.
          startupProbe:
            grpc: {port: 9003, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          # Patient, since a restart cuts every running response and a busy picker answers late.
          livenessProbe:
            grpc: {port: 9003, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 9003, service: readiness}
            periodSeconds: 3
            timeoutSeconds: 3
          {{- if $standalone }}
          lifecycle:
            preStop:
              exec:
                command: [python3, -c, {{ include "kvpick.awaitClients" . | toJson }}]
          {{- end }}
          # A picker that cannot start says why in its last line, and `kubectl describe` then shows it.
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ include "kvpick.resources" . }}
          securityContext: {{- include "kvpick.containerSecurity" . | nindent 12 }}
          # No subPath: the kubelet would not update such a mount when its Secret rotates.
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: hub-cache, mountPath: /var/cache/huggingface}
            {{- if $v.tls.secretName }}
            - {name: tls, mountPath: /etc/kvpick/tls, readOnly: true}
            {{- end }}
            {{- if $v.engineApiKeySecret.name }}
            - {name: engine-api-key, mountPath: /etc/kvpick/engine, readOnly: true}
            {{- end }}
            {{- if (($v.engineTls).caSecret).name }}
            - {name: engine-ca, mountPath: /etc/kvpick/engine-ca, readOnly: true}
            {{- end }}
            {{- if $v.tokenizer.volume }}
            - {name: tokenizer, mountPath: /tokenizer, readOnly: true}
            {{- end }}
            {{- if ($v.recordTrace).enabled }}
            - {name: traces, mountPath: /var/lib/kvpick/traces}
            {{- end }}
            {{- range $v.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: hub-cache, emptyDir: {}}
        {{- with $v.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $v.engineApiKeySecret }}{{ if .name }}
        - name: engine-api-key
          secret:
            secretName: {{ quote .name }}
            items: [{key: {{ quote .key }}, path: api-key}]
        {{- end }}{{ end }}
        {{- with ($v.engineTls).caSecret }}{{ if .name }}
        - name: engine-ca
          secret:
            secretName: {{ quote .name }}
            items: [{key: {{ .key | default "ca.crt" | quote }}, path: ca.crt}]
        {{- end }}{{ end }}
        {{- with $v.tokenizer.volume }}
        - {{ set (deepCopy .) "name" "tokenizer" | toJson }}
        {{- end }}
        {{- if $standalone }}
        - {name: envoy, configMap: {name: {{ include "kvpick.name" . }}-envoy}}
        {{- end }}
        {{- if ($v.recordTrace).enabled }}
        - {{ include "kvpick.traceVolume" . }}
        {{- end }}
        {{- range $v.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
