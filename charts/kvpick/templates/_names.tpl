{{/*
Takes the root context, a kind and a name, and looks that up in the release's namespace. Gives JSON without a list's items.
Names are needed hundreds of times in a render, so each answer is kept in .Release, which all templates and aliases share.
*/}}
{{- define "kvpick.lookup" -}}
{{- $release := (first .).Release -}}
{{- $key := printf "kvpick/%s/%s" (index . 1) (last .) -}}
{{- if not (hasKey $release $key) -}}
  {{- $_ := set $release $key (omit (lookup "v1" (index . 1) $release.Namespace (last .)) "items" | toJson) -}}
{{- end -}}
{{ get $release $key }}
{{- end }}

{{/* Says whether Helm talks to a cluster, which answers even an empty list with a kind and a version. */}}
{{- define "kvpick.live" -}}
{{ if include "kvpick.lookup" (list . "Secret" "") | fromJson }}true{{ end }}
{{- end }}

{{/* In an umbrella chart, the chart's name is its alias, which keeps the selectors of two aliases apart. */}}
{{- define "kvpick.appName" -}}
{{ .Values.nameOverride | default (include "kvpick.keptAppName" .) | default .Chart.Name | trunc 63 | trimAll "-_" }}
{{- end }}

{{/*
Earlier charts ignored the alias. An alias that was installed by one keeps the plain names, because selectors cannot
change and routes name the pool. The Service then records the alias, so that one added later does not take them too.
*/}}
{{- define "kvpick.keptAppName" -}}
{{- if and .Release.IsUpgrade (ne .Chart.Name "kvpick") -}}
  {{- $plain := include "kvpick.nameFor" (list . "kvpick") -}}
  {{- $service := include "kvpick.lookup" (list . "Service" $plain) | fromJson -}}
  {{- $selector := dig "spec" "selector" dict $service -}}
  {{- if and
    (eq (.Values.fullnameOverride | default $plain) $plain)
    (eq (get $selector "app.kubernetes.io/name") "kvpick")
    (eq (get $selector "app.kubernetes.io/instance") .Release.Name)
    (eq (dig "metadata" "annotations" "kvpick.dev/alias" .Chart.Name $service) .Chart.Name) -}}
    kvpick
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Gives the alias to record on the Service, if it has the plain name. Helm itself would let two overwrite each other. */}}
{{- define "kvpick.claimPlainName" -}}
{{- $plain := include "kvpick.nameFor" (list . "kvpick") -}}
{{- if and (not .Chart.IsRoot) (eq (include "kvpick.name" .) $plain) -}}
  {{- with get .Release "kvpick/alias" -}}
    {{- fail (printf "%s and %s would both name their objects %s: set nameOverride of the one that is new to its alias" . $.Chart.Name $plain) -}}
  {{- end -}}
  {{- $_ := set .Release "kvpick/alias" .Chart.Name -}}
  {{- if include "kvpick.live" . }}{{ .Chart.Name }}{{ end -}}
{{- end -}}
{{- end }}

{{- define "kvpick.name" -}}
{{ .Values.fullnameOverride | default (include "kvpick.nameFor" (list . (include "kvpick.appName" .))) }}
{{- end }}

{{/*
Takes the root context and the name in selectors. A Service's name must begin with a letter, hold no dot and leave room
for a suffix. A release's need not.
*/}}
{{- define "kvpick.nameFor" -}}
{{- $release := (first .).Release.Name -}}
{{- $app := last . -}}
{{- $stem := eq $app "kvpick" | ternary $release (printf "%s-%s" $release $app) -}}
{{- $name := or (ne $app "kvpick") (contains "kvpick" $stem) | ternary $stem (printf "%s-kvpick" $stem) -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,51}$" $name -}}
{{ $name }}
{{- else -}}
kvpick-{{ regexReplaceAll "[._]" (lower $stem) "-" | trunc 36 | trimAll "-" }}-{{ sha256sum $stem | trunc 8 }}
{{- end -}}
{{- end }}
