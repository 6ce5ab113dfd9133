"""Time series at steps that are not whole hours, computed from entries or from quarter-hour sums."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from sensord.analytics.aggregation import LevelArrays, SeriesPoint
from sensord.analytics.sound import SegmentMeter
from sensord.analytics.sums import (
    IntervalSums,
    Sums,
    Thresholds,
    add_sums,
    compute_sums,
    exclude_conditions,
    get_conditions,
)
from sensord.domain.entry import Entry
from sensord.domain.timezones import QUARTER_MS


def aggregate_entries(
    entries: Iterable[Entry], times: range, thresholds: Thresholds, excluded_conditions: int = 0
) -> list[SeriesPoint]:
    """Return one point per step of `times`. Where the sorted `entries` overlap, only the first counts."""
    step_sums: defaultdict[tuple[int, float | None, int], Sums] = defaultdict(dict)
    max_probabilities: defaultdict[int, dict[str, float]] = defaultdict(dict)
    counted_until_ms = times.start
    for entry in entries:
        start_ms = max(entry.recorded_at, counted_until_ms)
        end_ms = min(entry.recorded_at + entry.duration_ms, times.stop)
        if not entry.counts_in_levels or "minute_unknown" in entry.flags or start_ms >= end_ms:
            continue
        counted_until_ms, meter, conditions = end_ms, SegmentMeter(entry), get_conditions(entry)
        for step_ms in range(start_ms - (start_ms - times.start) % times.step, end_ms, times.step):
            if sound := meter.measure_sound([(max(start_ms, step_ms), min(end_ms, step_ms + times.step))]):
                sums = compute_sums(entry, sound.duration_ms, sound)
                add_sums(step_sums[step_ms, entry.calibration_db, conditions], sums)
            if sound and not conditions & excluded_conditions:
                maxima = max_probabilities[step_ms]
                maxima |= {tag: value for tag, value in entry.tags.items() if value > maxima.get(tag, -1)}
    intervals = (
        exclude_conditions(IntervalSums(step_ms, calibration_db, sums, conditions), excluded_conditions)
        for (step_ms, calibration_db, conditions), sums in step_sums.items()
    )
    points = LevelArrays.from_intervals(intervals, thresholds).compute_series(times)
    return [replace(point, probabilities=max_probabilities[point.time]) for point in points]


def split_into_quarters(hours: Iterable[IntervalSums]) -> Iterator[IntervalSums]:
    """Yield the sums of each quarter of `hours`, which include their distributions."""
    for start_ms, calibration_db, sums, conditions in hours:
        shared: Sums = {key: sums[key] for key in ("offset", "simulated") if key in sums} | {"models": {}}
        for index, quarter in sums.get("quarters", {}).items():
            yield IntervalSums(
                start_ms + int(index) * QUARTER_MS, calibration_db, quarter | shared, conditions
            )


def combine_series(
    from_quarters: Iterable[SeriesPoint], from_entries: Iterable[SeriesPoint]
) -> list[SeriesPoint]:
    """Return the quarters' levels with the entries' tags. Schema version 1 has no quarters, only entries."""
    return [
        replace(stored, tags=point.tags, probabilities=point.probabilities)
        if stored.covered_s + stored.excluded_s >= point.covered_s + point.excluded_s
        else point
        for stored, point in zip(from_quarters, from_entries, strict=True)
    ]
