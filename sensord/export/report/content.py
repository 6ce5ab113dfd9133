"""Reads everything that a report shows. Times are Unix milliseconds."""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from itertools import islice

import numpy as np

from sensord.analytics.aggregation import LevelArrays, SeriesPoint, SourceShare
from sensord.analytics.daily import DailyLevels
from sensord.analytics.limits import Span, list_limit_spans
from sensord.analytics.summary import HourlySummary
from sensord.domain.alert import Alert
from sensord.domain.event import Event
from sensord.domain.timezones import (
    DAY_MS,
    HOUR_MS,
    QUARTER_MS,
    get_hour_start_ms,
    parse_timezone,
    to_local_time,
)
from sensord.export.report import sources
from sensord.export.report.chart import Chart, ChartPoint, build_chart, compute_level_range
from sensord.export.report.exceedances import Exceedance, LimitResult, assess_limit
from sensord.export.report.scope import Scope, select_zone
from sensord.settings import Settings
from sensord.store.reader import Reader
from sensord.util.errors import SensordError

MAX_RANGE_DAYS = 366
MAX_QUARTER_HOUR_CHART_DAYS = 35  # Up to here, there is one chart per week. Beyond, one of daily levels.
MAX_LANE_RANGE_MS = 8 * DAY_MS
MAX_LANE_COUNT = 5
MAX_TABLE_ROW_COUNT = 25
DETAIL_MARGIN_MS = 2 * HOUR_MS


@dataclass(frozen=True)
class Report:
    scope: Scope
    created_at: int
    summary: HourlySummary  # Over the whole range.
    peak_at: int | None
    v1_covered_s: float  # The audio that schema version 1 stored.
    limits: Sequence[LimitResult]
    exceedance_count: int
    exceedances: Sequence[tuple[Exceedance, Sequence[sources.SourcePresence]]]  # The highest, by time.
    charts: Sequence[Chart]
    is_daily_chart: bool
    detail_chart: Chart | None  # Around the highest exceedance, in a range that is too long to show it.
    loudest_events: Sequence[sources.LoudEvent]
    source_shares: Sequence[SourceShare]
    days: Sequence[DailyLevels]
    all_days: DailyLevels | None
    alerts: Sequence[Alert]  # Up to one more than MAX_TABLE_ROW_COUNT.
    gaps: Sequence[Span]  # Whole quarter hours without a level.
    models: Sequence[sources.ModelInfo]


def build_report(
    reader: Reader, settings: Settings, sensor_id: str, start: int, end: int, exclude: Collection[str]
) -> Report:
    """Read the report for [start, end), widened to whole local hours and ending no later than now."""
    now_ms = round(time.time() * 1000)
    if not 0 < end - start <= MAX_RANGE_DAYS * DAY_MS + HOUR_MS:
        raise SensordError(
            f"a report's range must end after it starts, and span at most {MAX_RANGE_DAYS} days"
        )
    if reader.sensor(sensor_id) is None:
        raise SensordError(f"Redis has no sensor {sensor_id!r}: see `sensord status`")
    if start >= now_ms or start < 0:
        raise SensordError("a report's range must start between 1970 and now")
    zone = parse_timezone(reader.get_timezone(sensor_id))
    start, end = get_hour_start_ms(start, zone), min(get_hour_start_ms(end + HOUR_MS - 1, zone), now_ms)
    summary = reader.summarize_range(sensor_id, start, end, exclude=exclude)
    if summary is None or not summary.covered_s:
        bounds = " to ".join(f"{to_local_time(time_ms, zone):%Y-%m-%d %H:%M %Z}" for time_ms in (start, end))
        raise SensordError(f"sensor {sensor_id!r} has no usable audio from {bounds}")
    ledger = reader.ledger(sensor_id, start, end, exclude=exclude)
    zone = select_zone(zone, ledger.start.tolist(), ledger.utc_offset_ms.tolist())
    scope = Scope(reader, sensor_id, start, end, zone, exclude, summary.calibrated_s > 0)

    quarters = reader.quarter_hourly(sensor_id, start, end, exclude=exclude)
    rules = [rule for rule in settings.alerts.rules if rule.period_s and rule.is_applicable_to(sensor_id)]
    limits = [assess_limit(scope, rule, quarters, ledger) for rule in rules]
    exceedances = sorted(
        (item for result in limits for item in result.exceedances), key=lambda e: -e.excess_db
    )
    listed = sorted(exceedances[:MAX_TABLE_ROW_COUNT], key=lambda item: item.start)
    shares = [share for share in ledger.sources() if share.tag.startswith("coarse.")]
    [total] = ledger.aggregate_groups(ledger.start * 0, [start], with_tags=False)
    charts = _ChartBuilder(scope, settings, quarters, ledger, exceedances, shares)
    days, all_days = _read_daily_levels(scope, settings)
    return Report(
        scope=scope,
        created_at=now_ms,
        summary=summary,
        peak_at=total.lamax_at if scope.is_calibrated else total.lamax_dbfs_at,
        v1_covered_s=float(ledger.select_v1_rows().duration_ms.sum()) / 1000,
        limits=limits,
        exceedance_count=len(exceedances),
        exceedances=[
            (e, sources.find_main_sources(charts.read_events(e.start, e.end), e, exclude)) for e in listed
        ],
        charts=charts.build_overview(),
        is_daily_chart=charts.is_daily,
        detail_chart=charts.build_detail(exceedances[0]) if exceedances else None,
        loudest_events=sources.find_loudest_events(scope),
        source_shares=shares,
        days=days,
        all_days=all_days,
        alerts=_read_alerts(scope),
        gaps=charts.gaps,
        models=sources.describe_models(settings, summary.models),
    )


class _ChartBuilder:
    def __init__(
        self,
        scope: Scope,
        settings: Settings,
        quarters: Sequence[SeriesPoint],
        hours: LevelArrays,
        exceedances: Iterable[Exceedance],
        shares: Sequence[SourceShare],
    ) -> None:
        self._scope, self._exceedances = scope, [(item.start, item.end) for item in exceedances]
        self._hours = hours
        self._lane_tags = [share.tag for share in shares[:MAX_LANE_COUNT]]
        # Hours that schema version 1 stored have no quarters, or only those after the upgrade.
        v1_starts = set(hours.select_v1_rows().start.tolist())
        quarters = [point for point in quarters if get_hour_start_ms(point.time, scope.zone) not in v1_starts]
        self._points = self._convert_points(quarters, QUARTER_MS)
        has_quarters = {get_hour_start_ms(point.time, scope.zone) for point in quarters}
        self._points += self._convert_points(
            [hour for hour in hours.list_points() if hour.time not in has_quarters], HOUR_MS
        )
        self._points.sort()
        ends, starts = (
            [scope.start, *(p.end for p in self._points)],
            [*(p.start for p in self._points), scope.end],
        )
        self.gaps = [
            (end, start) for end, start in zip(ends, starts, strict=True) if start - end >= QUARTER_MS
        ]
        limits = list_limit_spans(settings.alerts.rules, scope.sensor_id, scope.start, scope.end, scope.zone)
        self._limits = [span for span in limits if span.period_s and span.unit == scope.unit]
        self.is_daily = scope.end - scope.start > MAX_QUARTER_HOUR_CHART_DAYS * DAY_MS + HOUR_MS
        self._events: list[Event] | None = None
        if scope.end - scope.start <= MAX_LANE_RANGE_MS:
            self._events = sources.read_overlapping_events(scope, scope.start, scope.end)

    def read_events(self, start: int, end: int) -> list[Event]:
        """Return at least the events that overlap [start, end)."""
        return (
            sources.read_overlapping_events(self._scope, start, end) if self._events is None else self._events
        )

    def build_overview(self) -> list[Chart]:
        scope = self._scope
        if self.is_daily:
            hours = self._hours
            local_days = (hours.start + hours.utc_offset_ms) // DAY_MS
            days, first_rows, groups = np.unique(local_days, return_index=True, return_inverse=True)
            midnights = (days * DAY_MS - hours.utc_offset_ms[first_rows]).tolist()
            points = self._convert_points(hours.aggregate_groups(groups, midnights, with_tags=False), DAY_MS)
            return [self._build_chart((scope.start, scope.end), points, [])]
        if self._events is not None:
            return [self._build_chart((scope.start, scope.end), self._points, self._events)]
        weeks = range(scope.start, scope.end - HOUR_MS, 7 * DAY_MS)
        return [self._build_chart((start, start + 7 * DAY_MS), self._points, []) for start in weeks]

    def build_detail(self, exceedance: Exceedance) -> Chart | None:
        scope = self._scope
        start = max(scope.start, exceedance.start - DETAIL_MARGIN_MS)
        end = min(scope.end, exceedance.end + DETAIL_MARGIN_MS, start + 2 * DAY_MS)
        if 4 * (end - start) > scope.end - scope.start:
            return None
        points = [point for point in self._points if point.start < end and start < point.end]
        return self._build_chart((start, end), points, self.read_events(start, end)) if points else None

    def _build_chart(self, bounds: Span, points: Sequence[ChartPoint], events: Sequence[Event]) -> Chart:
        lanes = {tag: [(e.started_at, e.ended_at) for e in events if e.tag == tag] for tag in self._lane_tags}
        return build_chart(
            bounds,
            compute_level_range(points, self._limits),
            self._scope.zone,
            points,
            limits=self._limits,
            exceedances=self._exceedances,
            gaps=self.gaps,
            lanes=lanes,
        )

    def _convert_points(self, points: Iterable[SeriesPoint], step_ms: int) -> list[ChartPoint]:
        return [
            ChartPoint(point.time, point.time + step_ms, laeq, self._scope.get_level(point, "lamax"))
            for point in points
            if (laeq := self._scope.get_level(point, "laeq")) is not None
        ]


def _read_daily_levels(scope: Scope, settings: Settings) -> tuple[list[DailyLevels], DailyLevels | None]:
    """Return each day without its periods that leave the range, and the levels over all whole days."""
    hours = (*settings.periods.start_hours, settings.periods.start_hours[0] + 24)

    def is_in_range(day: date, first_index: int, last_index: int) -> bool:
        midnight = datetime(day.year, day.month, day.day, tzinfo=scope.zone)
        start, end = (
            (midnight + timedelta(hours=hours[i])).timestamp() * 1000 for i in (first_index, last_index)
        )
        return scope.start <= start and end <= scope.end

    first, last = (to_local_time(time_ms, scope.zone).date() for time_ms in (scope.start - DAY_MS, scope.end))
    days = []
    for day in scope.reader.daily(scope.sensor_id, first, last, exclude=scope.exclude):
        lday, levening, lnight = (
            level if is_in_range(day.date, index, index + 1) else None
            for index, level in enumerate((day.lday, day.levening, day.lnight))
        )
        lden = day.lden if is_in_range(day.date, 0, 3) else None
        if day.calibrated == scope.is_calibrated and (lday, levening, lnight) != (None, None, None):
            days.append(replace(day, lday=lday, levening=levening, lnight=lnight, lden=lden))
    dates = [first + timedelta(days=offset) for offset in range((last - first).days + 1)]
    if len(whole := [day for day in dates if is_in_range(day, 0, 3)]) < 2:
        return days, None
    total = scope.reader.compute_period_levels(scope.sensor_id, whole[0], whole[-1], exclude=scope.exclude)
    return days, total if total and total.calibrated == scope.is_calibrated else None


def _read_alerts(scope: Scope) -> list[Alert]:
    """Return the first alerts of rules without a period, whose episodes the limit tables do not show."""
    episodes = scope.reader.episodes(scope.sensor_id, scope.start, scope.end, newest_first=False)
    return list(islice((alert for alert in episodes if alert.kind != "limit"), MAX_TABLE_ROW_COUNT + 1))
