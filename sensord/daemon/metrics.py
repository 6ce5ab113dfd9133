"""Prometheus metrics, and logging of stored outcomes."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from sensord.alerts.service import AlertService
from sensord.daemon.reload import Reloader
from sensord.domain.entry import Entry, Outcome, Rejection
from sensord.store.durable_writer import DurableWriter
from sensord.subscriber.service import Subscriber
from sensord.subscriber.work_queue import WorkQueue

log = logging.getLogger(__name__)

LATENCY_BUCKETS_S = (0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
MAX_REJECTION_LOGS_PER_MINUTE = 20
# A counter that first appears at 1 shows no increase, so those that alert rules use start at 0.
ALERTED_REASONS = ("overloaded", "crashed", "internal_error")


class PipelineCounters:
    """Counts of stored outcomes. Only the writer thread modifies them."""

    def __init__(self) -> None:
        self.segment_count, self.audio_s = 0, 0.0
        self.flag_counts: Counter[str] = Counter()
        self.rejection_counts = Counter(dict.fromkeys(ALERTED_REASONS, 0))
        self.storage_error: str | None = None  # Set while neither Redis nor the outbox accepts writes.
        self.latency = Histogram(
            "sensord_latency_seconds", "Receipt to storage.", buckets=LATENCY_BUCKETS_S, registry=None
        )
        self._minute = 0
        self._logged_keys: set[tuple[str, str]] = set()

    def add_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        """Count outcomes that have just been stored."""
        now_s = time.time()
        for outcome in outcomes:
            self.latency.observe(now_s - outcome.received_at / 1000)
            if isinstance(outcome, Entry):
                level = logging.DEBUG if self.segment_count else logging.INFO
                log.log(level, "tagged segment %r of sensor %r", outcome.segment_id, outcome.sensor_id)
                self.segment_count += 1
                self.audio_s += outcome.duration
                self.flag_counts.update(outcome.flags)
            else:
                self.rejection_counts[outcome.reason] += 1
                self._log_rejection(outcome, int(now_s // 60))

    def _log_rejection(self, outcome: Rejection, minute: int) -> None:
        """Log each (sensor, reason) pair once a minute, so that faulty sensors cannot fill the disk."""
        if minute != self._minute:
            self._minute, self._logged_keys = minute, set()
        key = outcome.sensor_id, outcome.reason
        if key not in self._logged_keys and len(self._logged_keys) < MAX_REJECTION_LOGS_PER_MINUTE:
            self._logged_keys.add(key)
            log.warning("rejected a message on %r (%s): %s", outcome.topic, outcome.reason, outcome.detail)


@dataclass(eq=False)
class MetricsCollector(Collector):
    """Reads the daemon's components at scrape time, which adds no per-segment cost."""

    counters: PipelineCounters
    queue: WorkQueue
    subscriber: Subscriber
    writer: DurableWriter
    reloader: Reloader
    alerts: AlertService

    def __post_init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._registry.register(self.counters.latency)
        self._registry.register(self)

    def render_metrics(self) -> bytes:
        """Return all metrics in the Prometheus text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the current values. Prometheus calls this."""
        counters, queue, writer, reloader = self.counters, self.queue, self.writer, self.reloader
        session, tagger, rejected_files = self.subscriber.session, reloader.tagger, reloader.rejected_files
        receiver, joiner = self.subscriber.receiver, self.subscriber.receiver.joiner
        for name, help_text, value in (
            ("segments", "Segments tagged, including redeliveries.", counters.segment_count),
            ("audio_seconds", "Duration of the audio tagged.", counters.audio_s),
            ("chunks", "PCM chunks received for joining.", joiner.chunk_count),
            (
                "chunks_unprotected",
                "Chunks acknowledged while only in memory.",
                receiver.unprotected_chunk_count,
            ),
            ("join_evictions", "Sensors whose segment was closed early at join_mb.", joiner.evicted_count),
            ("written", "Entries and rejections inserted into Redis.", writer.written_count),
            ("duplicates", "Entries and rejections dropped by deduplication.", writer.duplicate_count),
            ("outbox_lost", "Results lost to damage in the outbox.", writer.lost_row_count),
            ("redis_flushes", "Times that Redis lost its data.", writer.flush_detector.flush_count),
            ("mqtt_connections", "Connections that the broker accepted.", session.connection_count),
            ("mqtt_sessions_lost", "Connections at which the session was missing.", session.lost_count),
            ("mqtt_takeovers", "Session takeovers by a client with the same id.", session.takeover_count),
            ("broker_dropped", "Messages the broker dropped, for any client.", session.broker_dropped_count),
        ):
            yield CounterMetricFamily(f"sensord_{name}", help_text, value)
        for name, help_text, value in (
            ("mqtt_up", "1 while subscribed.", not self.subscriber.readiness_error),
            ("redis_up", "1 unless the last write to Redis failed.", not writer.redis_error),
            ("redis_memory_bytes", "Memory that Redis uses.", writer.memory.used_bytes),
            ("redis_memory_limit_bytes", "The maxmemory of Redis.", writer.memory.limit_bytes),
            ("redis_time_to_full_seconds", "Forecast time until maxmemory.", writer.memory.time_to_full_s),
            ("queue_messages", "Messages received and not yet stored.", queue.in_flight_count),
            ("queue_bytes", "Memory accounted to the messages in the work queue.", queue.size_bytes),
            ("join_bytes", "Memory accounted to the chunks that await joining.", joiner.size_bytes),
            ("lag_seconds", "Time since the broker last had no backlog.", receiver.backlog.lag_s),
            ("outbox_results", "Entries and rejections awaiting replay to Redis.", writer.backlog_count),
            ("outbox_bytes", "Size of the outbox on disk.", writer.outbox_bytes),
            ("outbox_limit_bytes", "Maximum size of the outbox.", reloader.settings.outbox_mb * 1e6),
            ("outbox_full", "1 while nothing can be stored or acknowledged.", bool(counters.storage_error)),
            ("model_refused", "1 while the model file fails to load.", "model" in rejected_files),
            ("settings_refused", "1 while the settings file is invalid.", "settings" in rejected_files),
        ):
            yield GaugeMetricFamily(f"sensord_{name}", help_text, float(value))
        for name, help_text, label, counts in (
            ("rejected", "Messages rejected.", "reason", counters.rejection_counts),
            ("flagged", "Segments flagged.", "flag", counters.flag_counts),
            ("reloads", "Successful hot reloads.", "file", reloader.reload_counts),
        ):
            family = CounterMetricFamily(f"sensord_{name}", help_text, labels=[label])
            for key, count in dict(counts).items():
                family.add_metric([key], count)
            yield family
        yield from self._collect_alert_metrics()
        model_labels = {"model": tagger.model_id, "device": tagger.device}
        yield InfoMetricFamily("sensord_model", "The active model.", model_labels)

    def _collect_alert_metrics(self) -> Iterator[Metric]:
        help_text, labels = "Alerts that a destination never confirmed.", ["destination", "reason"]
        dropped = CounterMetricFamily("sensord_alerts_dropped", help_text, labels=labels)
        for destination_and_reason, count in self.alerts.dropped_counts.items():
            dropped.add_metric(destination_and_reason, count)
        help_text = "Age of the oldest undelivered alert."
        lags = GaugeMetricFamily("sensord_alert_delivery_lag_seconds", help_text, labels=["destination"])
        for destination, lag_s in self.alerts.delivery_lags_s.items():
            lags.add_metric([destination], lag_s)
        yield from (dropped, lags)
