{{/* A Kubernetes quantity, such as 500m or 2Gi, as a plain number. */}}
{{- define "kvpick.quantity" -}}
{{- $text := toString . -}}
{{- $suffix := regexFind "[a-zA-Z]+$" $text -}}
{{- $factors := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12
  "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- if not (hasKey $factors $suffix) }}{{ fail (printf "resources.limits: cannot read the unit of %s" $text) }}{{ end -}}
{{ mulf (trimSuffix $suffix $text) (get $factors $suffix) }}
{{- end }}

{{/* How many workers a replica has. With auto, it is what kvpick will make of the CPU limit. */}}
{{- define "kvpick.workerCount" -}}
{{- if eq (toString .Values.workers) "auto" -}}
  {{- $limit := get ((.Values.resources).limits | default dict) "cpu" -}}
  {{- if not $limit -}}
    {{- fail "workers=auto follows the CPU limit, and would take the whole node without one: set resources.limits.cpu, or a number of workers" -}}
  {{- end -}}
  {{- sub (include "kvpick.quantity" $limit | floor) 1 | max 0 | min 16 -}}
{{- else -}}
  {{- int .Values.workers -}}
{{- end -}}
{{- end }}

{{/*
The picker's resources, with room for its workers. Helm does not tell a template which values the user gave, so a
request counts as the user's if it differs from the one in values.yaml. That also holds after --reuse-values.
*/}}
{{- define "kvpick.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- $requests := $resources.requests | default dict -}}
{{- $limits := $resources.limits | default dict -}}
{{- with include "kvpick.workerCount" . | int -}}
  {{- $defaults := dict "cpu" 1 "memory" "2Gi" -}}
  {{- $needs := dict "cpu" (add 1 .) "memory" (printf "%dMi" (add 2048 (mul 512 .))) -}}
  {{- range $name, $need := $needs -}}
    {{- if eq (get $requests $name | toJson) (get $defaults $name | toJson) -}}
      {{- /* The API server refuses a request above its limit. */ -}}
      {{- $limit := get $limits $name | default $need -}}
      {{- $fits := le (include "kvpick.quantity" $need | float64) (include "kvpick.quantity" $limit | float64) -}}
      {{- $_ := set $requests $name ($fits | ternary $need $limit) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{ toJson $resources }}
{{- end }}

{{/* How the autoscaler learns the wait: adapter, keda or none. */}}
{{- define "kvpick.waitSource" -}}
{{- $source := (.Values.autoscaling.wait).source | default "auto" -}}
{{- if ne $source "auto" -}}
  {{- $source -}}
{{- else if include "kvpick.workerCount" . | int -}}
  adapter
{{- else -}}
  none
{{- end -}}
{{- end }}

{{/*
The most streams that a gateway should put on one connection to a picker with workers. The kernel shares out connections
and not streams, so a low limit is what keeps several workers busy at once.
*/}}
{{- define "kvpick.streamsPerConnection" -}}
32
{{- end }}
