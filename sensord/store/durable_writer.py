"""Stores outcomes durably: in Redis, or in the outbox while Redis is unavailable."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from sensord.domain.entry import Outcome
from sensord.settings import Settings
from sensord.store.connection import RedisConnection, StoreUnavailable, UnsupportedServerError
from sensord.store.monitor import DAY_S, FlushDetector, MemoryForecast
from sensord.store.outbox import Outbox
from sensord.store.retention import (
    SHORTENING_REMEDY,
    describe_unapplied_periods,
    lengthen_site_periods,
    read_site_periods,
    store_site_periods,
)
from sensord.store.writer import MAX_BATCH_SIZE, Writer
from sensord.util.errors import SensordError
from sensord.util.formatting import format_count

log = logging.getLogger(__name__)

REPLAY_INTERVAL_S = 0.5
MONITOR_INTERVAL_S = 5
SWEEP_INTERVAL_S = 3600
OUTAGE_SWEEP_INTERVAL_S = 60  # Shorter, because the sweep frees memory in a full Redis.
SHUTDOWN_REPLAY_TIMEOUT_S = 5


class DurableWriter:
    """A thread-safe writer. Call `open`, then `run` on a separate thread, and `close` after `run` returns."""

    def __init__(self, settings: Settings) -> None:
        self.redis_error: str | None = None  # Why the last write to Redis failed, if it did.
        self.written_count = 0
        self.duplicate_count = 0
        self._writer = Writer(settings)
        self._settings, self._connection = settings, RedisConnection(settings)
        self.flush_detector = FlushDetector(self._connection, settings)
        self.memory = MemoryForecast(self._connection)
        self._site_periods_ms: dict[str, int] = {}
        self._outbox = Outbox(settings.state_dir, int(settings.outbox_mb * 1e6))
        self._sweep_interval_s = max(1, min(SWEEP_INTERVAL_S, settings.entry_days * 86400 / 10))
        self._lock = threading.Lock()

    def open(self) -> None:
        """Initialize the schema if Redis is available. On UnsupportedServerError, close and re-raise."""
        try:
            self._writer.initialize_schema()
            self._monitor_redis()
        except UnsupportedServerError:
            self.close()
            raise
        except StoreUnavailable as error:
            self._set_redis_error(str(error))
        if message := describe_unapplied_periods(self._site_periods_ms, self._settings):
            log.warning("%s; %s", message, SHORTENING_REMEDY)
        if self.backlog_count:
            log.info("the outbox contains %d results from the previous run", self.backlog_count)

    def close(self) -> None:
        """Close the Redis connections."""
        if self.backlog_count:
            log.warning("%d results remain in the outbox until the next start", self.backlog_count)
        self._connection.close()
        self._writer.close()

    @property
    def backlog_count(self) -> int:
        """The number of outcomes in the outbox."""
        return len(self._outbox)

    @property
    def outbox_bytes(self) -> int:
        """The outbox's size on disk."""
        return self._outbox.size_bytes

    @property
    def lost_row_count(self) -> int:
        """The number of outcomes that were lost to damage in the outbox."""
        return self._outbox.lost_row_count

    def get_warnings(self) -> list[str]:
        """Return a message for each recent or expected loss of data, for display to the operator."""
        warnings = [self.memory.warning]
        if time.time() - (self.flush_detector.flushed_at_s or 0) < DAY_S:
            warnings.append("Redis lost its data within the last day: it was flushed, or restarted empty")
        if self.lost_row_count:
            warnings.append(f"the outbox was damaged, and {format_count(self.lost_row_count, 'result')} lost")
        return list(filter(None, warnings))

    def write_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        """Return once the outcomes are durable and can be acknowledged, or raise OutboxFullError."""
        # Appending to an existing backlog preserves the order and avoids waiting for Redis timeouts.
        if not self._outbox:
            try:
                return self._write_to_redis(outcomes)
            except StoreUnavailable as error:
                self._set_redis_error(str(error))
        return self._outbox.put_outcomes(outcomes)

    def run(self, stop_event: threading.Event, record_heartbeat: Callable[[], None]) -> None:
        """Replay the outbox and enforce retention until `stop_event` is set, then attempt a final replay."""
        swept_at = monitored_at = -math.inf
        while not stop_event.wait(REPLAY_INTERVAL_S):
            record_heartbeat()
            self._replay_outbox(stop_event.is_set, record_heartbeat)
            if not self.redis_error and time.monotonic() - monitored_at >= MONITOR_INTERVAL_S:
                monitored_at = time.monotonic()
                with suppress(StoreUnavailable):  # The next write reports an outage.
                    self._monitor_redis()
            max_interval_s = OUTAGE_SWEEP_INTERVAL_S if self.redis_error else math.inf
            if time.monotonic() - swept_at >= (interval_s := min(self._sweep_interval_s, max_interval_s)):
                swept_at = time.monotonic()
                try:
                    self._writer.sweep_expired_data(record_heartbeat)
                except StoreUnavailable as error:
                    level = logging.DEBUG if self.redis_error else logging.WARNING
                    log.log(level, "retention sweep failed, retrying in %g s: %s", interval_s, error)
        if not self.redis_error:
            deadline = time.monotonic() + SHUTDOWN_REPLAY_TIMEOUT_S
            self._replay_outbox(lambda: time.monotonic() >= deadline, record_heartbeat)

    def _monitor_redis(self) -> None:
        """Update the memory forecast, and after a flush, restore the keys that writes do not."""
        self.memory.sample_memory(time.monotonic())
        # Only once, or a daemon that awaits its restart would undo `sensord retention --apply`.
        if not self._site_periods_ms:
            lengthen_site_periods(self._connection, self._settings)
        if self.flush_detector.detect_flush():
            self._writer.initialize_schema()
            if self._site_periods_ms:
                store_site_periods(self._connection, self._site_periods_ms)
        self._site_periods_ms = read_site_periods(self._connection)

    def _replay_outbox(self, should_stop: Callable[[], bool], record_heartbeat: Callable[[], None]) -> None:
        try:
            while self._outbox and not should_stop():
                self._outbox.replay_batch(self._write_to_redis, 1 if self.redis_error else MAX_BATCH_SIZE)
                record_heartbeat()
            if self.redis_error and not self.backlog_count:
                self._writer.initialize_schema()
                self._set_redis_error(None)
        except SensordError as error:
            self._set_redis_error(str(error))

    def _write_to_redis(self, outcomes: Sequence[Outcome]) -> None:
        new_count = sum(self._writer.write_outcomes(outcomes))
        with self._lock:
            self.written_count += new_count
            self.duplicate_count += len(outcomes) - new_count
        self._set_redis_error(None)

    def _set_redis_error(self, message: str | None) -> None:
        with self._lock:
            previous_message, self.redis_error = self.redis_error, message
        if message and not previous_message:
            log.warning("%s; writing results to the outbox", message)
        elif previous_message and not message:
            log.info("Redis accepts writes again; %d results remain in the outbox", self.backlog_count)
