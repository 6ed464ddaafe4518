# Alert rules for coordinators that were started with --http, such as:
#   coordinator serve --http 0.0.0.0:29401
# The metrics name no jobs. `coordinator status` shows which one it is.
groups:
  - name: meshcoord
    rules:
      - alert: MeshcoordNoLeader
        expr: absent(meshcoord_leader == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No coordinator leads. Workers train on, but nothing restarts them.
      - alert: MeshcoordStoreDown
        expr: meshcoord_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A coordinator can't use its store. Its log says why.
      - alert: MeshcoordJobFailed
        expr: sum(increase(meshcoord_ended_jobs_total{phase="failed"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A job has failed. Ask `coordinator why JOB`.
      - alert: MeshcoordJobStuck
        expr: max(meshcoord_step_age_seconds) > 900
        labels: {severity: critical}
        annotations:
          summary: A running job has made no step for 15 minutes. Ask `coordinator stacks JOB`.
      - alert: MeshcoordRanksWait
        expr: sum(meshcoord_stuck_jobs) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: A job has been stuck for 15 minutes. `coordinator status JOB` says on which rank.
      - alert: MeshcoordJobNotRunning
        expr: max(meshcoord_not_running_seconds) > 300
        labels: {severity: warning}
        annotations:
          summary: A job has been waiting for hosts or workers for 5 minutes.
      - alert: MeshcoordRestartLoop
        expr: sum(increase(meshcoord_restarts_total{cause!="planned"}[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Failures have caused more than 5 restarts in 30 minutes.
      - alert: MeshcoordSparesUsedUp
        expr: >-
          sum(meshcoord_hosts{state="spare"}) == 0
          and sum(increase(meshcoord_restarts_total{cause="host_lost"}[1h])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A host was lost, and there is no spare for the next.
      - alert: MeshcoordLittleTimeRunning
        expr: >-
          sum(rate(meshcoord_job_seconds_total{phase="running"}[1h]))
          / sum(rate(meshcoord_job_seconds_total[1h])) < 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Jobs have spent under 90% of the last hour running.
      - alert: MeshcoordStoreSlow
        expr: histogram_quantile(0.9, rate(meshcoord_store_commit_seconds_bucket[10m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The store takes over a second to commit, and every restart waits for it.
