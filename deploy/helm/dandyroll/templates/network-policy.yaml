{{- $gateway := list . "gateway" }}
{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "dandyroll.metadata" $gateway | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "dandyroll.labels" $gateway | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080}]
      from: {{ toJson $policy.clients }}
    {{- with $policy.scrapers }}
    # The metrics name every tenant.
    - ports: [{port: 9464}]
      from: {{ toJson . }}
    {{- end }}
---
# Whoever reaches an engine can generate unmarked, or with any key.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "dandyroll.metadata" (list . "engines") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {dandyroll/engine: {{ quote .Release.Name }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "dandyroll.labels" $gateway | nindent 14 }}
        {{- range $policy.engineScrapers }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
