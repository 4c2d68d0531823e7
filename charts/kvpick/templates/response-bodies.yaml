{{- /*
With responseBodies=false, patches the route in each Gateway's Envoy so that it sends kvpick no response bodies. Neither
gateway has a setting for that. The names below are those that each gateway gives to the parts of its Envoy's
configuration. NGINX and the standalone Envoy need no patch.
*/ -}}
{{- $v := .Values -}}
{{- /* After --reuse-values the value may be missing, which must not count as false. */ -}}
{{- if and (eq (toString $v.responseBodies) "false") (not (has $v.provider (list "nginx" "standalone"))) (not ($v.shadow).enabled) -}}
{{- $patch := $v.gatewayPatch | default dict -}}
{{- $apis := .Capabilities.APIVersions -}}
{{- if eq $v.provider "gke" -}}
  {{- fail "responseBodies=false does not work with provider=gke: GKE's gateway has no setting for it. Raise workers instead" -}}
{{- else if eq $v.provider "none" -}}
  {{- fail "responseBodies=false needs provider=istio or provider=envoy, because the chart cannot configure any other gateway. See docs/gateways.md to do it yourself" -}}
{{- else if and (eq $v.provider "envoy") ($apis.Has "gateway.networking.k8s.io/v1") (not ($apis.Has "gateway.envoyproxy.io/v1alpha1")) -}}
  {{- fail "responseBodies=false needs Envoy AI Gateway's EnvoyPatchPolicy, which this cluster lacks. agentgateway always sends response bodies, so raise workers there instead" -}}
{{- end -}}

{{- $namespace := .Release.Namespace -}}
{{- $pools := include "kvpick.pools" . | fromJsonArray -}}
{{- $perRoute := "type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute" -}}
{{- /* Asking for the trailers keeps the stream open until the response ends, and the request's load reserved. */ -}}
{{- $mode := dict "request_header_mode" "SEND" "request_body_mode" "FULL_DUPLEX_STREAMED" "request_trailer_mode" "SEND"
  "response_header_mode" "SEND" "response_body_mode" "NONE" "response_trailer_mode" "SEND" -}}

{{- /* A patch names its pool's picker, so a second one on the same route would send requests to the wrong pool. */ -}}
{{- $patched := dict -}}
{{- range $pool := $pools -}}
  {{- $route := (.gatewayPatch).route | default $patch.route -}}
  {{- if eq $v.httpRoute.create (not (empty $route)) -}}
    {{- fail "responseBodies=false patches one route for each pool: either set httpRoute.create, or name your own HTTPRoute in gatewayPatch.route" -}}
  {{- end -}}
  {{- $_ := set $pool "route" ($route | default (print (include "kvpick.name" $) .suffix)) -}}
  {{- $rules := list -}}
  {{- range (.gatewayPatch).rules | default $patch.rules | default (list 0) -}}
    {{- $rules = append $rules (kindIs "string" . | ternary . (printf "%s.%s.%d" $namespace $pool.route (int .))) -}}
  {{- end -}}
  {{- $_ = set $pool "rules" $rules -}}
  {{- range eq $v.provider "istio" | ternary (uniq $rules) (list $pool.route) -}}
    {{- if hasKey $patched . -}}
      {{- fail (printf "responseBodies=false would patch %s for two pools: give each its own pools[].gatewayPatch" .) -}}
    {{- end -}}
    {{- $_ = set $patched . true -}}
  {{- end -}}
{{- end -}}
{{- if not $v.httpRoute.parentRefs -}}
  {{- fail "responseBodies=false patches the route's Gateway: set httpRoute.parentRefs[0].name" -}}
{{- end -}}

{{- /* Several parents may be listeners of one Gateway, which gets one object. */ -}}
{{- $listenersOf := dict -}}
{{- range $v.httpRoute.parentRefs -}}
  {{- if ne (.kind | default "Gateway") "Gateway" -}}
    {{- fail (printf "responseBodies=false can patch only a Gateway, and httpRoute.parentRefs has a %s" .kind) -}}
  {{- else if and (eq $v.provider "envoy") (not .sectionName) (not $patch.routeConfigurations) -}}
    {{- fail "with responseBodies=false, Envoy AI Gateway is patched by listener: name it in httpRoute.parentRefs[].sectionName, such as http" -}}
  {{- end -}}
  {{- $gateway := printf "%s/%s" (.namespace | default $namespace) .name -}}
  {{- $_ := set $listenersOf $gateway (append (get $listenersOf $gateway | default list) (printf "%s/%s" $gateway .sectionName)) -}}
{{- end -}}

{{- range $gateway, $listeners := $listenersOf }}
{{- /* A patch must be in its Gateway's namespace, which releases of one name in other namespaces may share. */}}
{{- $name := printf "%s.%s.%s" (include "kvpick.name" $) $namespace (base $gateway) }}
{{- $metadata := include "kvpick.metadata" (dict "root" $ "name" $name "namespace" (dir $gateway)) }}
{{- $target := dict "group" "gateway.networking.k8s.io" "kind" "Gateway" "name" (base $gateway) }}
---
{{- if eq $v.provider "istio" }}
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
{{ $metadata }}
spec:
  targetRefs: [{{ toJson $target }}]
  configPatches:
    {{- range $pool := $pools }}
    {{- range .rules }}
    - applyTo: HTTP_ROUTE
      match:
        context: GATEWAY
        routeConfiguration:
          vhost:
            route: {name: {{ quote . }}}
      patch:
        operation: MERGE
        value:
          typed_per_filter_config:
            # This replaces Istio's own entry, so it repeats the picker's cluster and the failure mode.
            envoy.filters.http.ext_proc:
              "@type": {{ $perRoute }}
              overrides:
                processing_mode: {{ toJson $mode }}
                failure_mode_allow: {{ eq $pool.failureMode "FailOpen" }}
                grpc_service:
                  envoy_grpc:
                    cluster_name: outbound|{{ int $pool.port }}||{{ include "kvpick.name" $ }}.{{ $namespace }}.svc.{{ $patch.clusterDomain | default "cluster.local" }}
    {{- end }}
    {{- end }}
{{- else }}
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
{{ $metadata }}
spec:
  targetRef: {{ toJson $target }}
  type: JSONPatch
  jsonPatches:
    {{- range $pool := $pools }}
    {{- range $patch.routeConfigurations | default $listeners | uniq }}
    - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
      name: {{ quote . }}
      operation:
        op: add
        jsonPath: "..routes[?match(@.name, 'httproute/{{ $namespace }}/{{ $pool.route | replace "." "[.]" }}/.*')]"
        # The last part is the name of the pool's filter, in which ~1 stands for a slash.
        path: typed_per_filter_config/envoy.filters.http.ext_proc~1endpointpicker~1{{ $pool.name }}_{{ $namespace }}_ext_proc
        value:
          "@type": {{ $perRoute }}
          overrides:
            processing_mode: {{ toJson $mode }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
