"""Reads a sensor's per-day hashes: hourly sums and event fragments."""

import math
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from functools import partial

import msgpack
import numpy as np
from redis.client import NEVER_DECODE

from sensord.analytics.events import FRAGMENT_DTYPE, MAX_PAUSE_MS, Fragments, join_fragments
from sensord.analytics.sums import IntervalSums, exclude_conditions
from sensord.domain.timezones import DAY_MS, HOUR_MS, get_utc_offset_ms, parse_timezone
from sensord.store.connection import RedisConnection, execute_ignoring_wrong_type
from sensord.store.hour_fields import parse_field, parse_fragments

DAYS_PER_PAGE = 64
EVENT_DAYS_PER_PAGE = 16

_unpack_sums = partial(msgpack.unpackb, use_list=False, strict_map_key=False)


def read_binary_hashes(connection: RedisConnection, keys: Sequence[str]) -> list[dict[bytes, bytes]]:
    """Return each hash without decoding it, in one round trip."""
    with connection.use_pipeline() as pipeline:
        for key in keys:
            pipeline.execute_command("HGETALL", key, **{NEVER_DECODE: []})
        return execute_ignoring_wrong_type(pipeline, {})


class SensorDays:
    """One query's view of a sensor's days. Ranges are half-open, and a bound of None is unlimited."""

    def __init__(self, connection: RedisConnection, sensor_id: str) -> None:
        self._connection, self._keys, self._sensor_id = connection, connection.keys, sensor_id
        self.tag_indices: dict[str, int] = {}  # The meaning of `tag` in the events read so far.
        with connection.use_pipeline() as pipeline:
            pipeline.zrange(self._keys.get_days_key(sensor_id), 0, -1)
            pipeline.hget(self._keys.get_state_key(sensor_id), "timezone")
            days, zone = execute_ignoring_wrong_type(pipeline, None)
        self.days = sorted(map(int, days or ()))
        # Only schema version 1 wrote this field, so its hours, which have no offset, keep their last zone.
        self.v1_timezone: str = zone or "UTC"

    def iter_sum_pages(
        self, start: int | None, end: int | None, excluded_conditions: int = 0, *, with_distributions: bool
    ) -> Iterator[Iterator[IntervalSums]]:
        """Yield the sums of the hours that start in the range in order of time, in pages of whole days."""
        bounds_ms = resolve_bounds(start, end)
        days = self._select_days(*bounds_ms)
        for offset in range(0, len(days), DAYS_PER_PAGE):
            intervals = self._read_sums(days[offset : offset + DAYS_PER_PAGE], *bounds_ms, with_distributions)
            yield (exclude_conditions(interval, excluded_conditions) for interval in intervals)

    def iter_event_pages(
        self, start: int | None, end: int | None, tag: str | None, excluded_conditions: int
    ) -> Iterator[Fragments]:
        """Yield the whole events that start in the range. Pages are in order of time; their rows are not."""
        start_ms, end_ms = resolve_bounds(start, end)
        days = self._select_days(start_ms - HOUR_MS, end_ms)
        while days and start_ms < end_ms:
            page_end_ms = min(end_ms, max(start_ms, days[0] * DAY_MS) + EVENT_DAYS_PER_PAGE * DAY_MS)
            events = self._read_events(start_ms, page_end_ms, tag)
            yield events.compress(events["conditions"] & excluded_conditions == 0)
            start_ms = page_end_ms
            days = [day for day in days if (day + 1) * DAY_MS + HOUR_MS > start_ms]

    def read_overlapping_fragments(self, start_ms: int, end_ms: int) -> Fragments:
        """Return the stored fragments that overlap the range, without joining them across hours."""
        fragments = self._read_fragments(self._select_days(start_ms - HOUR_MS, end_ms), None)
        return fragments.compress((fragments["start"] < end_ms) & (start_ms < fragments["end"]))

    def _select_days(self, start_ms: float, end_ms: float) -> list[int]:
        return [day for day in self.days if start_ms - DAY_MS < day * DAY_MS < end_ms]

    def _read_sums(
        self, days: Sequence[int], start_ms: float, end_ms: float, with_distributions: bool
    ) -> Iterator[IntervalSums]:
        keys = [self._keys.get_summaries_key(self._sensor_id, day) for day in days]
        keys += [self._keys.get_distributions_key(self._sensor_id, day) for day in days if with_distributions]
        hashes, zone = read_binary_hashes(self._connection, keys), parse_timezone(self.v1_timezone)
        for index, summaries in enumerate(hashes[: len(days)]):
            distributions = hashes[len(days) + index] if with_distributions else {}
            for field in sorted(summaries, key=lambda field: (int(field.partition(b":")[0]), field)):
                hour_ms, calibration_db, conditions = parse_field(field)
                if start_ms <= hour_ms < end_ms:
                    sums = _unpack_sums(summaries[field])
                    if field in distributions:
                        sums |= _unpack_sums(distributions[field])
                    if "offset" not in sums:
                        sums["offset"] = get_v1_offset_s(hour_ms, zone)
                    yield IntervalSums(hour_ms, calibration_db, sums, int(conditions or 0))

    def _read_events(self, start_ms: float, end_ms: float, tag: str | None) -> Fragments:
        """Read from before the range, to recognize earlier events, and on until the range's events end."""
        read_from_ms, read_until_ms = start_ms - HOUR_MS - MAX_PAUSE_MS, end_ms + HOUR_MS
        events = np.empty(0, FRAGMENT_DTYPE)
        while True:
            days = self._select_days(read_from_ms, read_until_ms)
            fragments = self._read_fragments(days, tag)
            events = join_fragments(np.concatenate([events, fragments]) if len(events) else fragments)
            selected = events.compress((start_ms <= events["start"]) & (events["start"] < end_ms))
            read_from_ms = math.ceil(read_until_ms / DAY_MS) * DAY_MS
            if not (selected["end"] + MAX_PAUSE_MS >= read_from_ms).any():
                return selected
            read_until_ms = read_from_ms + DAY_MS

    def _read_fragments(self, days: Sequence[int], tag: str | None) -> Fragments:
        hashes = read_binary_hashes(
            self._connection, [self._keys.get_events_key(self._sensor_id, day) for day in days]
        )
        fields = {field: data for day in hashes for field, data in day.items()}
        if tag is not None:
            fields = {field: data for field, data in fields.items() if parse_field(field)[2] == tag}
        return parse_fragments(fields, self.tag_indices)


def get_v1_offset_s(hour_ms: int, zone: tzinfo) -> int:
    """Return the UTC offset of an hour that has none stored."""
    return get_utc_offset_ms(hour_ms + HOUR_MS // 2, zone) // 1000


def resolve_bounds(start: int | None, end: int | None) -> tuple[float, float]:
    """Replace None with infinity."""
    return -math.inf if start is None else start, math.inf if end is None else end
