"""Level limits: when a rule applies, its assessment periods, and whether a period exceeds the limit.

Limit alerts, the dashboard and the report share these functions. Times are Unix milliseconds.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from itertools import groupby
from typing import NamedTuple

from sensord.analytics.aggregation import SeriesPoint
from sensord.analytics.energy import compute_energy, compute_mean_level
from sensord.domain.timezones import HOUR_MS, to_local_time
from sensord.settings.alert_rules import Rule

Span = tuple[int, int]  # Start and end.


class LimitSpan(NamedTuple):
    """A continuous interval in which a rule limits `quantity` to `limit`, in `unit`."""

    rule: str
    start: int
    end: int
    limit: float
    unit: str
    period_s: int | None
    quantity: str


@dataclass(frozen=True, slots=True)
class PeriodLevel:
    """One assessment period of a limit rule. `covered_s` is the audio that has a level in the rule's unit."""

    start: int
    end: int
    covered_s: float
    laeq: float | None = None
    laeq_dbfs: float | None = None
    lamax: float | None = None
    lamax_dbfs: float | None = None

    @property
    def coverage(self) -> float:
        return 1000 * self.covered_s / (self.end - self.start)


class Assessment(NamedTuple):
    """`level` is None if the period has too little audio for a result."""

    level: float | None
    is_exceeded: bool = False
    is_lower_bound: bool = False


def list_limit_spans(
    rules: Iterable[Rule], sensor_id: str, start: int, end: int, zone: tzinfo
) -> list[LimitSpan]:
    """Return the intervals of [start, end) in which each level rule without a tag applies to the sensor."""
    return [
        LimitSpan(rule.name, first, last, rule.limit, rule.unit, rule.period_s, rule.level)
        for rule in rules
        if rule.limit is not None and rule.tag is None and rule.is_applicable_to(sensor_id)
        for first, last in _iter_active_spans(rule, start, end, zone)
    ]


def find_period(rule: Rule, time_ms: int, zone: tzinfo) -> Span | None:
    """Return the limit rule's period that contains `time_ms`, or None outside the rule's schedule."""
    step_ms = rule.step_s * 1000
    start = end = time_ms - time_ms % step_ms
    if (key := _get_period_key(rule, start, zone)) is None:
        return None
    while _get_period_key(rule, start - step_ms, zone) == key:
        start -= step_ms
    while _get_period_key(rule, end, zone) == key:
        end += step_ms
    return start, end


def iter_periods(rule: Rule, start: int, end: int, zone: tzinfo) -> Iterator[Span]:
    """Yield the limit rule's periods that overlap [start, end), in order."""
    time_ms = start - start % (rule.step_s * 1000)
    while time_ms < end:
        if period := find_period(rule, time_ms, zone):
            yield period
        time_ms = period[1] if period else time_ms + rule.step_s * 1000


def measure_period(rule: Rule, period: Span, points: Sequence[SeriesPoint]) -> PeriodLevel:
    """Combine the period's points, which have a step of `rule.step_s`."""
    spl = [(point.laeq, point.calibrated_s) for point in points if point.laeq is not None]
    dbfs = [(point.laeq_dbfs, point.covered_s) for point in points if point.laeq_dbfs is not None]
    return PeriodLevel(
        *period,
        covered_s=round(sum(duration_s for _, duration_s in (spl if rule.unit == "dB" else dbfs)), 3),
        laeq=_compute_energy_mean(spl),
        laeq_dbfs=_compute_energy_mean(dbfs),
        lamax=find_max(point.lamax for point in points),
        lamax_dbfs=find_max(point.lamax_dbfs for point in points),
    )


def assess_period(rule: Rule, period: PeriodLevel, *, is_complete: bool = True) -> Assessment:
    """Compare the period's LAeq with the rule's limit, at the 0.1 dB resolution at which it is shown.

    A period that is incomplete or under `rule.min_coverage` has a result only if it would exceed the limit
    with silence in place of the missing audio. Its level is then that lower bound.
    """
    level = period.laeq if rule.unit == "dB" else period.laeq_dbfs
    if level is None or rule.limit is None or not period.covered_s:
        return Assessment(None)
    if is_complete and period.coverage >= rule.min_coverage:
        return Assessment(level, round(level, 1) > rule.limit)
    lower_bound = round(level + 10 * math.log10(min(period.coverage, 1)), 2)
    return Assessment(lower_bound, True, True) if round(lower_bound, 1) > rule.limit else Assessment(None)


def find_max(values: Iterable[float | None]) -> float | None:
    """Return the maximum of the values that are not None, or None if there is none."""
    return max((value for value in values if value is not None), default=None)


def _compute_energy_mean(levels: Sequence[tuple[float, float]]) -> float | None:
    if not (duration_s := sum(duration_s for _, duration_s in levels)):
        return None
    if len(levels) == 1:
        return levels[0][0]
    return round(float(compute_mean_level(sum(compute_energy(*item) for item in levels), duration_s)), 2)


def _get_period_key(rule: Rule, time_ms: int, zone: tzinfo) -> object:
    local_time = to_local_time(time_ms, zone)
    if (start_minute := rule.get_period_start_minute(local_time)) is None:
        return None
    # When clocks go back, the repeated hour has its own short periods, but lengthens a long one.
    return start_minute, local_time.utcoffset() if (rule.period_s or 0) * 1000 <= HOUR_MS else None


def _iter_active_spans(rule: Rule, start: int, end: int, zone: tzinfo) -> Iterator[Span]:
    if not rule.has_schedule:
        yield start, end
        return
    step_ms = rule.schedule_step_s * 1000
    times = range(start - start % step_ms, end, step_ms)
    for is_active, group in groupby(times, lambda time_ms: rule.is_active_at(to_local_time(time_ms, zone))):
        if is_active and (steps := list(group)):
            yield max(start, steps[0]), min(end, steps[-1] + step_ms)
