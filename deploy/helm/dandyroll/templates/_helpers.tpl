{{/* These take (list $ COMPONENT). */}}

{{- define "dandyroll.name" -}}
{{ (first .).Release.Name | trunc 40 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "dandyroll.labels" -}}
app.kubernetes.io/name: dandyroll
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "dandyroll.metadata" -}}
name: {{ include "dandyroll.name" . }}
labels: {{- include "dandyroll.labels" . | nindent 2 }}
{{- end }}

{{- define "dandyroll.pod" -}}
{{- $values := get (first .).Values (last .) -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.secrets.pull }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
{{- end }}

{{- define "dandyroll.claim" -}}
{{- $volume := (get (first .).Values (last .)).volume -}}
metadata: {name: data}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ $volume.size | quote }}}
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}

{{- define "dandyroll.headless" -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "dandyroll.name" . }}-pods
  labels: {{- include "dandyroll.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "dandyroll.labels" . | nindent 4 }}
{{- end }}
