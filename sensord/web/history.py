"""The responses for the sensor page's period and hour, computed from the stored summaries."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta, tzinfo
from itertools import count, takewhile

import numpy as np

from sensord.analytics.aggregation import SeriesPoint
from sensord.analytics.daily import compute_daily_levels, compute_range_levels
from sensord.domain.entry import LEVEL_FIELDS, group_tags_by_level
from sensord.domain.timezones import (
    DAY_MS,
    HOUR_MS,
    QUARTER_MS,
    get_hour_start_ms,
    parse_timezone,
    to_local_time,
)
from sensord.store.clock import SensorClock
from sensord.store.reader import Reader
from sensord.web.parameters import TimeRange, get_now_ms

HOURS_PER_WEEK = 7 * 24
EPOCH_HOUR_OF_WEEK = 3 * 24  # 1970-01-01 was a Thursday.
MAX_DAY_MS = 26 * HOUR_MS  # At a DST transition.
ENTRY_STEP_S = 20
POINT_FIELDS = (
    "time", "covered_s", *LEVEL_FIELDS, "simulated",
    "calibrated_s", "wind_s", "rain_s", "clipped_s", "excluded_s", "lamax_at", "lamax_dbfs_at",
)  # fmt: skip


def build_history(
    reader: Reader,
    sensor_id: str,
    timezone: str,
    span: TimeRange,
    *,
    step_ms: int,
    start_hours: Sequence[int],
    in_dbfs: bool,
) -> dict[str, object]:
    """Return a period's data. Its start is rounded down to a local hour, or to midnight for daily steps.

    `until` is the end of the elapsed part of the period, and `start_hours` are the periods of Lden.
    """
    clock = SensorClock(reader.connection, sensor_id, parse_timezone(timezone))
    # The sensor may have had another time zone at the start.
    start_offset = clock.to_local_time(span.start).utcoffset() or timedelta()
    zone = clock.get_zone(span.start, round(start_offset.total_seconds()))
    times = _list_step_times(get_hour_start_ms(span.start, zone), span.end, step_ms, zone)
    start, end = times[0], span.end
    # Pad the range, so that the first and last days are computed from all of their hours.
    padded_hours = reader.ledger(sensor_id, start - 2 * DAY_MS, end + 2 * DAY_MS)
    hours, hour_levels = padded_hours.select_range(start, end), padded_hours.list_hour_levels()
    first, last = (clock.to_local_time(time).date() for time in (start, end - 1))
    days = compute_daily_levels(hour_levels, start_hours)
    period_days = [day for day in days if first <= day.date <= last]
    # The dates that have not yet begun are not missing from the whole period's levels.
    today = (to_local_time(get_now_ms(), zone) - timedelta(hours=start_hours[0])).date()
    week_indices = ((hours.start + hours.utc_offset_ms) // HOUR_MS + EPOCH_HOUR_OF_WEEK) % HOURS_PER_WEEK
    week_points = hours.aggregate_groups(week_indices, range(HOURS_PER_WEEK))
    week = [serialize_point(point) | {"time": None} for point in week_points]
    series = hours.aggregate_groups(np.searchsorted(times, hours.start, "right") - 1, times)
    has_quarters = step_ms == HOUR_MS and end - start <= MAX_DAY_MS
    return {
        **_serialize_range(start, end),
        "timezone": timezone,
        "total": serialize_point(hours.compute_series(range(start, end, end - start))[0]),
        "peak_hours": {
            name: None if np.isnan(levels).all() else int(hours.start[np.nanargmax(levels)])
            for name, levels in (
                ("lamax", hours.lamax_dbfs + hours.calibration_db),
                ("lamax_dbfs", hours.lamax_dbfs),
            )
        },
        "series": [serialize_point(point) for point in series],
        "quarters": _serialize_quarters(reader, sensor_id, series) if has_quarters else None,
        "week": [week[index : index + 24] for index in range(0, HOURS_PER_WEEK, 24)],
        "sources": hours.sources(calibrated=False if in_dbfs else None),
        "days": period_days,
        "preceding_day": next((day for day in days if day.date == first - timedelta(days=1)), None),
        "period_levels": compute_range_levels(hour_levels, first, min(last, today), start_hours),
    }


def build_hour(reader: Reader, sensor_id: str, start: int) -> dict[str, object]:
    """Return the summary of the hour at `start`, and its series at the finest step that is still stored."""
    end = start + HOUR_MS
    summary = next(reader.hourly(sensor_id, start, end), None)
    points = reader.series(sensor_id, start, end, ENTRY_STEP_S)
    series = [serialize_point(point) for point in points]
    # Retention can expire only some of an hour's entries, which would then look like a gap.
    has_entries = summary is None or sum(point.covered_s for point in points) >= 0.99 * summary.covered_s
    if not has_entries:
        points = reader.series(sensor_id, start, end, 3600)
        series = _serialize_quarters(reader, sensor_id, points) or [serialize_point(points[0])]
    return {**_serialize_range(start, end), "summary": summary, "series": series, "has_entries": has_entries}


def serialize_point(point: SeriesPoint) -> dict[str, object]:
    """Return the point as a JSON object. Levels and tags are null in a gap."""
    return {
        **{name: getattr(point, name) for name in POINT_FIELDS},
        "present": group_tags_by_level(point.tags) or None,
        "probability": group_tags_by_level(point.probabilities) or None,
    }


def _serialize_range(start: int, end: int) -> dict[str, int]:
    return {"from": start, "to": end, "until": max(start, min(end, get_now_ms()))}


def _serialize_quarters(
    reader: Reader, sensor_id: str, hours: Sequence[SeriesPoint]
) -> list[dict[str, object]] | None:
    """Return four points per hour, with that hour's tags, or None if an hour has no stored quarters."""
    stored = reader.quarter_hourly(sensor_id, hours[0].time, hours[-1].time + HOUR_MS)
    points_by_time, quarters = {point.time: point for point in stored}, []
    for hour in hours:
        times = range(hour.time, hour.time + HOUR_MS, QUARTER_MS)
        if hour.covered_s and points_by_time.keys().isdisjoint(times):
            return None  # Schema version 1 has only hours.
        quarters += [
            replace(points_by_time[time], tags=hour.tags)
            if time in points_by_time
            else SeriesPoint(time, 0, None, None, None, None, {}, {}, simulated=False)
            for time in times
        ]
    return [serialize_point(point) for point in quarters]


def _list_step_times(start: int, end: int, step: int, zone: tzinfo) -> list[int]:
    if step % DAY_MS:
        return list(range(start, end, step))
    # Use calendar arithmetic, because a day with a DST transition is not 24 hours long.
    midnight = datetime.combine(to_local_time(start, zone), datetime.min.time(), zone)
    times = (round((midnight + timedelta(milliseconds=ms)).timestamp() * 1000) for ms in count(0, step))
    return list(takewhile(lambda time: time < end, times))
