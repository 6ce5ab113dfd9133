"""Watches Redis for two faults that no write reports: loss of all data, and memory that is running out."""

import logging
import math
import statistics
import time
import uuid
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from sensord.settings import Settings
from sensord.store.connection import RedisConnection, StoreUnavailable
from sensord.util.files import write_atomically
from sensord.util.formatting import format_duration, format_size

log = logging.getLogger(__name__)

DAY_S = 86400
SAMPLE_INTERVAL_S = 60
MIN_FORECAST_SPAN_S, MAX_FORECAST_SPAN_S = 3600, DAY_S
MEMORY_WARNING_S = 7 * DAY_S


class FlushDetector:
    """Compares a random id in Redis with a copy in `state_dir`, so a flush during downtime is found too."""

    def __init__(self, connection: RedisConnection, settings: Settings) -> None:
        self.flush_count = 0
        self.flushed_at_s: float | None = None  # When the last flush was detected, in Unix time.
        self._connection, self._key = connection, f"{settings.prefix}:data-id"
        # Another server or prefix has other data, which is not a flush.
        digest = xxhash.xxh32_hexdigest(f"{settings.redis_address} {settings.prefix}".encode())
        self._path: Path = settings.state_dir / f"redis-{digest}"
        self._data_id = ""
        with suppress(OSError, UnicodeError):
            self._data_id = self._path.read_text("ascii")

    def detect_flush(self) -> bool:
        """Return True once for each time that Redis has lost its data."""
        with self._connection.use_client() as client:
            if (data_id := client.get(self._key)) is None:
                client.set(self._key, uuid.uuid4().hex, nx=True)
                data_id = client.get(self._key)
        previous_id, self._data_id = self._data_id, data_id or self._data_id
        if self._data_id == previous_id:
            return False
        with suppress(OSError), write_atomically(self._path) as temporary_path:
            temporary_path.write_text(self._data_id, "ascii", "replace")
        if previous_id:
            self.flush_count += 1
            self.flushed_at_s = time.time()
            log.error("Redis has lost its data: it was flushed, or restarted without its files")
        return bool(previous_id)


class MemoryForecast:
    """Extrapolates the last day's memory growth. In a Cluster, it follows the fullest node."""

    def __init__(self, connection: RedisConnection) -> None:
        self.used_bytes = self.limit_bytes = 0  # The limit is `maxmemory`, else the host's memory.
        self.time_to_full_s = math.inf
        self._connection = connection
        self._samples: deque[tuple[float, int]] = deque(maxlen=MAX_FORECAST_SPAN_S // SAMPLE_INTERVAL_S)
        self._warned_at_s = -math.inf

    @property
    def warning(self) -> str | None:
        """A message while Redis is expected to be full within MEMORY_WARNING_S."""
        if self.time_to_full_s > MEMORY_WARNING_S:
            return None
        usage = f"{format_size(self.used_bytes)} of {format_size(self.limit_bytes)}"
        return (
            f"Redis uses {usage}, and will be full in {format_duration(self.time_to_full_s)} at its "
            "current growth: raise maxmemory, or shorten the retention"
        )

    def sample_memory(self, now_s: float) -> None:
        """Update the forecast, if SAMPLE_INTERVAL_S has elapsed on the monotonic clock `now_s`."""
        if self._samples and now_s - self._samples[-1][0] < SAMPLE_INTERVAL_S:
            return
        try:
            nodes = self._connection.get_node_info("memory").values()
        except StoreUnavailable:
            return  # For example, the user's ACL omits INFO.
        usages = [
            # Replication and append-only file buffers do not count toward maxmemory.
            (
                info["used_memory"] - info.get("mem_not_counted_for_evict", 0),
                info.get("maxmemory") or info.get("total_system_memory", 0),
            )
            for info in nodes
        ]
        self.used_bytes, self.limit_bytes = min(usages, key=lambda usage: usage[1] - usage[0])
        self._samples.append((now_s, self.used_bytes))
        self.time_to_full_s = forecast_time_to_full(self._samples, self.limit_bytes)
        if (warning := self.warning) and now_s - self._warned_at_s >= DAY_S:
            self._warned_at_s = now_s
            log.warning("%s", warning)


def forecast_time_to_full(samples: Sequence[tuple[float, int]], limit_bytes: int) -> float:
    """Return the seconds until a linear fit of the (seconds, bytes) `samples` reaches `limit_bytes`."""
    times_s, sizes = zip(*samples, strict=True)
    if not limit_bytes or times_s[-1] - times_s[0] < MIN_FORECAST_SPAN_S:
        return math.inf
    bytes_per_s = statistics.linear_regression(times_s, sizes).slope
    return max(0, limit_bytes - sizes[-1]) / bytes_per_s if bytes_per_s > 0 else math.inf
