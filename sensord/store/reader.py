"""Queries of the stored data. Times are Unix milliseconds, and ranges are half-open: [start, end)."""

import json
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import date
from itertools import chain, islice
from operator import attrgetter

import numpy as np

from sensord.analytics.aggregation import LevelArrays, SeriesPoint
from sensord.analytics.daily import EPOCH_DATE, DailyLevels, compute_range_levels
from sensord.analytics.events import iter_events, select_loudest_events, sort_events
from sensord.analytics.health import SensorHealth, SensorState, assess_sensor
from sensord.analytics.series import aggregate_entries, combine_series, split_into_quarters
from sensord.analytics.summary import HourlySummary, summarize_groups, summarize_hours
from sensord.analytics.sums import IntervalSums, Thresholds, encode_conditions, exclude_conditions
from sensord.domain.alert import Alert
from sensord.domain.entry import Entry, Rejection
from sensord.domain.event import Event
from sensord.domain.timezones import DAY_MS, HOUR_MS, QUARTER_MS, get_hour_start_ms, parse_timezone
from sensord.settings import Settings
from sensord.store import streams
from sensord.store.alert_history import iter_episodes
from sensord.store.clock import SensorClock
from sensord.store.connection import RedisConnection, execute_ignoring_wrong_type
from sensord.store.daily import Periods
from sensord.store.days import SensorDays, resolve_bounds
from sensord.store.rejections import RecentRejections, parse_rejection
from sensord.store.sensor_states import read_sensor_states
from sensord.store.streams import StreamRow
from sensord.util.errors import SensordError

MAX_POINT_COUNT = 20_000


class Reader(AbstractContextManager["Reader"]):
    """A thread-safe reader that connects on first use. Methods raise StoreUnavailable if Redis is down.

    `exclude` names the conditions whose audio is left out: any of "wind", "rain" and "clipped".
    """

    def __init__(self, source: Settings | str) -> None:
        settings = Settings(redis_url=source) if isinstance(source, str) else source
        self.connection = RedisConnection(settings)
        self._keys = self.connection.keys
        self._quiet_timeout_ms = settings.quiet_s * 1000
        self._periods = Periods(*settings.periods.start_hours)
        self._recent_rejections = RecentRejections(self.connection)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection."""
        self.connection.close()

    def get_last_seen_times(self) -> dict[str, int]:
        """Return when each sensor's last entry was received, sorted by sensor id."""
        self.connection.check_schema()
        with self.connection.use_client() as client:
            scores = client.zrange(self._keys.sensors, 0, -1, withscores=True)
        return {sensor_id: int(score) for sensor_id, score in sorted(scores)}

    def list_sensor_ids(self) -> list[str]:
        """Return the id of every sensor that has sent an entry."""
        return list(self.get_last_seen_times())

    def has_data(self, sensor_id: str) -> bool:
        """Return whether anything of the sensor is stored, even if it is not in the sensor set."""
        with self.connection.use_client() as client:
            if client.exists(*self._keys.get_sensor_keys(sensor_id)) or client.zscore(
                self._keys.sensors, sensor_id
            ):
                return True
        return sensor_id in self._recent_rejections.group_by_sensor(time.time() * 1000)

    def overview(self) -> list[SensorState]:
        """Return every sensor's state."""
        return self._read_states(self.get_last_seen_times())

    def list_sensor_health(self, settings: Settings, sensor_id: str | None = None) -> list[SensorHealth]:
        """Return the health of each sensor, or of one, that is stored, in `settings` or recently rejected."""
        stored = self.overview() if sensor_id is None else filter(None, [self.sensor(sensor_id)])
        states, now_ms = {state.sensor_id: state for state in stored}, time.time() * 1000
        rejections = self._recent_rejections.group_by_sensor(now_ms)
        return [
            assess_sensor(name, states.get(name), rejections.get(name, ()), now_ms, settings.quiet_s)
            for name in sorted({*states, *settings.sensors, *rejections})
            if sensor_id in (None, name)
        ]

    def sensor(self, sensor_id: str) -> SensorState | None:
        """Return one sensor's state, or None if the sensor is unknown."""
        with self.connection.use_client() as client:
            score = client.zscore(self._keys.sensors, sensor_id)
        return None if score is None else self._read_states({sensor_id: int(score)})[0]

    def latest(self, sensor_id: str) -> Entry | None:
        """Return the entry with the latest recording time."""
        with self.connection.use_pipeline() as pipeline:
            [fields] = execute_ignoring_wrong_type(pipeline.hgetall(self._keys.get_latest_key(sensor_id)), {})
        return next(
            streams.parse_rows([("", fields)], self.get_thresholds(), self.get_timezone(sensor_id)), None
        )

    def get_timezone(self, sensor_id: str) -> str:
        """Return the time zone of the sensor's latest entry: an IANA name, or an offset such as "+05:30"."""
        return self.get_timezones([sensor_id])[sensor_id]

    def get_timezones(self, sensor_ids: Sequence[str]) -> dict[str, str]:
        """Return the time zones of several sensors, in one round trip."""
        with self.connection.use_pipeline() as pipeline:
            for sensor_id in sensor_ids:
                pipeline.hmget(self._keys.get_state_key(sensor_id), "zone", "timezone")
            replies = zip(sensor_ids, execute_ignoring_wrong_type(pipeline, (None, None)), strict=True)
        return {sensor_id: zone or v1_zone or "UTC" for sensor_id, (zone, v1_zone) in replies}

    def get_clocks(self, sensor_ids: Sequence[str]) -> dict[str, SensorClock]:
        """Return each sensor's converter between local and Unix time, which follows its stored history."""
        zones = self.get_timezones(sensor_ids)
        return {
            name: SensorClock(self.connection, name, parse_timezone(zone)) for name, zone in zones.items()
        }

    def has_extended_levels(self, sensor_ids: Sequence[str]) -> bool:
        """Return whether any of the sensors has stored LCeq, LCpeak and third-octave levels."""
        with self.connection.use_pipeline() as pipeline:
            for sensor_id in sensor_ids:
                pipeline.hget(self._keys.get_state_key(sensor_id), "extended")
            return any(execute_ignoring_wrong_type(pipeline, None))

    def get_thresholds(self) -> Thresholds:
        """Return each model's tags, with the minimum probability at which each is present."""
        self.connection.check_schema()
        return streams.read_thresholds(self.connection)

    def entries(self, sensor_id: str, start: int | None = None, end: int | None = None) -> Iterator[Entry]:
        """Yield the entries recorded in the range, by recording time. Buffers one hour of entries."""
        thresholds, zone = self.get_thresholds(), self.get_timezone(sensor_id)
        for rows in streams.iter_recorded_hours(self.connection, sensor_id, *resolve_bounds(start, end)):
            yield from sorted(streams.parse_rows(rows, thresholds, zone), key=attrgetter("recorded_at"))

    def iter_rows(self, sensor_id: str, start: int | None, end: int | None) -> Iterator[StreamRow]:
        """Yield the same entries as (stream id, fields), in the order of writing. Buffers one page."""
        if start is None and end is None:
            return streams.iter_stream_rows(self.connection, self._keys.get_entries_key(sensor_id), "-", "+")
        return streams.iter_recorded_rows(self.connection, sensor_id, *resolve_bounds(start, end))

    def hourly(
        self,
        sensor_id: str,
        start: int | None = None,
        end: int | None = None,
        *,
        exclude: Collection[str] = (),
    ) -> Iterator[HourlySummary]:
        """Yield the summaries of the local hours that start in the range and have entries, in order."""
        thresholds, days = self.get_thresholds(), SensorDays(self.connection, sensor_id)
        for page in days.iter_sum_pages(start, end, encode_conditions(exclude), with_distributions=True):
            yield from summarize_hours(sensor_id, list(page), thresholds)

    def summarize_range(
        self,
        sensor_id: str,
        start: int | None = None,
        end: int | None = None,
        *,
        exclude: Collection[str] = (),
    ) -> HourlySummary | None:
        """Return one summary of the same hours, whose `start` is that of the first, or None without any."""
        intervals = list(self._iter_sums(sensor_id, start, end, exclude, with_distributions=True))
        return next(summarize_groups(sensor_id, [intervals], self.get_thresholds())) if intervals else None

    def ledger(
        self,
        sensor_id: str,
        start: int | None = None,
        end: int | None = None,
        *,
        exclude: Collection[str] = (),
    ) -> LevelArrays:
        """Return the same hours as arrays, for aggregation over long ranges."""
        intervals = self._iter_sums(sensor_id, start, end, exclude, with_distributions=False)
        return LevelArrays.from_intervals(intervals, self.get_thresholds())

    def quarter_hourly(
        self,
        sensor_id: str,
        start: int | None = None,
        end: int | None = None,
        *,
        exclude: Collection[str] = (),
    ) -> list[SeriesPoint]:
        """Return a point without tags for each local quarter hour that starts in the range and has sound."""
        return self.read_quarters(sensor_id, start, end, exclude=exclude).list_points()

    def read_quarters(
        self,
        sensor_id: str,
        start: int | None = None,
        end: int | None = None,
        *,
        exclude: Collection[str] = (),
    ) -> LevelArrays:
        """Return the same quarter hours as arrays."""
        (start_ms, end_ms), conditions = resolve_bounds(start, end), encode_conditions(exclude)
        hours = self._iter_sums(sensor_id, start and start - HOUR_MS, end, (), with_distributions=True)
        quarters = (item for item in split_into_quarters(hours) if start_ms <= item.start_ms < end_ms)
        return LevelArrays.from_intervals((exclude_conditions(item, conditions) for item in quarters), {})

    def daily(
        self,
        sensor_id: str,
        first: date,
        last: date,
        periods: Periods | None = None,
        *,
        exclude: Collection[str] = (),
    ) -> list[DailyLevels]:
        """Return Lday, Levening, Lnight and Lden for the local days from `first` to `last`, inclusive."""
        hours = self.ledger(sensor_id, *_get_padded_bounds(first, last), exclude=exclude)
        return [
            day for day in hours.compute_daily_levels(periods or self._periods) if first <= day.date <= last
        ]

    def compute_period_levels(
        self,
        sensor_id: str,
        first: date,
        last: date,
        periods: Periods | None = None,
        *,
        exclude: Collection[str] = (),
    ) -> DailyLevels | None:
        """Return the same levels over all of those days together, or None without data."""
        hours = self.ledger(sensor_id, *_get_padded_bounds(first, last), exclude=exclude)
        return compute_range_levels(hours.list_hour_levels(), first, last, periods or self._periods)

    def series(
        self,
        sensor_id: str,
        start: int,
        end: int,
        step_s: int,
        *,
        exclude: Collection[str] = (),
        with_tags: bool = True,
    ) -> list[SeriesPoint]:
        """Return one point per step, with `start` rounded down.

        Whole-hour steps use the summaries, and other steps the entries. Multiples of 15 minutes get their
        levels from the summaries, and their tags from the entries unless `with_tags` is false.
        """
        step_ms = step_s * 1000
        if step_ms <= 0:
            raise SensordError(f"step_s must be at least 1, not {step_s}")
        if end - start > MAX_POINT_COUNT * step_ms:
            raise SensordError(f"more than {MAX_POINT_COUNT:,} points: use a longer step or a shorter range")
        if step_ms % HOUR_MS == 0:
            zone = parse_timezone(self.get_timezone(sensor_id))
            times = _make_step_range(get_hour_start_ms(start, zone), end, step_ms)
            return self.ledger(sensor_id, times.start, times.stop, exclude=exclude).compute_series(times)
        times = _make_step_range(start - start % step_ms, end, step_ms)
        if step_ms % QUARTER_MS:
            return self._aggregate_entries(sensor_id, times, exclude)
        points = self.read_quarters(sensor_id, times.start, times.stop, exclude=exclude).compute_series(times)
        return (
            combine_series(points, self._aggregate_entries(sensor_id, times, exclude))
            if with_tags
            else points
        )

    def events(
        self,
        sensor_id: str,
        start: int | None = None,
        end: int | None = None,
        tag: str | None = None,
        *,
        exclude: Collection[str] = (),
    ) -> Iterator[Event]:
        """Yield the events that start in the range, of all tags or of one, by start and then by tag."""
        days = SensorDays(self.connection, sensor_id)
        for page in days.iter_event_pages(start, end, tag, encode_conditions(exclude)):
            tags = list(days.tag_indices)
            yield from iter_events(sensor_id, sort_events(page, tags), tags)

    def list_event_fragments(self, sensor_id: str, start: int, end: int) -> list[Event]:
        """Return the events split at local hours: each part that overlaps the range, with its own levels."""
        days = SensorDays(self.connection, sensor_id)
        fragments = days.read_overlapping_fragments(start, end)
        tags = list(days.tag_indices)
        return list(iter_events(sensor_id, sort_events(fragments, tags), tags))

    def find_loudest_events(
        self,
        sensor_id: str,
        start: int | None,
        end: int | None,
        count: int = 10,
        tag: str | None = None,
        *,
        exclude: Collection[str] = (),
    ) -> list[Event]:
        """Return the `count` of those events with the highest LAFmax. Calibrated events rank first."""
        days = SensorDays(self.connection, sensor_id)
        pages = days.iter_event_pages(start, end, tag, encode_conditions(exclude))
        candidates = [select_loudest_events(page, count, list(days.tag_indices)) for page in pages]
        if not candidates:
            return []
        tags = list(days.tag_indices)
        return list(
            iter_events(sensor_id, select_loudest_events(np.concatenate(candidates), count, tags), tags)
        )

    def episodes(
        self,
        sensor_id: str | None = None,
        start: int | None = None,
        end: int | None = None,
        *,
        after: tuple[int, str] | None = None,
        newest_first: bool = True,
    ) -> Iterator[Alert]:
        """Yield the latest state of each alert episode that started in the range. See `iter_episodes`."""
        return iter_episodes(self.connection, sensor_id, start, end, after=after, newest_first=newest_first)

    def alerts(self, limit: int = 100, sensor_id: str | None = None) -> list[Alert]:
        """Return the last `limit` alert openings and closings, of all sensors or of one, newest first."""
        with self.connection.use_client() as client:
            rows = client.xrevrange(self._keys.alerts, count=limit if sensor_id is None else None)
        matches = [fields for _, fields in rows if sensor_id in (None, fields.get("sensor_id"))]
        return [Alert.from_redis_fields(fields) for fields in matches[:limit]]

    def open_alerts(self) -> list[Alert]:
        """Return the open alerts, newest first."""
        with self.connection.use_client() as client:
            texts = client.hvals(self._keys.open_alerts)
        alerts = (Alert.from_redis_fields(json.loads(text)) for text in texts)
        return sorted(alerts, key=attrgetter("started_at"), reverse=True)

    def rejections(self, limit: int = 100) -> list[Rejection]:
        """Return the last `limit` rejections, newest first."""
        with self.connection.use_client() as client:
            rows = client.xrevrange(self._keys.rejected, count=limit)
        return list(map(parse_rejection, rows))

    def live(self, timeout_s: float = 1) -> Generator[str | None, None, None]:
        """Yield each new entry as JSON, and None after subscribing and after each timeout."""
        with self.connection.use_client() as client, client.pubsub() as subscription:
            subscription.subscribe(self._keys.live)
            while True:
                message = subscription.get_message(timeout=timeout_s)
                yield message["data"] if message and message["type"] == "message" else None

    def _read_states(self, last_seen_ms: dict[str, int]) -> list[SensorState]:
        quiet_cutoff_ms = time.time() * 1000 - self._quiet_timeout_ms
        return read_sensor_states(self.connection, last_seen_ms, self.get_thresholds(), quiet_cutoff_ms)

    def _aggregate_entries(self, sensor_id: str, times: range, exclude: Collection[str]) -> list[SeriesPoint]:
        entries = self._iter_series_entries(sensor_id, times)
        return aggregate_entries(entries, times, self.get_thresholds(), encode_conditions(exclude))

    def _iter_series_entries(self, sensor_id: str, times: range) -> Iterator[Entry]:
        """Yield the entries for `times`, with the details of those that have dropouts or span two steps."""
        entries = self.entries(sensor_id, times.start - streams.MAX_SEGMENT_DURATION_MS, times.stop)
        while page := list(islice(entries, streams.ROWS_PER_PAGE)):
            split_entries = [
                entry
                for entry in page
                if "dropout" in entry.flags
                or (entry.recorded_at - times.start) % times.step + entry.duration_ms > times.step
            ]
            detailed = {
                e.identity: e for e in streams.attach_details(self.connection, sensor_id, split_entries)
            }
            yield from (detailed.get(entry.identity, entry) for entry in page)

    def _iter_sums(
        self,
        sensor_id: str,
        start: int | None,
        end: int | None,
        exclude: Collection[str],
        *,
        with_distributions: bool,
    ) -> Iterator[IntervalSums]:
        days, conditions = SensorDays(self.connection, sensor_id), encode_conditions(exclude)
        return chain.from_iterable(
            days.iter_sum_pages(start, end, conditions, with_distributions=with_distributions)
        )


def _get_padded_bounds(first: date, last: date) -> tuple[int, int]:
    """Return a range that contains the days and their nights, for any UTC offset and periods."""
    return ((first - EPOCH_DATE).days - 1) * DAY_MS, ((last - EPOCH_DATE).days + 3) * DAY_MS


def _make_step_range(start_ms: int, end_ms: int, step_ms: int) -> range:
    """Return the steps from `start_ms`, with `end_ms` rounded up to a whole step."""
    return range(start_ms, end_ms + (start_ms - end_ms) % step_ms, step_ms)
