"""Assesses the stored levels against the limit rules, with the functions that limit alerts use."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from sensord.analytics.aggregation import LevelArrays, SeriesPoint
from sensord.analytics.limits import (
    Assessment,
    PeriodLevel,
    Span,
    assess_period,
    find_max,
    iter_periods,
    measure_period,
)
from sensord.analytics.sums import CONDITIONS
from sensord.domain.timezones import DAY_MS, HOUR_MS, get_hour_start_ms
from sensord.export.report.scope import Scope
from sensord.settings.alert_rules import QUARTER_HOUR_S, Rule


@dataclass(frozen=True)
class Exceedance:
    """A run of consecutive periods above a limit. `level` is the highest period's LAeq."""

    rule: Rule
    start: int
    end: int
    periods: Sequence[tuple[PeriodLevel, Assessment]]
    level: float
    is_lower_bound: bool
    lamax: float | None
    conditions_s: Mapping[str, float]  # The time with wind, rain or clipping that was not excluded.

    @property
    def excess_db(self) -> float:
        return self.level - (self.rule.limit or 0)


@dataclass(frozen=True)
class LimitResult:
    """Counts the periods that lie entirely within the range, from `start` on."""

    rule: Rule
    start: int  # Later than the range's start if the rule's periods need entries that have expired.
    period_count: int
    assessed_count: int
    highest_level: float | None
    median_compliant_level: float | None  # Of the assessed periods that are within the limit.
    exceedances: Sequence[Exceedance]

    @property
    def exceeded_count(self) -> int:
        return sum(len(exceedance.periods) for exceedance in self.exceedances)

    @property
    def exceeded_s(self) -> float:
        return sum(exceedance.end - exceedance.start for exceedance in self.exceedances) / 1000


def assess_limit(
    scope: Scope, rule: Rule, quarters: Sequence[SeriesPoint], hours: LevelArrays
) -> LimitResult:
    """Assess one rule that has `period_s`. `quarters` and `hours` are those of the range that have audio."""
    spans = list(iter_periods(rule, scope.start, scope.end, scope.zone))
    if rule.step_s < QUARTER_HOUR_S:
        start, points = _read_entry_points(scope, (scope.start, scope.end), rule.step_s)
    elif all(get_hour_start_ms(edge, scope.zone) == edge for span in spans for edge in span):
        start, points = scope.start, hours.list_points()
    else:
        start, points = scope.start, [*quarters, *_read_v1_quarters(scope, hours)]
    points_by_time = {point.time: point for point in points}
    runs: list[list[tuple[PeriodLevel, Assessment]]] = []
    levels, compliant_levels = [], []
    for span in spans:
        if start <= span[0] and span[1] <= scope.end:
            times = range(*span, rule.step_s * 1000)
            period = measure_period(rule, span, [points_by_time[t] for t in times if t in points_by_time])
            levels.append((assessment := assess_period(rule, period)).level)
            if assessment.is_exceeded:
                if not runs or runs[-1][-1][0].end != period.start:
                    runs.append([])
                runs[-1].append((period, assessment))
            elif assessment.level is not None:
                compliant_levels.append(assessment.level)
    exceedances = [_summarize_run(scope, rule, run, points_by_time) for run in runs]
    return LimitResult(
        rule,
        start,
        len(levels),
        len(levels) - levels.count(None),
        find_max(levels),
        median(compliant_levels) if compliant_levels else None,
        exceedances,
    )


def _summarize_run(
    scope: Scope, rule: Rule, run: Sequence[tuple[PeriodLevel, Assessment]], points: Mapping[int, SeriesPoint]
) -> Exceedance:
    highest = max((assessment for _, assessment in run), key=lambda assessment: assessment.level or 0)
    lamax = find_max(period.lamax if rule.unit == "dB" else period.lamax_dbfs for period, _ in run)
    start, end = run[0][0].start, run[-1][0].end
    run_points = list(filter(None, map(points.get, range(start, end, rule.step_s * 1000))))
    totals_s = {name: sum(getattr(point, f"{name}_s") for point in run_points) for name in CONDITIONS}
    conditions_s = {
        name: total_s for name, total_s in totals_s.items() if total_s and name not in scope.exclude
    }
    return Exceedance(rule, start, end, run, highest.level or 0, highest.is_lower_bound, lamax, conditions_s)


def _read_v1_quarters(scope: Scope, hours: LevelArrays) -> list[SeriesPoint]:
    """Schema version 1 stored no quarters, so compute them from the entries that have not expired."""
    if not (starts := hours.select_v1_rows().start.tolist()):
        return []
    return _read_entry_points(scope, (starts[0], starts[-1] + HOUR_MS), QUARTER_HOUR_S)[1]


def _read_entry_points(scope: Scope, bounds: Span, step_s: int) -> tuple[int, list[SeriesPoint]]:
    """Return the start of the part of `bounds` that still has entries, and its points."""
    first_entry, end = next(scope.reader.entries(scope.sensor_id, *bounds), None), bounds[1]
    start = (
        end if first_entry is None else first_entry.recorded_at - first_entry.recorded_at % (step_s * 1000)
    )

    def iter_points() -> Iterator[SeriesPoint]:
        for day_start in range(start, end, DAY_MS):
            day_end = min(day_start + DAY_MS, end)
            yield from scope.reader.series(scope.sensor_id, day_start, day_end, step_s, exclude=scope.exclude)

    return start, [point for point in iter_points() if point.covered_s]
