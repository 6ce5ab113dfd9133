"""Redis checks: permissions, persistence, eviction policy, and memory for the retention periods."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sensord.doctor.broker import DEFAULT_SEGMENT_S, TrafficStats
from sensord.doctor.finding import Finding
from sensord.ingest.metadata import MAX_CLOCK_SKEW_S
from sensord.settings import Settings
from sensord.store.connection import PermissionDeniedError
from sensord.store.daemons import read_daemon_statuses
from sensord.store.reader import Reader
from sensord.store.retention import SHORTENING_REMEDY, describe_unapplied_periods, read_site_periods
from sensord.store.writer import Writer
from sensord.util.formatting import format_count, format_duration, format_size

# Measured by benchmarks/sizing.py, and rounded up. Entries are larger without deploy/redis/redis.conf.
ENTRY_BYTES, MARKER_BYTES, SUMMARY_BYTES, EVENT_BYTES_PER_SEGMENT = 600, 16, 2300, 70
MEMORY_OVERHEAD_FACTOR = 1.5  # Allows for other configurations and for fragmentation.
MEMORY_WARNING_RATIO = 0.9
CONFIG_REFERENCE = "use CONFIG SET, then CONFIG REWRITE"
AOF_REMEDY = (
    "run deploy/redis/enable-aof.sh, which does CONFIG SET appendonly yes and waits for the rewrite. "
    "Do not edit the configuration and restart: that empties the server"
)


def estimate_retained_bytes(settings: Settings, sensor_count: int, segments_per_s: float) -> float:
    """Return a fleet's steady-state memory use, once its retention periods have elapsed."""
    segment_bytes = settings.entry_days * ENTRY_BYTES + (settings.session_days + 1) * MARKER_BYTES
    segment_bytes += settings.event_days * EVENT_BYTES_PER_SEGMENT
    return segments_per_s * 86400 * segment_bytes + sensor_count * settings.summary_days * 24 * SUMMARY_BYTES


def check_redis(settings: Settings, traffic: TrafficStats) -> Iterator[Finding]:
    """Check each primary, and then their combined memory."""
    with Reader(settings) as reader, reader.connection.use_client() as client:
        nodes = {}
        try:
            nodes = reader.connection.get_node_info()
        except PermissionDeniedError:
            message = "this user may not run INFO, so persistence and memory are not checked or forecast"
            yield Finding("warn", message, "add +info to its ACL, as in deploy/redis/users.acl")
        for name, info in nodes.items():
            yield from _check_node(name, info)
        if message_about_periods := describe_unapplied_periods(
            read_site_periods(reader.connection), settings
        ):
            yield Finding("warn", message_about_periods, SHORTENING_REMEDY)
        for status in read_daemon_statuses(reader.connection):
            warnings = status.warnings if status.is_running else ()
            yield from (Finding("warn", f"daemon {status.name}: {warning}") for warning in warnings)
        if abs(skew_s := client.time()[0] - time.time()) > MAX_CLOCK_SKEW_S:
            yield Finding("warn", f"clock skew from this host is {format_duration(abs(skew_s))}", "run NTP")
        states = [state for state in reader.overview() if not state.quiet]
    durations_s = [state.latest.duration if state.latest else DEFAULT_SEGMENT_S for state in states]
    sensor_count = max(len(states), len(traffic.sensor_ids), len(settings.sensors))
    if traffic.segment_count:
        segments_per_s = traffic.segment_count / traffic.duration_s
    else:  # Assume that all sensors record continuously.
        segments_per_s = sum(1 / duration_s for duration_s in durations_s)
        segments_per_s += (sensor_count - len(states)) / DEFAULT_SEGMENT_S
    if nodes:
        yield _check_memory(settings, list(nodes.values()), sensor_count, segments_per_s)
    with Writer(settings) as writer:
        writer.initialize_schema()
    yield Finding("ok", f"this user can write under {settings.prefix}:")


def _check_node(name: str, info: Mapping[str, Any]) -> Iterator[Finding]:
    server = "valkey" if "valkey_version" in info else "redis"
    version = f"{server.title()} {info[f'{server}_version']}"
    yield Finding("ok", f"{version} at {name} uses {format_size(info['used_memory'])}")
    if not info.get("aof_enabled"):
        yield Finding("warn", "a crash loses recent writes", AOF_REMEDY)
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        yield Finding("fail", "the last disk write failed", "free disk space, and read the server's log")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        message = f"{policy} evicts results at maxmemory ({info.get('evicted_keys', 0)} keys so far)"
        yield Finding("warn", message, f"set maxmemory-policy noeviction; {CONFIG_REFERENCE}")
    if info["used_memory"] > MEMORY_WARNING_RATIO * (info.get("maxmemory") or math.inf):
        yield Finding(
            "warn", f"usage is near maxmemory ({format_size(info['maxmemory'])})", "raise maxmemory"
        )


def _check_memory(
    settings: Settings, nodes: Sequence[Mapping[str, Any]], sensor_count: int, segments_per_s: float
) -> Finding:
    required_bytes = MEMORY_OVERHEAD_FACTOR * estimate_retained_bytes(settings, sensor_count, segments_per_s)
    retention = (
        f"{settings.entry_days:g} days of entries, {settings.event_days:g} of events "
        f"and {settings.summary_days:g} of summaries"
    )
    estimate = f"{format_count(sensor_count, 'sensor')}: about {format_size(required_bytes)} for {retention}"
    # Sensors are distributed evenly over a cluster, so its smallest node fills first.
    limit_bytes = len(nodes) * min(info.get("maxmemory", 0) for info in nodes)
    if not limit_bytes:
        message = f"maxmemory is not set, which risks an OOM kill{f'; {estimate}' if sensor_count else ''}"
        return Finding("warn", message, f"set maxmemory; {CONFIG_REFERENCE}")
    limit = f"maxmemory is {format_size(limit_bytes)}"
    if required_bytes > limit_bytes:
        return Finding("warn", f"{estimate}; {limit}", "raise maxmemory, or shorten the retention")
    rate_per_sensor = segments_per_s / sensor_count if sensor_count else 1 / DEFAULT_SEGMENT_S
    capacity = limit_bytes / MEMORY_OVERHEAD_FACTOR / estimate_retained_bytes(settings, 1, rate_per_sensor)
    return Finding("ok", f"{limit}: {retention} for about {capacity:,.0f} sensors (now {sensor_count})")
