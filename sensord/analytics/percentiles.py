"""L10, L50 and L90, computed from the histograms of the hourly sums."""

from collections.abc import Sequence

import numpy as np

from sensord.analytics.energy import FloatArray
from sensord.analytics.sums import BINS_PER_DB, ZERO_DB_BIN, IntervalSums

HISTOGRAM_METHODS = {"fast": "fast", "levels": "segment"}  # By key of the sums.


def get_percentile_method(intervals: Sequence[IntervalSums]) -> str:
    """Return "fast", "segment", "mixed", or "" without sound."""
    methods = {method for item in intervals for key, method in HISTOGRAM_METHODS.items() if key in item.sums}
    return "mixed" if len(methods) > 1 else "".join(methods)


def compute_percentiles(groups: Sequence[Sequence[IntervalSums]]) -> tuple[FloatArray, FloatArray]:
    """Return L10, L50 and L90 in dB SPL and in dBFS, each with shape (3, groups) and NaN without sound."""
    bins: list[int] = []
    durations: list[int] = []
    histograms = []
    for index, group in enumerate(groups):
        for _, calibration_db, sums, _ in group:
            # A bin of `fast` is represented by its center. The bins of `levels` include the calibration.
            for key, shift_db in (("fast", 0.5 / BINS_PER_DB), ("levels", -(calibration_db or 0))):
                if histogram := sums.get(key):
                    bins += histogram
                    durations += histogram.values()
                    histograms.append((len(histogram), index, shift_db, calibration_db))
    table = np.array(histograms, float).reshape(-1, 4)  # None becomes NaN.
    group_indices, shifts_db, calibrations_db = np.repeat(table[:, 1:], table[:, 0].astype(int), axis=0).T
    levels_dbfs, durations_ms = (
        (np.fromiter(bins, float) - ZERO_DB_BIN) / BINS_PER_DB + shifts_db,
        np.fromiter(durations, float),
    )
    levels, levels_dbfs = (
        _find_percentiles(values, durations_ms, group_indices, len(groups))
        for values in (levels_dbfs + calibrations_db, levels_dbfs)
    )
    return levels, levels_dbfs


def _find_percentiles(
    levels: FloatArray, durations_ms: FloatArray, group_indices: FloatArray, group_count: int
) -> FloatArray:
    """A tie at exactly 10% or 90% of the time gives the more extreme level."""
    rows = np.flatnonzero(~np.isnan(levels) & (durations_ms > 0))
    rows = rows[np.argsort(group_indices[rows] * 1e4 + levels[rows])]
    totals_ms = np.bincount(group_indices[rows].astype(int), durations_ms[rows], group_count)
    cumulative_ms, starts_ms = np.cumsum(durations_ms[rows]), np.cumsum(totals_ms) - totals_ms
    indices = [
        np.searchsorted(cumulative_ms, starts_ms + totals_ms * 9 / 10, "right"),
        np.searchsorted(cumulative_ms, starts_ms + totals_ms / 2, "left"),
        np.searchsorted(cumulative_ms, starts_ms + totals_ms / 10, "left"),
    ]
    return np.where(totals_ms > 0, np.append(levels[rows], np.nan)[np.array(indices)], np.nan)
