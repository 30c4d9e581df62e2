# Scrape each replica's metrics_listen port as the job `dandyroll`.
groups:
  - name: dandyroll-marks
    rules:
      # Up to one marked response in 1,000 is called missing by chance.
      - alert: DandyrollMarksMissing
        expr: |
          sum by (dandyroll_backend) (increase(dandyroll_choices_total{dandyroll_status="missing"}[15m])) >= 3
          and
          sum by (dandyroll_backend) (increase(dandyroll_choices_total{dandyroll_status="missing"}[15m]))
            / sum by (dandyroll_backend) (increase(dandyroll_choices_total{dandyroll_status=~"marked|missing"}[15m])) > 0.01
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.dandyroll_backend }} served responses without their mark."
          description: Run `dandyroll check` for the cause, and `dandyroll audit --records` for the responses.
      - alert: DandyrollTenantBypasses
        expr: |
          sum by (dandyroll_tenant) (increase(dandyroll_choices_total{dandyroll_status="bypassed"}[1h])) >= 20
          and
          sum by (dandyroll_tenant) (increase(dandyroll_choices_total{dandyroll_status="bypassed"}[1h]))
            / sum by (dandyroll_tenant) (increase(dandyroll_choices_total{dandyroll_status!="off"}[1h])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of the responses to {{ $labels.dandyroll_tenant }} cannot be marked."
          description: dandyroll_bypasses_total has the reasons. Consider the tenant's `unmarkable` setting.
      # With 100 choices, chance moves a share by 15 points less than once in 500 hours.
      - alert: DandyrollTraceableShareFell
        expr: |
          sum by (dandyroll_tenant) (increase(dandyroll_attribution_total{dandyroll_traceable="true"}[7d] offset 1h))
            / (sum by (dandyroll_tenant) (increase(dandyroll_attribution_total[7d] offset 1h)) >= 1000)
          -
          sum by (dandyroll_tenant) (increase(dandyroll_attribution_total{dandyroll_traceable="true"}[1h]))
            / (sum by (dandyroll_tenant) (increase(dandyroll_attribution_total[1h])) >= 100)
          > 0.15
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Less of the output for {{ $labels.dandyroll_tenant }} can be traced than in its past week."
          description: "`dandyroll audit --since 1h` names the cause. The dashboard has the share by workload."
      - alert: DandyrollBackendFailing
        expr: max by (dandyroll_backend) (dandyroll_backend_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.dandyroll_backend }} is down, or does not mark with one of its keys."
          description: It gets no requests that it cannot mark. `dandyroll check` shows the cause.

  - name: dandyroll-records
    rules:
      - alert: DandyrollRedisDown
        expr: dandyroll_redis_down == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Records from {{ $labels.instance }} are not reaching Redis."
          description: They wait in the spool. The gateway's log has the cause.
      - alert: DandyrollSpoolFilling
        expr: dandyroll_spool_fill > 0.8
        labels: {severity: critical}
        annotations:
          summary: "The spool of {{ $labels.instance }} is over 80% full."
          description: When it is full, the gateway refuses requests or drops records, as `spool.when_full` says.
      - alert: DandyrollSpoolStranded
        expr: |
          max by (namespace, pod) (last_over_time(dandyroll_redis_down[1d])) == 1
          unless on (namespace, pod) dandyroll_redis_down
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A gateway stopped while Redis was down, and its volume may hold records.
          description: Start a gateway on that volume, by scaling up for example, and it delivers them.
      - alert: DandyrollRecordsLost
        expr: increase(dandyroll_records_lost_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} served requests and dropped their records."
          description: The spool is full and `spool.when_full` is `serve`. Restore Redis.
      - alert: DandyrollLedgerFindings
        expr: max by (dandyroll_tenant) (dandyroll_ledger_findings) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The records of {{ $labels.dandyroll_tenant }} differ from their seals."
          description: Run `dandyroll audit --full`. If the cause is known, sign that with `dandyroll ledger acknowledge`.
      - alert: DandyrollSealsFailing
        expr: dandyroll_seals_lag_seconds > 600
        labels: {severity: critical}
        annotations:
          summary: "Records from {{ $labels.instance }} have waited over 10 minutes for a seal."
          description: The gateway's log has the cause, such as a signing key that cannot be read.
      - alert: DandyrollMaintenanceStalled
        expr: dandyroll_maintenance_age_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "The ledger's maintenance on {{ $labels.instance }} has not worked for 15 minutes."
          description: Records may not be archived or expired meanwhile. `dandyroll ledger maintain` shows the cause.
      - alert: DandyrollRedisNearlyFull
        expr: max(dandyroll_redis_fill) > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis uses over 85% of its maxmemory.
          description: When it is full, records wait in the spools. Raise maxmemory, archive sooner, or shorten retention.

  - name: dandyroll-service
    rules:
      - alert: DandyrollDown
        expr: absent(up{job="dandyroll"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers a scrape.
          description: While this fires, the other alerts cannot.
      - alert: DandyrollRequestsFailing
        expr: |
          (
            sum(increase(dandyroll_errors_total{error_type=~"no_backend.*|backend_[^4].*|audit_unavailable|internal_error"}[5m])) >= 5
          )
          > 0.05 * (sum(increase(gen_ai_client_inference_duration_seconds_count[5m])) or vector(0))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The gateway or its backends fail more than one request for every twenty served.
          description: dandyroll_errors_total has the kinds. Callers' own errors and 429s do not count.
      - alert: DandyrollStreamsCutOff
        expr: |
          sum(increase(gen_ai_client_inference_duration_seconds_count{error_type="backend_failed"}[5m]))
            / sum(increase(gen_ai_client_inference_duration_seconds_count[5m])) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Backends break off over 2% of the replies that they begin.
          description: The gateway's log names the backend.
      - alert: DandyrollConfigRejected
        expr: dandyroll_config_rejected == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has rejected its config files."
          description: It kept the last good one, but cannot restart until `dandyroll check --offline` passes.
