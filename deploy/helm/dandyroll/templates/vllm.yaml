{{- $me := list . "vllm" }}
{{- $vllm := .Values.vllm }}
{{- $drain := int .Values.drainSeconds }}
{{- if int $vllm.replicas }}
# A StatefulSet, so that each engine has a name by which the gateway probes it and keeps a prompt with its prefix cache.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "dandyroll.metadata" $me | nindent 2 }}
spec:
  serviceName: {{ include "dandyroll.name" $me }}-pods
  podManagementPolicy: Parallel
  replicas: {{ $vllm.replicas }}
  selector:
    matchLabels: {{- include "dandyroll.labels" $me | nindent 6 }}
  volumeClaimTemplates:
    - {{- include "dandyroll.claim" $me | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "dandyroll.labels" $me | nindent 8 }}
        dandyroll/engine: {{ quote .Release.Name }}
    spec:
      {{- include "dandyroll.pod" $me | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $drain 30 }}
      containers:
        - name: vllm
          image: {{ required "set vllm.image, or vllm.replicas to 0" $vllm.image | quote }}
          {{- $own := list (required "set vllm.model" $vllm.model) "--port" 8000 "--shutdown-timeout" $drain }}
          args:
            {{- range concat $own $vllm.args }}
            {{- /* As JSON, since Helm would write 1048576 as 1.048576e+06, and a mapping in Go's own form. */}}
            - {{ ternary . (toJson .) (kindIs "string" .) | toJson }}
            {{- end }}
          env: {{ toJson $vllm.env }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 360  # an hour, for the download
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $vllm.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: keys, mountPath: /etc/dandyroll/keys, readOnly: true}
            - {name: data, mountPath: /root/.cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: keys
          {{- if .Values.secrets.providerClass.gateway }}
          {{- include "dandyroll.csi" (required "set secrets.providerClass.vllm too" .Values.secrets.providerClass.vllm) | nindent 10 }}
          {{- else }}
          secret: {secretName: {{ quote .Values.secrets.watermarkKeys }}, defaultMode: 0400}
          {{- end }}
        - name: shm
          emptyDir: {medium: Memory}
---
{{ include "dandyroll.headless" $me }}
{{- end }}
