{{- define "kvpick.envoyContainer" -}}
name: envoy
image: {{ quote .Values.standalone.image }}
# A native sidecar: the kubelet stops it only after the picker has drained and exited.
restartPolicy: Always
command: [envoy]
# By default Envoy starts a worker for each core of the node.
args: [--config-path, /etc/envoy/envoy.yaml, --concurrency, "2", --disable-hot-restart, --log-level, warn]
ports:
  - {name: http, containerPort: 8080}
startupProbe:
  tcpSocket: {port: http}
  periodSeconds: 1
  failureThreshold: 60
readinessProbe:
  tcpSocket: {port: http}
resources: {{ toJson .Values.standalone.resources }}
securityContext:
  runAsUser: 101  # The image starts as root unless told otherwise.
  {{- include "kvpick.containerSecurity" . | nindent 2 }}
volumeMounts:
  - {name: envoy, mountPath: /etc/envoy, readOnly: true}
  {{- if ((.Values.engineTls).caSecret).name }}
  - {name: engine-ca, mountPath: /etc/kvpick/engine-ca, readOnly: true}
  {{- end }}
{{- end }}

{{/*
The picker's preStop hook. A client's open connection still leads to a leaving pod, so the picker must accept requests
for as long as there is one. This has Envoy close each after its next response, and waits until none is left.
*/}}
{{- define "kvpick.awaitClients" -}}
import http.client, time

def admin(method, path):
    connection = http.client.HTTPConnection("127.0.0.1", 9901, timeout=10)
    connection.request(method, path)
    return connection.getresponse().read()

admin("POST", "/healthcheck/fail")
while int(admin("GET", "/stats?filter=http.kvpick.downstream_cx_active").split()[-1]):
    time.sleep(0.5)
{{- end }}

{{- define "kvpick.envoyConfig" -}}
{{- $type := "type.googleapis.com/envoy.extensions" -}}
{{- $limits := dict "max_connections" 40000 "max_pending_requests" 40000 "max_requests" 40000 "max_retries" 40000 -}}
{{- $limits = dict "thresholds" (list $limits) | toJson -}}
{{- /* Retries need the composite cluster of Envoy 1.37. Each try has a cluster and a header of its own. */ -}}
{{- $retries := not (regexMatch ":[a-z-]*v1\\.([0-9]|[12][0-9]|3[0-6])([^0-9]|$)" .Values.standalone.image) -}}
{{- $tries := dict "engines" "x-gateway-destination-endpoint" -}}
{{- if $retries -}}
{{- $tries = dict "engines-0" $tries.engines "engines-1" "x-kvpick-retry-1" "engines-2" "x-kvpick-retry-2" -}}
{{- end -}}
{{- $tls := .Values.engineTls | default dict -}}
{{- $verify := ne (toString $tls.verify) "false" -}}
{{- $ownAuthority := ($tls.caSecret).name -}}
{{- $address := .Values.standalone.bindAddress -}}
admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}
static_resources:
  listeners:
    - name: front
      address:
        socket_address: {address: {{ quote $address }}, port_value: 8080, ipv4_compat: {{ eq $address "::" }}}
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": {{ $type }}.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: kvpick
                # An answer that is not streamed is silent until it is complete.
                stream_idle_timeout: {{ int .Values.requestTimeoutSeconds }}s
                # An idle connection holds up the pod's shutdown for this long.
                common_http_protocol_options: {idle_timeout: 60s}
                # Older releases of nginx proxy with it by default.
                http_protocol_options: {accept_http_10: true, default_host_for_http_10: kvpick}
                upgrade_configs: [{upgrade_type: websocket}]
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes:
                        {{- if $retries }}
                        # A request is retried only if the picker has named where to, and it never reached an engine.
                        - match: {prefix: /, headers: [{name: x-kvpick-retry-1, present_match: true}]}
                          route:
                            cluster: engines
                            timeout: {{ int .Values.requestTimeoutSeconds }}s
                            retry_policy: {retry_on: connect-failure, num_retries: 2}
                          request_body_buffer_limit: 8388608
                        {{- end }}
                        - match: {prefix: /}
                          route: {cluster: engines, timeout: {{ int .Values.requestTimeoutSeconds }}s}
                http_filters:
                  # Envoy dials whatever these headers name, so only the picker may set them.
                  - name: drop_destination
                    typed_config:
                      "@type": {{ $type }}.filters.http.header_mutation.v3.HeaderMutation
                      mutations:
                        request_mutations:
                          - remove: x-gateway-destination-endpoint
                          - remove: x-kvpick-retry-1
                          - remove: x-kvpick-retry-2
                          - remove: x-kvpick-tls-name
                          - append: {header: {key: x-kvpick-proxy, value: "1"}}
                  - name: ext_proc
                    typed_config:
                      "@type": {{ $type }}.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: picker}
                      # No token crosses the picker, and asking for trailers tells it when the response has ended.
                      processing_mode:
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_body_mode: NONE
                        response_trailer_mode: SEND
                      response_attributes: [upstream.address]
                      message_timeout: 60s
                  - name: router
                    typed_config:
                      "@type": {{ $type }}.filters.http.router.v3.Router
  clusters:
    - name: picker
      circuit_breakers: {{ $limits }}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": {{ $type }}.upstreams.http.v3.HttpProtocolOptions
          {{- if include "kvpick.workerCount" . | int }}
          explicit_http_config:
            http2_protocol_options: {max_concurrent_streams: {{ include "kvpick.streamsPerConnection" . }}}
          {{- else }}
          explicit_http_config: {http2_protocol_options: {}}
          {{- end }}
      {{- if .Values.tls.enabled }}
      transport_socket:
        name: tls
        typed_config:
          "@type": {{ $type }}.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context: {alpn_protocols: [h2]}
      {{- end }}
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: {{ include "kvpick.frontPort" . }}}
    {{- $engineOptions := dict "type" $type "tls" $tls.enabled "checkName" (and $verify (not $ownAuthority)) }}
    {{- if $retries }}
    - name: engines
      lb_policy: CLUSTER_PROVIDED
      cluster_type:
        name: envoy.clusters.composite
        typed_config:
          "@type": {{ $type }}.clusters.composite.v3.ClusterConfig
          clusters: [{name: engines-0}, {name: engines-1}, {name: engines-2}]
      circuit_breakers: {{ $limits }}
      {{- include "kvpick.engineProtocol" $engineOptions | nindent 6 }}
    {{- end }}
    {{- range $name, $header := $tries }}
    - name: {{ $name }}
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      original_dst_lb_config: {use_http_header: true, http_header_name: {{ $header }}}
      circuit_breakers: {{ $limits }}
      {{- include "kvpick.engineProtocol" $engineOptions | nindent 6 }}
      {{- if $tls.enabled }}
      transport_socket:
        name: tls
        typed_config:
          "@type": {{ $type }}.transport_sockets.tls.v3.UpstreamTlsContext
          {{- if $verify }}
          common_tls_context:
            validation_context:
              trusted_ca:
                filename: {{ if $ownAuthority }}/etc/kvpick/engine-ca/ca.crt{{ else }}/etc/ssl/certs/ca-certificates.crt{{ end }}
          {{- end }}
      {{- end }}
    {{- end }}
{{- end }}

{{- define "kvpick.engineProtocol" -}}
typed_extension_protocol_options:
  envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
    "@type": {{ .type }}.upstreams.http.v3.HttpProtocolOptions
    explicit_http_config: {http_protocol_options: {}}
    # Shorter than vLLM's five seconds, so that no request is sent on a connection that it is closing.
    common_http_protocol_options: {idle_timeout: 4s}
    {{- if .tls }}
    upstream_http_protocol_options:
      auto_sni: true
      auto_san_validation: {{ .checkName }}
      override_auto_sni_header: x-kvpick-tls-name
    {{- end }}
{{- end }}
