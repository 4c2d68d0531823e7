{{/*
The pools as a JSON list, with every default filled in, so that no other template tells `pool` from `pools`. Each has the
fields of both, and a `suffix` for the names of its objects, which is empty without `pools`.
*/}}
{{- define "kvpick.pools" -}}
{{- $v := .Values -}}
{{- $ownName := eq (include "kvpick.appName" .) "kvpick" | ternary .Release.Name (include "kvpick.name" .) -}}
{{- $entries := $v.pools | default (list (dict "name" ($v.pool.name | default $ownName))) -}}
{{- $firstPort := 9002 -}}
{{- range $entries }}{{ if eq (int .port) 9002 }}{{ $firstPort = 0 }}{{ end }}{{ end -}}
{{- $pools := list -}}
{{- range $position, $entry := $entries -}}
  {{- $pool := deepCopy $v.pool -}}
  {{- $_ := set $pool "matches" $v.httpRoute.matches -}}
  {{- $_ = set $pool "engineEventPorts" $v.networkPolicy.engineEventPorts -}}
  {{- /* `merge` would take false for unset. */ -}}
  {{- range $key, $value := $entry }}{{ $_ = set $pool $key $value }}{{ end -}}
  {{- $_ = set $pool "suffix" (empty $v.pools | ternary "" (print "-" .name)) -}}
  {{- $_ = set $pool "hasLabels" (not (empty $pool.matchLabels)) -}}
  {{- /* The default is here because Helm would merge one in values.yaml into the user's labels. */ -}}
  {{- $_ = set $pool "matchLabels" ($pool.matchLabels | default (dict "app" .name)) -}}
  {{- /* A port that followed the position would lead to another pool in old pods, while a changed list rolls out. */ -}}
  {{- $fromName := add 20000 (mod (sha256sum .name | adler32sum | atoi) 10000) -}}
  {{- $_ = set $pool "port" (.port | default (eq $position 0 | ternary $firstPort 0) | default $fromName) -}}
  {{- $pools = append $pools $pool -}}
{{- end -}}
{{ toJson $pools }}
{{- end }}

{{/* Takes a pool. */}}
{{- define "kvpick.poolRef" -}}
{group: inference.networking.k8s.io, kind: InferencePool, name: {{ quote .name }}}
{{- end }}

{{/* Takes a pool. A port's name has at most 15 characters, which is too few for the pool's. */}}
{{- define "kvpick.portName" -}}
grpc-{{ eq (int .port) 9002 | ternary "ext-proc" (int .port) }}
{{- end }}

{{/* The ext-proc port that the standalone Envoy calls. With `pools`, it is the one that chooses a pool by model. */}}
{{- define "kvpick.frontPort" -}}
{{ empty .Values.pools | ternary 9002 9004 }}
{{- end }}

{{/* Takes the root context and a pool. Gives its HTTPRoute's matches as JSON: each of its own, once for each model. */}}
{{- define "kvpick.matches" -}}
{{- $v := (first .).Values -}}
{{- $pool := last . -}}
{{- $header := $v.httpRoute.modelHeader | default (eq $v.provider "envoy" | ternary "x-ai-eg-model" "X-Gateway-Base-Model-Name") -}}
{{- $matches := list -}}
{{- range $model := $pool.models -}}
  {{- range $pool.matches | default (list dict) -}}
    {{- $headers := append (.headers | default list) (dict "name" $header "value" $model) -}}
    {{- $matches = append $matches (set (deepCopy .) "headers" $headers) -}}
  {{- end -}}
{{- end -}}
{{ $matches | default $pool.matches | default list | toJson }}
{{- end }}

{{/*
Takes the root context and a pool. Says whether to add GKE's two policies. A pool that someone else made usually has its
own, and the chart does not know its port. A release that has them already keeps them, also when it moves from `pool` to
`pools`, because without them GKE would find no healthy model pod.
*/}}
{{- define "kvpick.gkePolicies" -}}
{{- $root := first . -}}
{{- $pool := last . -}}
{{- $wanted := toString $pool.gkePolicies -}}
{{- if and (eq $root.Values.provider "gke") (ne $wanted "false") -}}
  {{- if or $pool.create (eq $wanted "true") -}}
    true
  {{- else if and $root.Release.IsUpgrade ($root.Capabilities.APIVersions.Has "networking.gke.io/v1/HealthCheckPolicy") -}}
    {{- $name := include "kvpick.name" $root -}}
    {{- $own := lookup "networking.gke.io/v1" "HealthCheckPolicy" $root.Release.Namespace (print $name $pool.suffix) -}}
    {{- $single := lookup "networking.gke.io/v1" "HealthCheckPolicy" $root.Release.Namespace $name -}}
    {{- if or $own (eq (dig "spec" "targetRef" "name" "" $single) $pool.name) }}true{{ end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "kvpick.checkPools" -}}
{{- $v := .Values -}}
{{- if and $v.pools (or $v.pool.name $v.pool.matchLabels) -}}
  {{- fail "pool.name and pool.matchLabels describe a single pool: with pools, move them into an entry of that list" -}}
{{- end -}}
{{- $ports := dict "9003" "health checks" "9090" "metrics" -}}
{{- $_ := set $ports (get ($v.flags | default dict) "admin-port" | default 9091 | int | toString) "the admin API" -}}
{{- if eq $v.provider "standalone" -}}
  {{- range list "8080" "9901" (include "kvpick.frontPort" .) }}{{ $_ = set $ports . "the standalone Envoy" }}{{ end -}}
{{- end -}}
{{- with include "kvpick.shadowPort" . -}}
  {{- if or (hasKey $ports .) (and (not $v.pools) (eq . "9002")) -}}
    {{- fail (printf "shadow.port %s is taken by %s" . (get $ports . | default "ext-proc")) -}}
  {{- end -}}
  {{- $_ = set $ports . "shadow.port" -}}
{{- end -}}
{{- $names := dict -}}
{{- $routed := dict -}}
{{- range $pool := include "kvpick.pools" . | fromJsonArray -}}
  {{- $port := int .port | toString -}}
  {{- if hasKey $names .name -}}
    {{- fail (printf "pools has the name %s twice" .name) -}}
  {{- else if and $v.pools (hasKey $ports $port) -}}
    {{- fail (printf "port %s of the pool %s is taken by %s: give the pool another in pools[].port" $port .name (get $ports $port)) -}}
  {{- else if and .engineEventPorts (not .create) (not .hasLabels) -}}
    {{- fail (printf "networkPolicy.engineEventPorts needs the pool.matchLabels and pool.targetPorts of the existing pool %s" .name) -}}
  {{- end -}}
  {{- $_ = set $names .name true -}}
  {{- $_ = set $ports $port (print "the pool " .name) -}}
  {{- if and $v.pools $v.httpRoute.create -}}
    {{- range include "kvpick.matches" (list $ $pool) | fromJsonArray | default (list dict) | uniq -}}
      {{- if hasKey $routed (toJson .) -}}
        {{- fail (printf "the routes of the pools %s and %s match the same requests: give each its own pools[].models" (get $routed (toJson .)) $pool.name) -}}
      {{- end -}}
      {{- $_ = set $routed (toJson .) $pool.name -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}
