"""The sound energy and maximum of any part of a segment."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sensord.analytics.energy import compute_energy
from sensord.analytics.intervals import clip_intervals, subtract_intervals, sum_lengths
from sensord.domain.entry import Entry
from sensord.domain.entry_details import EntryDetails, Interval
from sensord.domain.measurement import LEVEL_STEP_S, TagSpan

STEP_MS = round(LEVEL_STEP_S * 1000)
NO_DETAILS = EntryDetails()


class Sound(NamedTuple):
    """A measured part of a segment. Times are Unix milliseconds, and `duration_ms` excludes its gaps."""

    start_ms: int
    end_ms: int
    duration_ms: int
    energy: float
    lamax_dbfs: float
    lamax_at_ms: int


class SegmentMeter:
    """Measures parts of one entry, without its dropouts.

    The levels of a part come from the levels over time. An entry without them is assumed to be steady.
    """

    def __init__(self, entry: Entry) -> None:
        self._entry, self._details, origin = entry, entry.details or NO_DETAILS, entry.recorded_at
        self._live: Sequence[Interval] = [(origin, origin + entry.duration_ms)]
        if dropouts := [(origin + start, origin + end) for start, end in self._details.dropouts_ms]:
            self._live = subtract_intervals(self._live, dropouts)
        self.live_ms = sum_lengths(self._live)

    def measure_sound(self, intervals: Sequence[Interval]) -> Sound | None:
        """Return all sound within the sorted `intervals`, or None if there is none."""
        return self._measure(self._live, intervals, self._entry.laeq_dbfs, self._entry.lamax_dbfs)

    def measure_spans(self, intervals: Sequence[Interval]) -> Iterator[tuple[TagSpan, Sound]]:
        """Yield each span's sound within `intervals`. Without spans, a present tag spans the segment."""
        entry = self._entry
        spans = self._details.spans or [
            TagSpan(tag, 0, entry.duration, entry.tags[tag], entry.laeq_dbfs, entry.lamax_dbfs)
            for tag in entry.present
        ]
        for span in spans:
            bounds = entry.recorded_at + round(span.start * 1000), entry.recorded_at + round(span.end * 1000)
            whole = clip_intervals(self._live, *bounds)
            if sound := self._measure(whole, intervals, span.laeq_dbfs, span.lamax_dbfs):
                yield span, sound

    def _measure(
        self, whole: Sequence[Interval], intervals: Sequence[Interval], laeq_dbfs: float, lamax_dbfs: float
    ) -> Sound | None:
        """Measure the part of `whole`, which has the given levels, that is within `intervals`."""
        parts = [part for interval in intervals for part in clip_intervals(whole, *interval)]
        if not parts:
            return None
        start_ms, end_ms, duration_ms = parts[0][0], parts[-1][1], sum_lengths(parts)
        if parts != whole and (steps := list(self._iter_steps(parts))):
            energy = sum(compute_energy(laeq, step_ms) for _, step_ms, laeq, _ in steps)
            lamax_at_ms, _, _, lamax_dbfs = max(steps, key=lambda step: step[3])
            return Sound(start_ms, end_ms, duration_ms, energy, lamax_dbfs, lamax_at_ms)
        lamax_at_ms, maxima = start_ms, self._details.step_lamax_dbfs
        if lamax_dbfs in maxima:
            lamax_at_ms = max(start_ms, self._entry.recorded_at + STEP_MS * maxima.index(lamax_dbfs))
        energy = compute_energy(laeq_dbfs, duration_ms)
        return Sound(start_ms, end_ms, duration_ms, energy, lamax_dbfs, lamax_at_ms)

    def _iter_steps(self, parts: Sequence[Interval]) -> Iterator[tuple[int, int, float, float]]:
        """Yield the start, duration, LAeq and LAFmax of each step's intersection with each part."""
        means, maxima = self._details.step_laeq_dbfs, self._details.step_lamax_dbfs
        for start_ms, end_ms in parts if means else ():
            while start_ms < end_ms:
                index, elapsed_ms = divmod(start_ms - self._entry.recorded_at, STEP_MS)
                index, step_ms = min(index, len(means) - 1), min(STEP_MS - elapsed_ms, end_ms - start_ms)
                if (laeq := means[index]) is not None and (lamax := maxima[index]) is not None:
                    yield start_ms, step_ms, laeq, lamax
                start_ms += step_ms
