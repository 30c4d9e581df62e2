# For `promtool test rules`. Each case lists all the alerts that fire at a moment.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: ordinary traffic, with callers' errors, brief faults and rare chance findings
    interval: 1m
    input_series:
      - &up {series: 'up{job="dandyroll"}', values: 1x60}
      - &served {series: gen_ai_client_inference_duration_seconds_count, values: 0+1000x60}
      - {series: 'gen_ai_client_inference_duration_seconds_count{error_type="backend_failed"}', values: 0+1x60}
      - {series: 'dandyroll_choices_total{dandyroll_status="marked"}', values: 0+10000x60}
      - {series: 'dandyroll_choices_total{dandyroll_status="missing"}', values: 0+10x60}
      - {series: 'dandyroll_choices_total{dandyroll_status="bypassed"}', values: 0+100x60}
      - {series: 'dandyroll_errors_total{error_type="invalid_api_key"}', values: 0+500x60}
      - {series: 'dandyroll_errors_total{error_type="backend_400"}', values: 0+500x60}
      - {series: 'dandyroll_errors_total{error_type="backend_500"}', values: 0+5x60}
      - {series: 'dandyroll_config_reloads_total{dandyroll_result="applied"}', values: 0+1x60}
      - {series: dandyroll_backend_failing, values: 0x37 1 1 1 0x20}
      - {series: 'dandyroll_redis_down{pod="a"}', values: 0x39 1 0x20}
      - {series: 'dandyroll_redis_down{pod="scaled-down"}', values: 0 1 0 stale}
      - {series: dandyroll_spool_fill, values: 0.5x60}
      - {series: dandyroll_records_lost_total, values: 7x60}
      - {series: dandyroll_ledger_findings, values: 0x37 1 1 1 0x20}
      - {series: dandyroll_seals_lag_seconds, values: 60x60}
      - {series: dandyroll_maintenance_age_seconds, values: 120x60}
      - {series: dandyroll_redis_fill, values: 0.8x60}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 40m, exp_samples: []}

  - name: a backend loses its key, and a tenant sends greedy requests
    interval: 1m
    input_series:
      - *up
      - {series: 'dandyroll_choices_total{dandyroll_status="marked"}', values: 0+100x60}
      - {series: 'dandyroll_choices_total{dandyroll_status="missing"}', values: 0x30 20x30}
      - {series: 'dandyroll_choices_total{dandyroll_status="bypassed"}', values: 0+50x60}
      - {series: dandyroll_backend_failing, values: 0x30 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="DandyrollMarksMissing"}', value: 1}
          - {labels: '{alertname="DandyrollBackendFailing"}', value: 1}
          - {labels: '{alertname="DandyrollTenantBypasses"}', value: 1}

  - name: one tenant's traceable share falls, while another's was always low and a third has little traffic
    interval: 1m
    input_series:
      - {series: 'up{job="dandyroll"}', values: 1x240}
      - {series: 'dandyroll_attribution_total{dandyroll_tenant="fell",dandyroll_traceable="true"}', values: 0+18x120 2170+10x120}
      - {series: 'dandyroll_attribution_total{dandyroll_tenant="fell",dandyroll_traceable="false"}', values: 0+2x120 250+10x120}
      - {series: 'dandyroll_attribution_total{dandyroll_tenant="low",dandyroll_traceable="true"}', values: 0+2x240}
      - {series: 'dandyroll_attribution_total{dandyroll_tenant="low",dandyroll_traceable="false"}', values: 0+18x240}
      - {series: 'dandyroll_attribution_total{dandyroll_tenant="quiet",dandyroll_traceable="true"}', values: 0+20x120 2400x120}
      - {series: 'dandyroll_attribution_total{dandyroll_tenant="quiet",dandyroll_traceable="false"}', values: 0x120 1+1x120}
    promql_expr_test:
      - expr: count by (alertname, dandyroll_tenant) (ALERTS{alertstate="firing"})
        eval_time: 190m
        exp_samples:
          - {labels: '{alertname="DandyrollTraceableShareFell",dandyroll_tenant="fell"}', value: 1}

  - name: Redis stays down, and a pod leaves meanwhile
    interval: 1m
    input_series:
      - *up
      - {series: 'dandyroll_redis_down{pod="a"}', values: 0 1x60}
      - {series: 'dandyroll_redis_down{pod="b"}', values: 0 1x5 stale}
      - {series: dandyroll_spool_fill, values: 0+0.03x33 1x30}
      - {series: dandyroll_records_lost_total, values: 0x34 10+10x26}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="DandyrollRedisDown"}', value: 1}
          - {labels: '{alertname="DandyrollSpoolFilling"}', value: 1}
          - {labels: '{alertname="DandyrollSpoolStranded"}', value: 1}
          - {labels: '{alertname="DandyrollRecordsLost"}', value: 1}

  - name: records are edited, the signing key and the archive are lost, and Redis fills
    interval: 1m
    input_series:
      - *up
      - {series: dandyroll_ledger_findings, values: 0x30 1x30}
      - {series: dandyroll_seals_lag_seconds, values: 0x20 60+60x40}
      - {series: dandyroll_maintenance_age_seconds, values: 0x20 60+60x40}
      - {series: dandyroll_redis_fill, values: 0.6+0.01x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="DandyrollLedgerFindings"}', value: 1}
          - {labels: '{alertname="DandyrollSealsFailing"}', value: 1}
          - {labels: '{alertname="DandyrollMaintenanceStalled"}', value: 1}
          - {labels: '{alertname="DandyrollRedisNearlyFull"}', value: 1}

  - name: nothing has ever been served, and an edit is bad
    interval: 1m
    input_series:
      - *up
      - {series: 'dandyroll_errors_total{error_type="no_backend_for_policy"}', values: 0+10x60}
      - {series: 'dandyroll_config_rejected', values: 0x30 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="DandyrollRequestsFailing"}', value: 1}
          - {labels: '{alertname="DandyrollConfigRejected"}', value: 1}

  - name: backends break off, and then the gateway goes
    interval: 1m
    input_series:
      - {series: 'up{job="dandyroll"}', values: 1x36 0x20}
      - *served
      - {series: 'gen_ai_client_inference_duration_seconds_count{error_type="backend_failed"}', values: 0+50x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="DandyrollStreamsCutOff"}', value: 1}
          - {labels: '{alertname="DandyrollDown"}', value: 1}
