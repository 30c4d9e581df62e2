{{- if .Values.bundle.enabled }}
{{- if not .Values.settings.archive }}{{ fail "bundle.enabled needs settings.archive" }}{{ end }}
{{- $me := list . "bundle" }}
apiVersion: batch/v1
kind: CronJob
metadata: {{- include "dandyroll.metadata" $me | nindent 2 }}
spec:
  schedule: {{ quote .Values.bundle.schedule }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # With status 4 the bundle was written and has findings, which another try would not change.
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: {operator: In, values: [4]}
      template:
        metadata:
          labels: {{- include "dandyroll.labels" $me | nindent 12 }}
        spec:
          {{- include "dandyroll.gatewayPod" . | nindent 10 }}
          restartPolicy: Never
          containers:
            - name: bundle
              {{- include "dandyroll.container" . | nindent 14 }}
              args: [audit, --since, last-month, --until, last-month, --bundle-to-archive]
              resources: {{ toJson .Values.bundle.resources }}
          volumes:
            {{- include "dandyroll.volumes" . | nindent 12 }}
            - name: data
              emptyDir: {}
{{- end }}
