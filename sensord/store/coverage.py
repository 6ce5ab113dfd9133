"""Predicts which part of an entry's time other entries have already contributed to the summaries.

An entry's sums are computed for the rest of its time. entry.lua compares the prediction with the stored
coverage, and on a mismatch writes nothing and returns the actual coverage. A wrong prediction therefore
costs one more round trip, and never changes a result.
"""

from collections.abc import Iterable

from sensord.analytics.intervals import clip_intervals, merge_intervals
from sensord.domain.entry import Entry
from sensord.domain.entry_details import Interval

MAX_INTERVAL_COUNT = 4


def has_exact_time(entry: Entry) -> bool:
    """Return whether the entry's position within its hour is known, so that it can overlap others."""
    return "time_unknown" not in entry.flags and "minute_unknown" not in entry.flags


class CoveragePredictor:
    """Caches each sensor's last covered intervals. A race between threads only causes a mismatch."""

    def __init__(self) -> None:
        self._intervals: dict[str, list[Interval]] = {}

    def claim_time(self, entry: Entry, reported: Iterable[Interval]) -> list[Interval]:
        """Return the covered part of the entry's time, which includes `reported`, and record the rest."""
        if not has_exact_time(entry):
            return []
        extent = entry.recorded_at, entry.recorded_at + entry.duration_ms
        known = self._intervals.get(entry.sensor_id, [])
        self._intervals[entry.sensor_id] = merge_intervals([*known[-MAX_INTERVAL_COUNT:], extent])
        return merge_intervals([*clip_intervals(known, *extent), *reported])

    def discard_sensor(self, sensor_id: str) -> None:
        """Drop the sensor's intervals, which may include entries that were not written."""
        self._intervals.pop(sensor_id, None)
