# promtool test rules deploy/prometheus/rules_test.yml
rule_files: [rules.yml]

tests:
  - name: a healthy daemon fires no alert
    interval: 1m
    input_series:
      - {series: 'up{job="sensord"}', values: 1x60}
      - {series: 'process_start_time_seconds{job="sensord"}', values: 0x60}
      - {series: 'sensord_segments_total{job="sensord"}', values: 0+600x60}
      - {series: 'sensord_rejected_total{job="sensord",reason="undecodable"}', values: 0+1x60}
      - {series: 'sensord_broker_dropped_total{job="sensord"}', values: 0x60}
      - {series: 'sensord_outbox_bytes{job="sensord"}', values: 10x60}
      - {series: 'sensord_outbox_limit_bytes{job="sensord"}', values: 1000x60}
      - {series: 'sensord_redis_time_to_full_seconds{job="sensord"}', values: 1e9x60}
      - {series: 'sensord_redis_memory_bytes{job="sensord"}', values: 10x60}
      - {series: 'sensord_redis_memory_limit_bytes{job="sensord"}', values: 0x60}
      - {series: 'sensord_redis_flushes_total{job="sensord"}', values: 0x60}
      - {series: 'sensord_lag_seconds{job="sensord"}', values: 1x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1h, exp_samples: []}

  - name: loss during a restart is detected without a counter increase
    interval: 1m
    input_series:
      - {series: 'up{job="sensord"}', values: 1x10}
      - {series: 'process_start_time_seconds{job="sensord"}', values: 0x10}
      - {series: 'sensord_broker_dropped_total{job="sensord"}', values: 40x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="SensordMessagesLostWhileDown"}', value: 1}

  - name: a long Redis outage while all messages are rejected
    interval: 1m
    input_series:
      - {series: 'up{job="sensord"}', values: 1x60}
      - {series: 'sensord_redis_up{job="sensord"}', values: 0x60}
      - {series: 'sensord_outbox_bytes{job="sensord"}', values: 0+15x60}
      - {series: 'sensord_outbox_limit_bytes{job="sensord"}', values: 1000x60}
      - {series: 'sensord_segments_total{job="sensord"}', values: 0x60}
      - {series: 'sensord_rejected_total{job="sensord",reason="undecodable"}', values: 0+6x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="SensordRedisRefusing"}', value: 1}
          - {labels: '{alertname="SensordOutboxFilling"}', value: 1}
          - {labels: '{alertname="SensordManyRejections"}', value: 1}
          - {labels: '{alertname="SensordNoAudio"}', value: 1}

  - name: storage and delivery faults, including those counted at startup
    interval: 1m
    input_series:
      - {series: 'up{job="sensord"}', values: 1x60}
      - {series: 'process_start_time_seconds{job="sensord"}', values: 0x60}
      - {series: 'sensord_redis_time_to_full_seconds{job="sensord"}', values: 400000x60}
      - {series: 'sensord_redis_flushes_total{job="sensord"}', values: 0x20 1x40}
      - {series: 'sensord_outbox_lost_total{job="sensord"}', values: 2x60}
      - {series: 'sensord_alerts_dropped_total{job="sensord",destination="webhook",reason="expired"}', values: 0x20 5x40}
      - {series: 'sensord_alert_delivery_lag_seconds{job="sensord",destination="webhook"}', values: 0+60x60}
      - {series: 'sensord_lag_seconds{job="sensord"}', values: 0+60x60}
      - {series: 'sensord_chunks_unprotected_total{job="sensord"}', values: 0+1x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="SensordRedisFilling"}', value: 1}
          - {labels: '{alertname="SensordRedisFlushed"}', value: 1}
          - {labels: '{alertname="SensordOutboxDamaged"}', value: 1}
          - {labels: '{alertname="SensordAlertsDropped"}', value: 1}
          - {labels: '{alertname="SensordAlertDeliveryDelayed"}', value: 1}
          - {labels: '{alertname="SensordBacklog"}', value: 1}
          - {labels: '{alertname="SensordChunksAtRisk"}', value: 1}
