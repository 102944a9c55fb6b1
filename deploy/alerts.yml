# Prometheus alert rules. One job is one cluster, and its name starts with twinlog.
groups:
  - name: twinlog
    rules:
      # Only a leader reports another health. This also fires when no node can be scraped.
      - alert: TwinlogUnavailable
        expr: count by (job) (up{job=~"twinlog.*"}) unless on (job) twinlog_health{health!="unavailable"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no primary."
          runbook: docs/runbook.md#twinlogunavailable

      - alert: TwinlogHalted
        expr: max by (job) (twinlog_health{health="halted"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Every engine of {{ $labels.job }} has stopped on a failure."
          runbook: docs/runbook.md#twinloghalted

      - alert: TwinlogDegraded
        expr: max by (job) (twinlog_health{health="degraded"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} commits with one copy, or with nobody ready to take over."
          runbook: docs/runbook.md#twinlogdegraded

      - alert: TwinlogNodeDown
        expr: up{job=~"twinlog.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.instance }} of {{ $labels.job }} cannot be scraped."
          runbook: docs/runbook.md#twinlognodedown

      # A rolling restart takes up to three terms.
      - alert: TwinlogFailingOver
        expr: max by (job) (twinlog_term) - max by (job) (max_over_time(twinlog_term[1h] offset 15m)) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has begun {{ $value }} terms in 15 minutes."
          runbook: docs/runbook.md#twinlogfailingover

      # Inputs stop when free falls below needed.
      - alert: TwinlogDiskLow
        expr: twinlog_disk_free_bytes < 2 * twinlog_disk_needed_bytes + 2^30
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.instance }} of {{ $labels.job }} has {{ $value | humanize1024 }}B of disk left."
          runbook: docs/runbook.md#twinlogdisklow

      - alert: TwinlogSlowCommits
        expr: histogram_quantile(0.99, sum by (job, le) (rate(twinlog_commit_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One commit in 100 on {{ $labels.job }} takes {{ $value | humanizeDuration }} or more."
          runbook: docs/runbook.md#twinlogslowcommits

      # Not increase(), which would count old inputs again whenever a node replays its log.
      - alert: TwinlogInputsSetAside
        expr: |
          max by (job, outcome) (twinlog_inputs_total{outcome=~"skipped|quarantined|dead_lettered"})
            - max by (job, outcome) (max_over_time(twinlog_inputs_total[1h] offset 15m)) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has {{ $labels.outcome }} {{ $value }} inputs in 15 minutes."
          runbook: docs/runbook.md#twinloginputssetaside

      - alert: TwinlogStopped
        expr: max by (job, what) (twinlog_stopped) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A {{ $labels.what }} of {{ $labels.job }} has stopped on a failure ({{ $value }} in all)."
          runbook: docs/runbook.md#twinlogstopped

      - alert: TwinlogConsumerHoldsLog
        expr: max by (job, consumer, channel) (twinlog_consumer_holds_log) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The log of {{ $labels.job }} grows until {{ $labels.consumer }} reads {{ $labels.channel }}."
          runbook: docs/runbook.md#twinlogconsumerholdslog

      # The windows bridge the moments in which a failing connector runs, to try again.
      - alert: TwinlogConnectorDown
        expr: |
          max by (job, name) (max_over_time(twinlog_connector_state{state=~"connecting|reconnecting|stopped"}[2m])) == 1
            unless on (job, name) rate(twinlog_connector_messages_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Connector {{ $labels.name }} of {{ $labels.job }} is not running."
          runbook: docs/runbook.md#twinlogconnectordown
