{{- $me := list . "gateway" }}
{{- if .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "dandyroll.name" $me }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  jobLabel: app.kubernetes.io/name  # the alerts expect job="dandyroll"
  selector:
    matchLabels: {{- include "dandyroll.labels" $me | nindent 6 }}
  podMetricsEndpoints: [{port: metrics}]
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "dandyroll.name" $me }}
  labels: {{ toJson .Values.monitoring.labels }}
spec: {{ fromYaml .Values.monitoring.rules | toJson }}
{{- end }}
