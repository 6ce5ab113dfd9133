# Alerts on the daemons themselves. Alerts on noise, and on sensors that stop reporting, are rules in sensord's settings.
groups:
  - name: sensord
    rules:
      - alert: SensordDown
        expr: up{job="sensord"} == 0 or absent(up{job="sensord"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A daemon is unreachable. The broker queues its messages until that queue is full.

      - alert: SensordBrokerUnreachable
        expr: sensord_mqtt_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The daemon is not subscribed. Its /readyz gives the reason.

      - alert: SensordRedisRefusing
        expr: sensord_redis_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis is down or full, and results are buffered in the outbox. Run `sensord doctor`.

      - alert: SensordOutboxFilling
        expr: sensord_outbox_full == 1 or sensord_outbox_bytes > 0.8 * sensord_outbox_limit_bytes
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The outbox or its disk is nearly full. Once it is full, messages queue at the broker.

      - alert: SensordMessagesLost
        expr: increase(sensord_broker_dropped_total[15m]) > 0 or increase(sensord_mqtt_sessions_lost_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The broker dropped messages or lost a session. `sensord status` shows the gaps.

      # Loss during downtime is counted at startup, before the first scrape, so increase() does not detect it.
      - alert: SensordMessagesLostWhileDown
        expr: >
          (sensord_broker_dropped_total > 0 or sensord_mqtt_sessions_lost_total > 0)
          and time() - process_start_time_seconds < 900
        labels: {severity: critical}
        annotations:
          summary: Messages were lost while the daemon was offline. `sensord status` shows the gaps.

      - alert: SensordNameClash
        expr: increase(sensord_mqtt_takeovers_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Two daemons have the same name, and take over each other's MQTT session.

      - alert: SensordDroppingAudio
        expr: increase(sensord_rejected_total{reason=~"overloaded|crashed|internal_error"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The daemon dropped messages ({{ $labels.reason }}).

      - alert: SensordManyRejections
        expr: sum without (reason) (rate(sensord_rejected_total[15m])) > 0.05 * rate(sensord_segments_total[15m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of messages are rejected. The stream sensord:rejected gives the reasons.

      - alert: SensordNoAudio
        expr: sum by (job) (rate(sensord_segments_total[15m])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No segment has been tagged for 30 minutes.

      - alert: SensordFallingBehind
        expr: rate(sensord_latency_seconds_sum[5m]) > 0.5 * rate(sensord_latency_seconds_count[5m])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Mean latency has exceeded 0.5 s for 30 minutes. Add cores or daemons.

      - alert: SensordRestarting
        expr: changes(process_start_time_seconds{job="sensord"}[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The daemon keeps restarting. Read its log.

      - alert: SensordFileRefused
        expr: sensord_model_refused == 1 or sensord_settings_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Hot reload of the model or settings file failed, and the previous version is still active.

      - alert: SensordRedisFilling
        expr: >
          sensord_redis_time_to_full_seconds < 7 * 86400
          or sensord_redis_memory_bytes > 0.9 * (sensord_redis_memory_limit_bytes > 0)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Redis is over 90% full, or will be full within 7 days. Raise maxmemory, or shorten the retention.

      # These two can be counted at startup, before the first scrape.
      - alert: SensordRedisFlushed
        expr: >
          increase(sensord_redis_flushes_total[1h]) > 0
          or (sensord_redis_flushes_total > 0 and time() - process_start_time_seconds < 3600)
        labels: {severity: critical}
        annotations:
          summary: Redis lost its data. It was flushed, or restarted without its files.

      - alert: SensordOutboxDamaged
        expr: >
          increase(sensord_outbox_lost_total[1h]) > 0
          or (sensord_outbox_lost_total > 0 and time() - process_start_time_seconds < 3600)
        labels: {severity: critical}
        annotations:
          summary: Results in the outbox were unreadable. Check the disk of the state directory.

      - alert: SensordAlertsDropped
        expr: increase(sensord_alerts_dropped_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: Alerts were never delivered to {{ $labels.destination }} ({{ $labels.reason }}).

      - alert: SensordAlertDeliveryDelayed
        expr: sensord_alert_delivery_lag_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Alerts for {{ $labels.destination }} have been waiting for over 15 minutes.

      - alert: SensordBacklog
        expr: sensord_lag_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The broker has had a backlog for the daemon for over 10 minutes.

      - alert: SensordChunksAtRisk
        expr: increase(sensord_chunks_unprotected_total[15m]) > 0 or increase(sensord_join_evictions_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: PCM chunks exceed the broker's in-flight window or join_mb. See docs/guides/microcontrollers.md.
