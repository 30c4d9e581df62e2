{{- $me := list . "gateway" }}
{{- $name := include "dandyroll.name" $me }}
{{- $gateway := .Values.gateway }}
# A StatefulSet, so that a replaced pod finds the spool that the old one left.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "dandyroll.metadata" $me | nindent 2 }}
spec:
  serviceName: {{ $name }}-pods
  podManagementPolicy: Parallel
  {{- if not $gateway.autoscaling.enabled }}
  replicas: {{ $gateway.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "dandyroll.labels" $me | nindent 6 }}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  volumeClaimTemplates:
    - {{- include "dandyroll.claim" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "dandyroll.labels" $me | nindent 8 }}
      annotations:
        # A change to these needs a restart. The rest is reloaded.
        dandyroll/settings: {{ pick .Values.settings "spool" "seals" "archive" "limits" "timeouts" | toJson | sha256sum | quote }}
    spec:
      {{- include "dandyroll.gatewayPod" . | nindent 6 }}
      # The drain, and a minute for preStop and for flushing records and telemetry.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 60 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "dandyroll.labels" $me | nindent 14 }}
      containers:
        - name: gateway
          {{- include "dandyroll.container" . | nindent 10 }}
          args: [serve, --listen, "0.0.0.0:8080", --workers, {{ quote $gateway.workers }}]
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # Requests keep arriving until every node has dropped this endpoint.
            preStop:
              sleep: {seconds: 10}
          resources: {{ toJson $gateway.resources }}
      volumes: {{- include "dandyroll.volumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "dandyroll.metadata" $me | nindent 2 }}
spec:
  type: {{ $gateway.serviceType }}
  selector: {{- include "dandyroll.labels" $me | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
{{ include "dandyroll.headless" $me }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "dandyroll.metadata" $me | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "dandyroll.labels" $me | nindent 6 }}
{{- if $gateway.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "dandyroll.metadata" $me | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}}
  minReplicas: {{ $gateway.replicas }}
  maxReplicas: {{ $gateway.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $gateway.autoscaling.cpuPercent }}}
  behavior:
    # Slowly, because a pod that leaves while Redis is down leaves its records on its volume.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
