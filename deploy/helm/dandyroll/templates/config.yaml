{{- $settings := deepCopy .Values.settings }}
{{- range list "listen" "metrics_listen" "redis" "state" "pseudonym_secret_file" }}
  {{- if hasKey $settings . }}{{ fail (printf "settings.%s is set by the chart" .) }}{{ end }}
{{- end }}
{{- if dig "timeouts" "drain" "" $settings }}{{ fail "set drainSeconds, not settings.timeouts.drain" }}{{ end }}
{{- if not .Values.tenants }}{{ fail "set tenants, as with --set-file tenants.acme=config/tenants/acme.yaml" }}{{ end }}

{{- $backends := $settings.backends | default list }}
{{- $vllm := include "dandyroll.name" (list . "vllm") }}
{{- range until (int .Values.vllm.replicas) }}
  {{- $backends = append $backends (dict "url" (printf "http://%s-%d.%s-pods:8000" $vllm . $vllm) "watermark" "plugin") }}
{{- end }}
{{- if not $backends }}{{ fail "set vllm.replicas or settings.backends" }}{{ end }}

{{- $own := dict "backends" $backends "metrics_listen" "0.0.0.0:9464" "state" "/var/lib/dandyroll/state" }}
{{- $_ := set $own "pseudonym_secret_file" "keys/pseudonyms.secret" }}
{{- $_ := set $own "timeouts" (dict "drain" (printf "%ds" (int .Values.drainSeconds))) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "dandyroll.metadata" (list . "settings") | nindent 2 }}
data:
  dandyroll.yaml: {{ mergeOverwrite $settings $own | toYaml | toJson }}
  {{- with .Values.keys }}
  keys.yaml: {{ ternary . (toYaml .) (kindIs "string" .) | toJson }}
  {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "dandyroll.metadata" (list . "tenants") | nindent 2 }}
data:
  {{- range $name, $tenant := .Values.tenants }}
  {{ $name }}.yaml: {{ ternary $tenant (toYaml $tenant) (kindIs "string" $tenant) | toJson }}
  {{- end }}
