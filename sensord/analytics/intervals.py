"""Set operations on half-open intervals of milliseconds. Results are sorted and disjoint."""

from collections.abc import Iterable

from sensord.domain.entry_details import Interval


def merge_intervals(intervals: Iterable[Interval]) -> list[Interval]:
    """Return the union of intervals in any order."""
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged


def clip_intervals(intervals: Iterable[Interval], start: int, end: int) -> list[Interval]:
    """Return the parts of `intervals` within [start, end)."""
    return [(max(first, start), min(last, end)) for first, last in intervals if first < end and start < last]


def subtract_intervals(intervals: Iterable[Interval], removed: Iterable[Interval]) -> list[Interval]:
    """Return the parts of `intervals` outside `removed`, which may be in any order."""
    remainder, holes = [], merge_intervals(removed)
    for start, end in intervals:
        for hole_start, hole_end in clip_intervals(holes, start, end):
            if start < hole_start:
                remainder.append((start, hole_start))
            start = hole_end
        if start < end:
            remainder.append((start, end))
    return remainder


def sum_lengths(intervals: Iterable[Interval]) -> int:
    """Return the total length of disjoint intervals."""
    return sum([end - start for start, end in intervals])
