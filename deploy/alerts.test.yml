# For `promtool test rules`. Each test lists every alert that fires.
rule_files: [alerts.yml]

tests:
  - name: a healthy cluster fires nothing, even while node a restarts, hands over and replays its log
    interval: 1m
    input_series:
      - {series: 'up{job="twinlog",instance="a"}', values: 1x19 0 1x19}
      - {series: 'up{job="twinlog",instance="b"}', values: 1x40}
      - {series: 'up{job="other",instance="c"}', values: 0x40}
      - {series: 'twinlog_health{job="twinlog",instance="a",health="protected"}', values: 1x19 stale 0x19}
      - {series: 'twinlog_health{job="twinlog",instance="a",health="unavailable"}', values: 0x19 stale 1x19}
      - {series: 'twinlog_health{job="twinlog",instance="b",health="protected"}', values: 0x21 1x18}
      - {series: 'twinlog_health{job="twinlog",instance="b",health="degraded"}', values: 0x19 1 1 0x18}
      - {series: 'twinlog_health{job="twinlog",instance="b",health="halted"}', values: 0x40}
      - {series: 'twinlog_term{job="twinlog",instance="a"}', values: 7x19 stale 0 8x18}
      - {series: 'twinlog_term{job="twinlog",instance="b"}', values: 7x19 8x20}
      - {series: 'twinlog_disk_free_bytes{job="twinlog",instance="b"}', values: 9e9x40}
      - {series: 'twinlog_disk_needed_bytes{job="twinlog",instance="b"}', values: 3e8x40}
      - {series: 'twinlog_commit_seconds_bucket{job="twinlog",instance="b",le="0.01"}', values: 0+100x40}
      - {series: 'twinlog_commit_seconds_bucket{job="twinlog",instance="b",le="+Inf"}', values: 0+100x40}
      - {series: 'twinlog_inputs_total{job="twinlog",instance="a",outcome="skipped"}', values: 5x19 stale 2 5x18}
      - {series: 'twinlog_inputs_total{job="twinlog",instance="b",outcome="skipped"}', values: 5x40}
      - {series: 'twinlog_inputs_total{job="twinlog",instance="b",outcome="rejected"}', values: 0+9x40}
      - {series: 'twinlog_stopped{job="twinlog",instance="b",what="source"}', values: 0x40}
      - {series: 'twinlog_consumer_holds_log{job="twinlog",instance="b",consumer="audit",channel="postings"}', values: 0x40}
      - {series: 'twinlog_connector_state{job="twinlog",instance="a",name="mail",state="standby"}', values: _x21 1x19}
      - {series: 'twinlog_connector_state{job="twinlog",instance="b",name="mail",state="connecting"}', values: 0x19 1 0x19}
      - {series: 'twinlog_connector_messages_total{job="twinlog",instance="b",name="mail"}', values: 0x40}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: []}

  - name: a cluster has no leader, another has no node, and a third has halted
    interval: 1m
    input_series:
      - {series: 'up{job="twinlog-1",instance="a"}', values: 1x20}
      - {series: 'twinlog_health{job="twinlog-1",instance="a",health="unavailable"}', values: 1x20}
      - {series: 'twinlog_health{job="twinlog-1",instance="a",health="protected"}', values: 0x20}
      - {series: 'up{job="twinlog-2",instance="a"}', values: 0x20}
      - {series: 'up{job="twinlog-3",instance="a"}', values: 1x20}
      - {series: 'twinlog_health{job="twinlog-3",instance="a",health="halted"}', values: 1x20}
    promql_expr_test:
      - expr: &firing sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="TwinlogUnavailable",job="twinlog-1"}'}
          - {value: 1, labels: '{alertname="TwinlogUnavailable",job="twinlog-2"}'}
          - {value: 1, labels: '{alertname="TwinlogNodeDown",job="twinlog-2",instance="a"}'}
          - {value: 1, labels: '{alertname="TwinlogHalted",job="twinlog-3"}'}

  - name: the nodes are in trouble
    interval: 1m
    input_series:
      - {series: 'twinlog_health{job="twinlog",instance="a",health="degraded"}', values: 1x20}
      - {series: 'twinlog_term{job="twinlog",instance="a"}', values: 1x15 2+1x4}
      - {series: 'twinlog_disk_free_bytes{job="twinlog",instance="a"}', values: 1e9x20}
      - {series: 'twinlog_disk_needed_bytes{job="twinlog",instance="a"}', values: 3e8x20}
      - {series: 'twinlog_commit_seconds_bucket{job="twinlog",instance="a",le="0.1"}', values: 0+90x20}
      - {series: 'twinlog_commit_seconds_bucket{job="twinlog",instance="a",le="1"}', values: 0+100x20}
      - {series: 'twinlog_commit_seconds_bucket{job="twinlog",instance="a",le="+Inf"}', values: 0+100x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="TwinlogDegraded",job="twinlog"}'}
          - {value: 1, labels: '{alertname="TwinlogFailingOver",job="twinlog"}'}
          - {value: 1, labels: '{alertname="TwinlogDiskLow",job="twinlog",instance="a"}'}
          - {value: 1, labels: '{alertname="TwinlogSlowCommits",job="twinlog"}'}

  - name: the messages are in trouble, and what both data nodes report fires once
    interval: 1m
    input_series:
      - {series: 'twinlog_inputs_total{job="twinlog",instance="a",outcome="quarantined"}', values: 0x17 1x2}
      - {series: 'twinlog_inputs_total{job="twinlog",instance="b",outcome="quarantined"}', values: 0x17 1x2}
      - {series: 'twinlog_stopped{job="twinlog",instance="a",what="partition"}', values: 2x20}
      - {series: 'twinlog_stopped{job="twinlog",instance="b",what="partition"}', values: 2x20}
      - {series: 'twinlog_consumer_holds_log{job="twinlog",instance="a",consumer="audit",channel="postings"}', values: 1x20}
      - {series: 'twinlog_connector_state{job="twinlog",instance="a",name="mail",state="reconnecting"}', values: 1x15 0 1 0x2}
      - {series: 'twinlog_connector_state{job="twinlog",instance="a",name="mail",state="stopped"}', values: 0x17 1x2}
      - {series: 'twinlog_connector_messages_total{job="twinlog",instance="a",name="mail"}', values: 8x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="TwinlogInputsSetAside",job="twinlog",outcome="quarantined"}'}
          - {value: 1, labels: '{alertname="TwinlogStopped",job="twinlog",what="partition"}'}
          - {value: 1, labels: '{alertname="TwinlogConsumerHoldsLog",job="twinlog",consumer="audit",channel="postings"}'}
          - {value: 1, labels: '{alertname="TwinlogConnectorDown",job="twinlog",name="mail"}'}
