"""Summaries of hours or of longer ranges, computed from the sums that Redis stores."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import numpy as np

from sensord.analytics.aggregation import LevelArrays
from sensord.analytics.energy import IntArray, aggregate_levels, compute_gain, round_levels
from sensord.analytics.percentiles import compute_percentiles, get_percentile_method
from sensord.analytics.sums import LOW_WORD_MODULUS, IntervalSums, Thresholds, add_sums


@dataclass(slots=True)  # Not frozen, which triples the construction time of a year's 100,000 instances.
class TagPresence:
    """The duration and level of all sound in the segments that have a tag, and in its events."""

    present_s: float
    laeq: float | None
    laeq_dbfs: float
    event_s: float
    event_laeq: float | None
    event_laeq_dbfs: float | None


@dataclass(frozen=True, slots=True)
class HourlySummary:
    """One local hour of a sensor. Levels in dB SPL cover `calibrated_s`, and levels in dBFS `covered_s`."""

    sensor_id: str
    start: int
    utc_offset_s: int
    segments: int
    covered_s: float
    silent_s: float
    dropout_s: float
    calibrated_s: float
    wind_s: float
    rain_s: float
    clipped_s: float
    excluded_s: float  # Not part of `covered_s`.
    laeq: float | None
    lamax: float | None
    l10: float | None
    l50: float | None
    l90: float | None
    laeq_dbfs: float | None
    lamax_dbfs: float | None
    l10_dbfs: float | None
    l50_dbfs: float | None
    l90_dbfs: float | None
    percentile_method: str
    calibrations_db: tuple[float, ...]
    models: tuple[str, ...]
    simulated: bool
    tags: Mapping[str, TagPresence]  # Only the tags that were present.
    assessed_s: Mapping[str, float]  # The time tagged by a model that has the tag.
    # These cover the time with `extended_levels`. The bands are the first of THIRD_OCTAVE_CENTERS_HZ.
    lceq: float | None = None
    lcpeak: float | None = None
    third_octaves: tuple[float | None, ...] = ()
    lceq_dbfs: float | None = None
    lcpeak_dbfs: float | None = None
    third_octaves_dbfs: tuple[float | None, ...] = ()


def summarize_hours(
    sensor_id: str, intervals: Sequence[IntervalSums], thresholds: Thresholds
) -> Iterator[HourlySummary]:
    """Yield one summary per hour. `intervals` is sorted by time."""
    hours = [list(group) for _, group in groupby(intervals, lambda item: item.start_ms)]
    return summarize_groups(sensor_id, hours, thresholds)


def summarize_groups(
    sensor_id: str, groups: Sequence[Sequence[IntervalSums]], thresholds: Thresholds
) -> Iterator[HourlySummary]:
    """Yield one summary per group. The groups are not empty, and all intervals are sorted by time."""
    starts_ms = [group[0].start_ms for group in groups]
    arrays = LevelArrays.from_intervals(chain.from_iterable(groups), thresholds)
    indices = np.searchsorted(starts_ms, arrays.start, "right") - 1
    points = arrays.aggregate_groups(indices, starts_ms, with_tags=False)
    presences = _list_tag_presences(arrays, indices, len(groups))
    percentiles = zip(*map(round_levels, np.vstack(compute_percentiles(groups))), strict=True)
    for group, point, tags, levels in zip(groups, points, presences, percentiles, strict=True):
        l10, l50, l90, l10_dbfs, l50_dbfs, l90_dbfs = levels
        model_ms: dict[str, int] = {}
        for item in group:
            add_sums(model_ms, item.sums["models"])
        calibrations_db = (item.calibration_db for item in group if "sound" in item.sums)
        yield HourlySummary(
            sensor_id=sensor_id,
            start=point.time,
            utc_offset_s=group[0].sums["offset"],
            segments=sum(item.sums["segments"] for item in group),
            covered_s=point.covered_s,
            silent_s=sum(item.sums.get("silent", 0) for item in group) / 1000,
            dropout_s=sum(item.sums.get("dropout", 0) for item in group) / 1000,
            calibrated_s=point.calibrated_s,
            wind_s=point.wind_s,
            rain_s=point.rain_s,
            clipped_s=point.clipped_s,
            excluded_s=point.excluded_s,
            laeq=point.laeq,
            lamax=point.lamax,
            l10=l10,
            l50=l50,
            l90=l90,
            laeq_dbfs=point.laeq_dbfs,
            lamax_dbfs=point.lamax_dbfs,
            l10_dbfs=l10_dbfs,
            l50_dbfs=l50_dbfs,
            l90_dbfs=l90_dbfs,
            percentile_method=get_percentile_method(group),
            calibrations_db=tuple(dict.fromkeys(value for value in calibrations_db if value is not None)),
            models=tuple(sorted(model_ms)),
            simulated=any("simulated" in item.sums for item in group),
            tags=tags,
            assessed_s=_compute_assessed_s(model_ms, thresholds),
            **_compute_extended_levels([item for item in group if "bands" in item.sums]),
        )


def _compute_assessed_s(model_ms: Mapping[str, int], thresholds: Thresholds) -> dict[str, float]:
    assessed_s: dict[str, float] = {}
    for model, duration_ms in sorted(model_ms.items()):
        tags = dict.fromkeys(thresholds.get(model, ()), duration_ms / 1000)
        assessed_s |= tags | {tag: round(assessed_s[tag] + tags[tag], 3) for tag in assessed_s if tag in tags}
    return assessed_s


def _list_tag_presences(arrays: LevelArrays, indices: IntArray, count: int) -> list[dict[str, TagPresence]]:
    presences: list[dict[str, TagPresence]] = [{} for _ in range(count)]
    segments, events = arrays.aggregate_tags(indices, count), arrays.aggregate_events(indices, count)
    cells = group_indices, tag_indices = np.nonzero(segments.covered_ms)
    columns: list[list[Any]] = []
    for means in (segments, events):
        levels = round_levels(means.laeq[cells]), round_levels(means.laeq_dbfs[cells])
        columns += (means.covered_ms[cells] / 1000).tolist(), *levels
    values = map(TagPresence, *columns)
    for index, tag_index, value in zip(group_indices.tolist(), tag_indices.tolist(), values, strict=True):
        presences[index][arrays.tags[tag_index]] = value
    return presences


def _compute_extended_levels(intervals: Sequence[IntervalSums]) -> dict[str, Any]:
    if not intervals:
        return {}
    bands = ["C", *map(str, range(max(len(item.sums["bands"]) for item in intervals) - 1))]
    triples = [[item.sums["bands"].get(band, (0, 0, 0)) for band in bands] for item in intervals]
    duration_ms, low, high = np.moveaxis(np.array(triples, float), -1, 0)
    calibrations_db = np.array([item.calibration_db for item in intervals], float)
    energy, gain = high * LOW_WORD_MODULUS + low, np.c_[compute_gain(calibrations_db)]
    means = aggregate_levels(energy, duration_ms, gain, np.zeros(len(intervals), np.int64), 1)
    peaks_dbfs = np.array([item.sums["lcpeak"]["max"] / 100 for item in intervals])
    lcpeak, lcpeak_dbfs = round_levels(np.fmax.reduce([peaks_dbfs + calibrations_db, peaks_dbfs], axis=1))
    (lceq, *levels), (lceq_dbfs, *levels_dbfs) = round_levels(means.laeq[0]), round_levels(means.laeq_dbfs[0])
    return {
        "lceq": lceq,
        "lcpeak": lcpeak,
        "third_octaves": () if lceq is None else tuple(levels),
        "lceq_dbfs": lceq_dbfs,
        "lcpeak_dbfs": lcpeak_dbfs,
        "third_octaves_dbfs": tuple(levels_dbfs),
    }
