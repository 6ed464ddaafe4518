# For `promtool test rules`: a healthy coordinator, and one that has every trouble.
rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: meshcoord_leader, values: 1x90}
      - {series: meshcoord_store_up, values: 1x90}
      - {series: meshcoord_step_age_seconds, values: 3x90}
      - {series: 'meshcoord_jobs{phase="running"}', values: 1x90}
      # Some job is always restarting, but none for long.
      - {series: 'meshcoord_jobs{phase="restarting"}', values: 1x90}
      - {series: meshcoord_not_running_seconds, values: 20x90}
      - {series: 'meshcoord_hosts{state="spare"}', values: 0x90}
      - {series: 'meshcoord_ended_jobs_total{phase="succeeded"}', values: 0+1x90}
      - {series: 'meshcoord_restarts_total{cause="planned"}', values: 0+1x90}
      - {series: 'meshcoord_job_seconds_total{phase="running"}', values: 0+59x90}
      - {series: 'meshcoord_job_seconds_total{phase="restarting"}', values: 0+1x90}
      - {series: 'meshcoord_store_commit_seconds_bucket{le="0.1"}', values: 0+1x90}
      - {series: 'meshcoord_store_commit_seconds_bucket{le="+Inf"}', values: 0+1x90}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 80m, exp_samples: []}
  - interval: 1m
    input_series:
      - {series: meshcoord_leader, values: 0x90}
      - {series: meshcoord_store_up, values: 0x90}
      - {series: meshcoord_step_age_seconds, values: 0+60x90}
      - {series: 'meshcoord_jobs{phase="waiting"}', values: 1x90}
      - {series: meshcoord_not_running_seconds, values: 0+60x90}
      - {series: 'meshcoord_hosts{state="spare"}', values: 0x90}
      - {series: 'meshcoord_ended_jobs_total{phase="failed"}', values: 0+1x90}
      - {series: 'meshcoord_restarts_total{cause="host_lost"}', values: 0+1x90}
      - {series: 'meshcoord_job_seconds_total{phase="running"}', values: 0+30x90}
      - {series: 'meshcoord_job_seconds_total{phase="restarting"}', values: 0+30x90}
      - {series: 'meshcoord_store_commit_seconds_bucket{le="1.0"}', values: 0x90}
      - {series: 'meshcoord_store_commit_seconds_bucket{le="5.0"}', values: 0+1x90}
      - {series: 'meshcoord_store_commit_seconds_bucket{le="+Inf"}', values: 0+1x90}
    promql_expr_test:
      - expr: 'count(ALERTS{alertstate="firing"})'
        eval_time: 80m
        exp_samples: [{labels: "{}", value: 9}]
