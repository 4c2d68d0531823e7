{{- $name := include "kvpick.name" . -}}
apiVersion: v1
kind: ServiceAccount
{{ include "kvpick.metadata" (dict "root" .) }}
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
  {{- if .Values.prefixIndex.create }}
  - {apiGroups: [kvpick.dev], resources: [prefixindexes], resourceNames: [{{ $name }}], verbs: [get]}
  - {apiGroups: [kvpick.dev], resources: [prefixindexes/status], resourceNames: [{{ $name }}], verbs: [update]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "kvpick.metadata" (dict "root" .) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
