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
{{- with $values.serviceAccount }}
serviceAccountName: {{ quote . }}
{{- end }}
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

{{/* This takes the name of a SecretProviderClass. */}}

{{- define "dandyroll.csi" -}}
csi:
  driver: secrets-store.csi.k8s.io
  readOnly: true
  volumeAttributes: {secretProviderClass: {{ quote . }}}
{{- end }}

{{/* What the gateway and the bundle's job share. These take $. */}}

{{- define "dandyroll.gatewayPod" -}}
{{ include "dandyroll.pod" (list . "gateway") }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "dandyroll.container" -}}
image: {{ required "set gateway.image" .Values.gateway.image | quote }}
env:
  - name: DANDYROLL_REDIS
    valueFrom:
      secretKeyRef: {name: {{ quote .Values.secrets.redis }}, key: url}
  {{- range .Values.gateway.env }}
  - {{ toJson . }}
  {{- end }}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
# No subPath: such a mount never sees an update.
volumeMounts:
  - {name: settings, mountPath: /etc/dandyroll, readOnly: true}
  - {name: tenants, mountPath: /etc/dandyroll/tenants, readOnly: true}
  - {name: keys, mountPath: /etc/dandyroll/keys, readOnly: true}
  - {name: data, mountPath: /var/lib/dandyroll}
  - {name: tmp, mountPath: /tmp}
{{- end }}

{{- define "dandyroll.volumes" -}}
- name: settings
  configMap: {name: {{ include "dandyroll.name" (list . "settings") }}}
- name: tenants
  configMap: {name: {{ include "dandyroll.name" (list . "tenants") }}}
- name: keys
  {{- with .Values.secrets.providerClass.gateway }}
  {{- include "dandyroll.csi" . | nindent 2 }}
  {{- else }}
  projected:
    defaultMode: 0440
    sources:
      - secret: {name: {{ quote .Values.secrets.keys }}}
      - secret: {name: {{ quote .Values.secrets.watermarkKeys }}, optional: {{ not (int .Values.vllm.replicas) }}}
  {{- end }}
- name: tmp
  emptyDir: {}
{{- end }}
