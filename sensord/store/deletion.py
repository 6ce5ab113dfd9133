"""Deletes a sensor, or ranges of its recording time, with the summaries and events.

An hour's sums cannot be divided, so an hour that is only partly deleted is rebuilt from its other entries.
Each day changes atomically, and the entries are deleted last, so an interrupted deletion can be repeated.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

from sensord.analytics.intervals import clip_intervals, merge_intervals, subtract_intervals, sum_lengths
from sensord.analytics.sums import IntervalSums
from sensord.domain.entry import Entry
from sensord.domain.entry_details import Interval
from sensord.domain.timezones import DAY_MS, HOUR_MS, get_fixed_zone, to_local_time
from sensord.store import streams
from sensord.store.connection import RedisConnection, ScriptCall
from sensord.store.coverage import has_exact_time
from sensord.store.days import SensorDays, read_binary_hashes
from sensord.store.hour_fields import COVERAGE_PREFIX, HEADER_PREFIX, iter_coverage, pack_coverage
from sensord.store.rebuild import DayFields, rebuild_hour
from sensord.util.errors import SensordError

MAX_ATTEMPT_COUNT = 10
MAX_TIME_MS = 2**62
IDS_PER_COMMAND = 1000


class DeletionCounts(NamedTuple):
    entry_count: int
    hour_count: int  # Hours that were removed or rebuilt.


def delete_sensor(connection: RedisConnection, sensor_id: str) -> DeletionCounts:
    """Delete all of a sensor's keys and rejections. This also works when Redis is out of memory."""
    connection.check_schema()
    keys, days = connection.keys, SensorDays(connection, sensor_id)
    pages = days.iter_sum_pages(None, None, with_distributions=False)
    hour_count = len({hour.start_ms for page in pages for hour in page})
    rows = streams.iter_stream_rows(connection, keys.rejected, "-", "+")
    rejection_ids = [stream_id for stream_id, fields in rows if fields.get("sensor_id") == sensor_id]
    _delete_rows(connection, [keys.rejected], rejection_ids)
    with connection.use_client() as client:
        entry_count = client.xlen(keys.get_entries_key(sensor_id))
        day_keys = chain.from_iterable(keys.get_day_keys(sensor_id, day) for day in days.days)
        client.delete(*day_keys, *keys.get_sensor_keys(sensor_id))
        client.zrem(keys.sensors, sensor_id)
    return DeletionCounts(entry_count, hour_count)


def delete_range(
    connection: RedisConnection, sensor_id: str, start: int | None, end: int | None
) -> DeletionCounts:
    """Like `delete_ranges`, for one range. A bound of None is unlimited."""
    interval = -MAX_TIME_MS if start is None else start, MAX_TIME_MS if end is None else end
    return delete_ranges(connection, sensor_id, [interval])


def delete_ranges(connection: RedisConnection, sensor_id: str, ranges: Iterable[Interval]) -> DeletionCounts:
    """Delete the entries that start in `ranges`, and remove their time and that of `ranges` from the hours.

    Raises SensordError before any change if the rest of a partly deleted hour has no entries any more.
    """
    connection.check_schema()
    if not (requested := merge_intervals(ranges)):
        return DeletionCounts(0, 0)
    for _ in range(MAX_ATTEMPT_COUNT):
        deletion = _RangeDeletion(connection, sensor_id, requested)
        # A live sensor can write to an hour while it is rebuilt.
        if all(connection.run_scripts([call]) == [1] for call in deletion.build_day_calls()):
            deletion.delete_entries()
            return DeletionCounts(len(deletion.stream_ids), deletion.hour_count)
    raise SensordError(f"sensor {sensor_id!r} keeps writing to the hours being deleted: try again later")


class _RangeDeletion:
    """One attempt, based on one read of the sensor's data."""

    def __init__(self, connection: RedisConnection, sensor_id: str, requested: Sequence[Interval]) -> None:
        self._connection, self._keys, self._sensor_id = connection, connection.keys, sensor_id
        self._days = SensorDays(connection, sensor_id)
        self.stream_ids: set[str] = set()
        self.hour_count = 0
        extents = []
        for entry in self._read_entries(requested[0][0], requested[-1][1]):
            if _select_intervals(requested, entry.recorded_at, entry.recorded_at + 1):
                self.stream_ids.add(entry.identity)
                extents += [(entry.recorded_at, entry.recorded_at + entry.duration_ms)] * has_exact_time(
                    entry
                )
        self._removed = merge_intervals([*requested, *extents])
        self._stored = {
            day: DayFields(*read_binary_hashes(connection, self._keys.get_day_keys(sensor_id, day)))
            for day in self._days.days
            if _select_intervals(self._removed, day * DAY_MS - 2 * HOUR_MS, (day + 1) * DAY_MS + HOUR_MS)
        }

    def build_day_calls(self) -> list[ScriptCall]:
        """Return a call of replace_fields.lua for each affected day."""
        start_ms, end_ms = self._removed[0][0] - HOUR_MS + 1, self._removed[-1][1]
        rows = chain.from_iterable(self._days.iter_sum_pages(start_ms, end_ms, with_distributions=False))
        replacements: defaultdict[int, dict[int, DayFields]] = defaultdict(dict)
        for hour_ms, hour in groupby(rows, attrgetter("start_ms")):
            if fields := self._replace_hour(hour_ms, list(hour)):
                replacements[hour_ms // DAY_MS][hour_ms] = fields
                self.hour_count += 1
        return [self._build_day_call(day, replacements[day]) for day in self._stored]

    def delete_entries(self) -> None:
        """Delete the entries, and replace the latest entry if it is within the ranges."""
        keys, sensor_id = self._keys, self._sensor_id
        stream_keys = [keys.get_entries_key(sensor_id), keys.get_details_key(sensor_id)]
        _delete_rows(self._connection, stream_keys, list(self.stream_ids))
        with self._connection.use_client() as client:
            latest_ms = client.hget(keys.get_latest_key(sensor_id), "recorded_at")
        if latest_ms and _select_intervals(self._removed, int(latest_ms), int(latest_ms) + 1):
            latest = max(
                self._read_entries(-MAX_TIME_MS, MAX_TIME_MS), key=attrgetter("recorded_at"), default=None
            )
            fields = list(chain.from_iterable(latest.to_redis_fields().items())) if latest else []
            script_keys = [keys.get_latest_key(sensor_id), keys.get_state_key(sensor_id)]
            arguments = {"recorded_at": latest_ms, "fields": fields}
            self._connection.run_scripts([ScriptCall("replace_latest", script_keys, arguments)])

    def _replace_hour(self, hour_ms: int, hour: Sequence[IntervalSums]) -> DayFields | None:
        """Return the hour's new fields, or None if it does not change."""
        end_ms, utc_offset_s = hour_ms + HOUR_MS, hour[0].sums["offset"]
        if not (removed := _select_intervals(self._removed, hour_ms, end_ms)):
            return None
        covered = clip_intervals(self._get_coverage(hour_ms, end_ms), hour_ms, end_ms)
        counted_ms = sum(
            sums.get("sound", [0])[0] + sums.get("silent", 0) + sums.get("dropout", 0)
            for _, _, sums, _ in hour
        )
        # The coverage lacks the audio of schema version 1, and audio with no known minute.
        is_located = counted_ms <= sum_lengths(covered)
        kept = subtract_intervals(covered if is_located else [(hour_ms, end_ms)], removed)
        if not kept:
            return DayFields({}, {}, {})
        if is_located and kept == covered:
            return None
        entries = self._read_entries(hour_ms - streams.MAX_SEGMENT_DURATION_MS, end_ms)
        timed = [entry for entry in entries if "time_unknown" not in entry.flags]
        remaining = [entry for entry in timed if entry.identity not in self.stream_ids]
        remaining = streams.attach_details(self._connection, self._sensor_id, remaining)
        fields, unclaimed = rebuild_hour(hour_ms, utc_offset_s, remaining, kept)
        has_expired = sum(item.sums["segments"] for item in hour) > sum(
            e.recorded_at >= hour_ms for e in timed
        )
        if unclaimed if is_located else has_expired:
            start, end = (
                to_local_time(time_ms, get_fixed_zone(utc_offset_s)) for time_ms in (hour_ms, end_ms)
            )
            raise SensordError(
                f"cannot delete part of the hour from {start.isoformat(timespec='minutes')} to "
                f"{end.isoformat(timespec='minutes')} of sensor {self._sensor_id!r}, because the entries of "
                "its other audio have expired: delete that whole hour with `sensord delete`"
            )
        return fields

    def _build_day_call(self, day: int, replacements: dict[int, DayFields]) -> ScriptCall:
        stored, values = self._stored[day], DayFields({}, {}, {})
        for fields in replacements.values():
            values.summaries.update(fields.summaries)
            values.distributions.update(fields.distributions)
            values.events.update(fields.events if stored.events else {})  # Expired events stay expired.
        starts = {str(hour_ms).encode() for hour_ms in replacements}
        checked_fields = [HEADER_PREFIX.encode() + start for start in starts]
        replaced = [[field for field in fields if field.partition(b":")[0] in starts] for fields in stored]
        for hour_ms in range(day * DAY_MS, (day + 1) * DAY_MS, HOUR_MS):
            if removed := _select_intervals(self._removed, hour_ms, hour_ms + HOUR_MS):
                checked_fields.append(field := f"{COVERAGE_PREFIX}{hour_ms}".encode())
                if kept := subtract_intervals(self._get_coverage(hour_ms, hour_ms + HOUR_MS), removed):
                    values.distributions[field] = pack_coverage(hour_ms, kept)
        replaced[1] += checked_fields
        arguments = {
            "day": str(day),
            "expected": {field: stored.distributions.get(field, b"") for field in checked_fields},
            "values": list(values),
            "deleted": [list(set(old) - set(new)) for old, new in zip(replaced, values, strict=True)],
        }
        keys = [*self._keys.get_day_keys(self._sensor_id, day), self._keys.get_days_key(self._sensor_id)]
        return ScriptCall("replace_fields", keys, arguments)

    def _get_coverage(self, start_ms: int, end_ms: int) -> list[Interval]:
        """Return the coverage of the UTC hours that overlap the range."""
        intervals: list[Interval] = []
        for hour_ms in range(start_ms - start_ms % HOUR_MS, end_ms, HOUR_MS):
            if stored := self._stored.get(hour_ms // DAY_MS):
                data = stored.distributions.get(f"{COVERAGE_PREFIX}{hour_ms}".encode(), b"")
                intervals += iter_coverage(hour_ms, data)
        return merge_intervals(intervals)

    def _read_entries(self, start_ms: int, end_ms: int) -> Iterator[Entry]:
        """Yield the entries that start in the range, in the order of writing."""
        rows = streams.iter_recorded_rows(self._connection, self._sensor_id, start_ms, end_ms)
        return streams.parse_rows(rows, streams.read_thresholds(self._connection), self._days.v1_timezone)


def _select_intervals(intervals: Sequence[Interval], start_ms: int, end_ms: int) -> list[Interval]:
    """Like `clip_intervals`, in logarithmic time for sorted, disjoint intervals."""
    first, last = bisect_left(intervals, (start_ms,)), bisect_left(intervals, (end_ms,))
    return clip_intervals(intervals[max(0, first - 1) : last], start_ms, end_ms)


def _delete_rows(connection: RedisConnection, keys: Sequence[str], stream_ids: Sequence[str]) -> None:
    with connection.use_client() as client:
        for offset in range(0, len(stream_ids), IDS_PER_COMMAND):
            for key in keys:
                client.xdel(key, *stream_ids[offset : offset + IDS_PER_COMMAND])
