{{- $name := include "kvpick.name" . -}}
{{- $account := include "kvpick.serviceAccount" . -}}
{{- if ne (toString (.Values.serviceAccount).create) "false" }}
apiVersion: v1
kind: ServiceAccount
{{ include "kvpick.metadata" (dict "root" . "name" $account) }}
  {{- with (.Values.serviceAccount).annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "kvpick.metadata" (dict "root" .) }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [inference.networking.k8s.io], resources: [inferencepools], verbs: [list, watch]}
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [list, watch]
  {{- if include "kvpick.hasSecretContainer" . }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}], verbs: [get{{ if include "kvpick.podsFillSecret" . }}, patch{{ end }}]}
  {{- end }}
  {{- if .Values.prefixIndex.create }}
  {{- $indexes := list }}
  {{- range include "kvpick.pools" . | fromJsonArray }}{{ $indexes = append $indexes (print $name .suffix) }}{{ end }}
  - {apiGroups: [kvpick.dev], resources: [prefixindexes], resourceNames: {{ toJson $indexes }}, verbs: [get]}
  - {apiGroups: [kvpick.dev], resources: [prefixindexes/status], resourceNames: {{ toJson $indexes }}, verbs: [update]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "kvpick.metadata" (dict "root" .) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ quote .Release.Namespace }}}
