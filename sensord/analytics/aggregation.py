"""Interval sums as arrays, for vectorized aggregation of up to years of data by any grouping."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, repeat
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sensord.analytics.daily import STANDARD_START_HOURS, DailyLevels, HourLevels, compute_daily_levels
from sensord.analytics.energy import (
    FloatArray,
    IntArray,
    MeanLevels,
    aggregate_levels,
    compute_gain,
    compute_ratio,
    round_levels,
    sum_groups,
)
from sensord.analytics.sums import (
    CONDITIONS,
    LOW_WORD_MODULUS,
    PEAK_TIME_MODULUS,
    PEAK_ZERO_DB,
    IntervalSums,
    Thresholds,
    encode_peak,
)


@dataclass(frozen=True, slots=True)
class SeriesPoint:
    """One step of a time series. In a gap, the levels are None and the mappings are empty."""

    time: int
    covered_s: float
    laeq: float | None
    lamax: float | None
    laeq_dbfs: float | None
    lamax_dbfs: float | None
    tags: Mapping[str, float]  # The fraction of the assessed time in which each tag was present.
    probabilities: Mapping[str, float]  # Maxima. Empty for points computed from hourly summaries.
    simulated: bool
    calibrated_s: float = 0
    wind_s: float = 0
    rain_s: float = 0
    clipped_s: float = 0
    excluded_s: float = 0  # Not part of `covered_s`.
    lamax_at: int | None = None  # The recording time, to the second. Schema version 1 does not have it.
    lamax_dbfs_at: int | None = None


@dataclass(frozen=True, slots=True)
class SourceShare:
    """A tag's share of the noise. All sound counts during the tag's events, so shares overlap."""

    tag: str
    energy_share: float
    time_share: float
    level: float
    calibrated: bool


@dataclass(frozen=True)
class LevelArrays:
    """One row per interval, calibration and set of conditions that contains sound."""

    tags: tuple[str, ...]
    start: IntArray  # Unix milliseconds.
    utc_offset_ms: IntArray
    conditions: IntArray  # Bit sets of CONDITIONS.
    simulated: NDArray[np.bool_]
    calibration_db: FloatArray  # NaN if uncalibrated.
    lamax_dbfs: FloatArray  # NaN if the row is excluded.
    lamax_at: IntArray  # 0 if unknown.
    duration_ms: FloatArray
    excluded_ms: FloatArray
    energy: FloatArray
    present_ms: FloatArray  # This and the rest have shape (rows, tags).
    present_energy: FloatArray
    event_ms: FloatArray
    event_energy: FloatArray
    assessed_ms: FloatArray  # The time tagged by a model that has the tag.

    @classmethod
    def from_intervals(cls, intervals: Iterable[IntervalSums], thresholds: Thresholds) -> Self:
        """Build the arrays. Intervals are copied to flat lists and freed, to avoid garbage collection."""
        columns: defaultdict[str, int] = defaultdict(count().__next__)
        model_columns = {model: [columns[tag] for tag in tags] for model, tags in thresholds.items()}
        model_durations: defaultdict[str, dict[int, int]] = defaultdict(dict)
        row_values: list[float] = []
        tag_columns: list[int] = []
        tag_values: list[float] = []
        with_sound = (item for item in intervals if "sound" in item.sums)
        for row, (start, calibration, sums, conditions) in enumerate(with_sound):
            tags, offset_db = sums.get("tags", {}), math.nan if calibration is None else calibration
            if "peak" in sums:
                peak = sums["peak"]
            else:  # In schema version 1, a tag's events are its segments.
                peak, tags = encode_peak(sums["max"] / 100, 0), {tag: 2 * tags[tag] for tag in tags}
            row_values += (len(tags), start, sums.get("offset", 0), conditions, "simulated" in sums, peak)
            row_values += (offset_db, sums.get("excluded", 0), *sums["sound"])
            tag_columns += map(columns.__getitem__, tags)
            tag_values += chain.from_iterable(tags.values())
            for model, model_ms in sums["models"].items():
                model_durations[model][row] = model_ms
        table = np.array(row_values, float).reshape(-1, 11).T
        tag_counts, starts, offsets_s, condition_sets, simulated, peaks = table[:6].astype(np.int64)
        calibration_db, excluded_ms, duration_ms, low, high = table[6:]
        peak_levels, peak_times = np.divmod(peaks, PEAK_TIME_MODULUS)
        per_tag = np.zeros((6, len(starts), len(columns)))
        cells = np.repeat(np.arange(len(starts)), tag_counts), np.array(tag_columns, int)
        per_tag[:, *cells] = np.fromiter(tag_values, float).reshape(-1, 6).T
        assessed_ms = np.zeros_like(per_tag[0])
        for model, rows in model_durations.items():
            assessed_ms[np.ix_(list(rows), model_columns.get(model, []))] += np.c_[list(rows.values())]
        return cls(
            tags=tuple(columns),
            start=starts,
            utc_offset_ms=offsets_s * 1000,
            conditions=condition_sets,
            simulated=simulated > 0,
            calibration_db=calibration_db,
            lamax_dbfs=np.where(peaks, (peak_levels - PEAK_ZERO_DB) / 100, np.nan),
            lamax_at=(PEAK_TIME_MODULUS - 1 - peak_times) * 1000,
            duration_ms=duration_ms,
            excluded_ms=excluded_ms,
            energy=high * LOW_WORD_MODULUS + low,
            present_ms=per_tag[0],
            present_energy=per_tag[2] * LOW_WORD_MODULUS + per_tag[1],
            event_ms=per_tag[3],
            event_energy=per_tag[5] * LOW_WORD_MODULUS + per_tag[4],
            assessed_ms=assessed_ms,
        )

    def select_range(self, start_ms: int, end_ms: int) -> Self:
        """Return the rows that start in [start_ms, end_ms)."""
        return self._select_rows((start_ms <= self.start) & (self.start < end_ms))

    def select_v1_rows(self) -> Self:
        """Return the rows that schema version 1 stored, which have no quarters, events or conditions."""
        return self._select_rows(self.lamax_at == 0)

    def aggregate_sound(self, groups: IntArray, group_count: int) -> MeanLevels:
        """Return the energy means of all sound, with shape (group_count,)."""
        return aggregate_levels(self.energy, self.duration_ms, self._gain, groups, group_count)

    def aggregate_tags(self, groups: IntArray, group_count: int) -> MeanLevels:
        """Return the energy means of the segments with each tag, with shape (group_count, tags)."""
        return aggregate_levels(self.present_energy, self.present_ms, np.c_[self._gain], groups, group_count)

    def aggregate_events(self, groups: IntArray, group_count: int) -> MeanLevels:
        """Return the energy means of each tag's events, with shape (group_count, tags)."""
        return aggregate_levels(self.event_energy, self.event_ms, np.c_[self._gain], groups, group_count)

    def aggregate_groups(
        self, groups: IntArray, times: Sequence[int], *, with_tags: bool = True
    ) -> list[SeriesPoint]:
        """Return one point per time. `groups` gives each row's index into `times`."""
        size = len(times)
        means = self.aggregate_sound(groups, size)
        lamax, lamax_at = self._find_maxima(self.lamax_dbfs + self.calibration_db, groups, size)
        lamax_dbfs, lamax_dbfs_at = self._find_maxima(self.lamax_dbfs, groups, size)
        levels = map(round_levels, (means.laeq, lamax, means.laeq_dbfs, lamax_dbfs))
        shares = self._list_tag_shares(groups, size) if with_tags else repeat({})
        simulated = (sum_groups(self.simulated.astype(np.float64), groups, size) > 0).tolist()
        recorded_ms = self.duration_ms + self.excluded_ms
        condition_ms = (recorded_ms * (self.conditions >> bit & 1) for bit in range(len(CONDITIONS)))
        totals_ms = (sum_groups(values, groups, size) for values in (*condition_ms, self.excluded_ms))
        covered_s, *durations_s = (
            np.array([means.covered_ms, means.calibrated_ms, *totals_ms]) / 1000
        ).tolist()
        columns = (*levels, shares, repeat({}), simulated, *durations_s, lamax_at, lamax_dbfs_at)
        return list(map(SeriesPoint, times, covered_s, *columns))

    def compute_series(self, times: range) -> list[SeriesPoint]:
        """Return one point per step of `times`, which must cover the start of every row."""
        return self.aggregate_groups((self.start - times.start) // times.step, times)

    def list_points(self) -> list[SeriesPoint]:
        """Return one point without tags for each interval that has a row."""
        starts, groups = np.unique(self.start, return_inverse=True)
        return self.aggregate_groups(groups, starts.tolist(), with_tags=False)

    def list_hour_levels(self) -> list[HourLevels]:
        """Return each hour's levels, as input to the functions of `sensord.analytics.daily`."""
        starts, first_rows, groups = np.unique(self.start, return_index=True, return_inverse=True)
        means = self.aggregate_sound(groups, len(starts))
        durations_ms = (
            means.covered_ms,
            means.calibrated_ms,
            sum_groups(self.excluded_ms, groups, len(starts)),
        )
        times = starts.tolist(), self.utc_offset_ms[first_rows].tolist()
        levels = round_levels(means.laeq), round_levels(means.laeq_dbfs)
        return list(map(HourLevels, *times, *(np.array(durations_ms) / 1000).tolist(), *levels))

    def compute_daily_levels(self, start_hours: Sequence[int] = STANDARD_START_HOURS) -> list[DailyLevels]:
        """Return the levels of each day that has a row. The rows must be hours."""
        return compute_daily_levels(self.list_hour_levels(), start_hours)

    def sources(self, calibrated: bool | None = None) -> list[SourceShare]:
        """Return the tags that have events, in descending order of sound energy.

        If `calibrated`, only calibrated rows count, and levels are in dB SPL. That is the default if there
        are any. A tag's shares are relative to the time tagged by a model that has the tag.
        """
        is_calibrated = bool((self._gain * self.duration_ms).any()) if calibrated is None else calibrated
        rows = self._select_rows(self._gain > 0) if is_calibrated else self
        gain = np.c_[rows._gain] if is_calibrated else 1.0
        means = rows.aggregate_events(np.zeros_like(rows.start), 1)
        levels = round_levels((means.laeq if is_calibrated else means.laeq_dbfs)[0])
        energy = (rows.event_energy * gain).sum(0)
        assessed_energy = (rows.assessed_ms * np.c_[rows.energy / rows.duration_ms.clip(1)] * gain).sum(0)
        energy_shares = np.minimum(compute_ratio(energy, assessed_energy), 1).round(4).tolist()
        time_shares = compute_ratio(means.covered_ms[0], rows.assessed_ms.sum(0)).round(4).tolist()
        # Sorting by share would rank first a tag that only the last hour's model has.
        return [
            SourceShare(self.tags[index], energy_shares[index], time_shares[index], level, is_calibrated)
            for index in np.argsort(-energy, kind="stable").tolist()
            if (level := levels[index]) is not None and not math.isnan(time_shares[index])
        ]

    @property
    def _gain(self) -> FloatArray:
        return compute_gain(self.calibration_db)

    def _find_maxima(
        self, levels: FloatArray, groups: IntArray, group_count: int
    ) -> tuple[FloatArray, list[int | None]]:
        """Return each group's highest level, or NaN, and the earliest time at which it was reached."""
        maxima, times = np.full((2, group_count), np.nan)
        np.fmax.at(maxima, groups, levels)
        is_highest = levels == maxima[groups]
        np.fmin.at(times, groups[is_highest], self.lamax_at[is_highest].astype(np.float64))
        return maxima, [time or None for time in np.nan_to_num(times).astype(np.int64).tolist()]

    def _list_tag_shares(self, groups: IntArray, group_count: int) -> list[dict[str, float]]:
        totals_ms = (
            sum_groups(values, groups, group_count) for values in (self.present_ms, self.assessed_ms)
        )
        return [
            {tag: share for tag, share in zip(self.tags, row, strict=True) if not math.isnan(share)}
            for row in compute_ratio(*totals_ms).round(4).tolist()
        ]

    def _select_rows(self, mask: NDArray[np.bool_]) -> Self:
        arrays = {name: array[mask] for name, array in vars(self).items() if name != "tags"}
        return type(self)(self.tags, **arrays)
