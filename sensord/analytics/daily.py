"""Lday, Levening, Lnight and Lden, as defined by Directive 2002/49/EC, for a day or a range of days."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sensord.analytics.energy import compute_energy, compute_mean_level, round_levels
from sensord.domain.timezones import DAY_MS, HOUR_MS

STANDARD_START_HOURS = (7, 19, 23)  # Of the day, the evening and the night, in local time.
PENALTIES_DB = (0, 5, 10)
MIN_HOUR_FRACTION = 0.5  # A period has a level only if this fraction of its hours has any audio.
EPOCH_DATE = date(1970, 1, 1)


class HourLevels(NamedTuple):
    """The part of an hourly summary that daily levels are computed from."""

    start_ms: int
    utc_offset_ms: int
    covered_s: float
    calibrated_s: float
    excluded_s: float
    laeq: float | None
    laeq_dbfs: float | None

    @property
    def local_ms(self) -> int:
        """The start as milliseconds since 1970-01-01T00:00 on the local clock."""
        return self.start_ms + self.utc_offset_ms


@dataclass(frozen=True, slots=True)
class DailyLevels:
    """Days and their following nights, from `date` on. Levels are in dB SPL if `calibrated`, else in dBFS."""

    date: date
    calibrated: bool
    lday: float | None
    levening: float | None
    lnight: float | None
    lden: float | None  # None unless all three periods have a level.
    coverage: float
    day_coverage: float
    evening_coverage: float
    night_coverage: float
    start: int  # The start of the first day and the end of the last night, in Unix milliseconds.
    end: int
    utc_offset_s: int  # At `start`.
    excluded_s: float


def compute_daily_levels(
    hours: Iterable[HourLevels], start_hours: Sequence[int] = STANDARD_START_HOURS
) -> list[DailyLevels]:
    """Return the levels of each day that has data, in order. Each hour is placed by its own UTC offset."""
    days = _group_by_day(hours, start_hours)
    return [_compute_levels({day: days[day]}, day, day, start_hours) for day in sorted(days)]


def compute_range_levels(
    hours: Iterable[HourLevels], first: date, last: date, start_hours: Sequence[int] = STANDARD_START_HOURS
) -> DailyLevels | None:
    """Return the levels over all days from `first` to `last`, inclusive, or None without data."""
    first_day, last_day = (first - EPOCH_DATE).days, (last - EPOCH_DATE).days
    days = {
        day: rows for day, rows in _group_by_day(hours, start_hours).items() if first_day <= day <= last_day
    }
    return _compute_levels(days, first_day, last_day, start_hours) if days else None


def _group_by_day(hours: Iterable[HourLevels], start_hours: Sequence[int]) -> dict[int, list[HourLevels]]:
    days = defaultdict(list)
    for hour in hours:
        days[(hour.local_ms - start_hours[0] * HOUR_MS) // DAY_MS].append(hour)
    return days


def _compute_levels(
    days: dict[int, list[HourLevels]], first_day: int, last_day: int, start_hours: Sequence[int]
) -> DailyLevels:
    boundary_hours = (*start_hours, start_hours[0] + 24)
    weights = [end - start for start, end in pairwise(boundary_hours)]  # Nominal, also at a DST transition.
    # If any time is calibrated, the uncalibrated time counts as a gap.
    is_calibrated = any(hour.calibrated_s for hours in days.values() for hour in hours)
    periods: list[list[tuple[float, float]]] = [[], [], []]
    lengths_s = [(last_day - first_day + 1) * weight * 3600.0 for weight in weights]
    for day, hours in days.items():
        boundaries_ms = [day * DAY_MS + hour * HOUR_MS for hour in boundary_hours]
        offsets_ms = [_find_utc_offset_ms(hours, local_ms) for local_ms in boundaries_ms]
        for index in range(len(periods)):
            lengths_s[index] += (offsets_ms[index] - offsets_ms[index + 1]) / 1000
        for hour in hours:
            level, duration_s = (
                (hour.laeq, hour.calibrated_s) if is_calibrated else (hour.laeq_dbfs, hour.covered_s)
            )
            if level is not None:
                local_ms = hour.local_ms
                index = (local_ms >= boundaries_ms[1]) + (local_ms >= boundaries_ms[2])
                periods[index].append((level, duration_s))
    levels, covered_s = [], []
    lengths_s = [max(length_s, 3600) for length_s in lengths_s]
    for period, length_s in zip(periods, lengths_s, strict=True):
        is_representative = len(period) * 3600 >= MIN_HOUR_FRACTION * length_s
        levels.append(_average_levels(period) if is_representative else np.nan)
        # In schema version 1, overlapping segments can add up to more than 3600 s in an hour.
        covered_s.append(min(length_s, sum(min(duration_s, 3600) for _, duration_s in period)))
    levels.append(_average_levels(list(zip(np.add(levels, PENALTIES_DB), weights, strict=True))))
    lday, levening, lnight, lden = round_levels(np.array(levels))
    day_coverage, evening_coverage, night_coverage = np.divide(covered_s, lengths_s).round(4).tolist()
    start_ms, end_ms = (day * DAY_MS + start_hours[0] * HOUR_MS for day in (first_day, last_day + 1))
    start_offset_ms = _find_utc_offset_ms(days[min(days)], start_ms)
    return DailyLevels(
        date=EPOCH_DATE + timedelta(days=first_day),
        calibrated=is_calibrated,
        lday=lday,
        levening=levening,
        lnight=lnight,
        lden=lden,
        coverage=round(sum(covered_s) / sum(lengths_s), 4),
        day_coverage=day_coverage,
        evening_coverage=evening_coverage,
        night_coverage=night_coverage,
        start=start_ms - start_offset_ms,
        end=end_ms - _find_utc_offset_ms(days[max(days)], end_ms),
        utc_offset_s=start_offset_ms // 1000,
        excluded_s=round(sum(hour.excluded_s for hours in days.values() for hour in hours), 3),
    )


def _find_utc_offset_ms(hours: Sequence[HourLevels], local_ms: int) -> int:
    """Return the UTC offset of the hour that is nearest to a local time. `hours` is sorted by time."""
    if hours[0].utc_offset_ms == hours[-1].utc_offset_ms:
        return hours[0].utc_offset_ms
    return min(hours, key=lambda hour: abs(hour.local_ms - local_ms)).utc_offset_ms


def _average_levels(weighted_levels: Sequence[tuple[float, float]]) -> float:
    """Return the energy mean of (level, weight) pairs, which is NaN if any level is."""
    energy = sum(compute_energy(level, weight) for level, weight in weighted_levels)
    return float(compute_mean_level(energy, sum(weight for _, weight in weighted_levels)))
