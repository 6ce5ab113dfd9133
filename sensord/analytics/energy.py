"""The energy mean, from which every equivalent level (LAeq, Lden) is computed."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

ENERGY_UNIT_DB = -160  # One unit of energy is one millisecond at this level.

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]


class MeanLevels(NamedTuple):
    """Energy means by group. `laeq` covers `calibrated_ms`, and `laeq_dbfs` covers `covered_ms`."""

    covered_ms: FloatArray
    calibrated_ms: FloatArray
    laeq: FloatArray
    laeq_dbfs: FloatArray


def compute_energy(level_db: float, duration_ms: float) -> float:
    """Return the energy of a constant level over a duration."""
    return duration_ms * 10 ** ((level_db - ENERGY_UNIT_DB) / 10)


def compute_mean_level(energy: ArrayLike, duration_ms: ArrayLike) -> FloatArray:
    """Return the equivalent level in dB, which is NaN where `duration_ms` is 0."""
    return np.asarray(10 * np.log10(compute_ratio(energy, duration_ms)) + ENERGY_UNIT_DB)


def compute_gain(calibration_db: FloatArray) -> FloatArray:
    """Return the linear factors from dBFS to dB SPL, with 0 for NaN, which means uncalibrated."""
    return np.nan_to_num(10 ** (calibration_db / 10))


def aggregate_levels(
    energy: FloatArray, duration_ms: FloatArray, gain: FloatArray, groups: IntArray, group_count: int
) -> MeanLevels:
    """Return the energy means of the rows in each group, with shape (group_count, ...).

    `energy` and `duration_ms` have shape (rows, ...). `gain`, from `compute_gain`, broadcasts to it.
    """
    covered_ms, calibrated_ms, total_energy, calibrated_energy = (
        sum_groups(values, groups, group_count)
        for values in (duration_ms, duration_ms * (gain > 0), energy, energy * gain)
    )
    laeq = compute_mean_level(calibrated_energy, calibrated_ms)
    return MeanLevels(covered_ms, calibrated_ms, laeq, compute_mean_level(total_energy, covered_ms))


def sum_groups(values: FloatArray, groups: IntArray, group_count: int) -> FloatArray:
    """Sum the rows of `values` by their index in `groups`, giving shape (group_count, ...)."""
    width = math.prod(values.shape[1:])
    cells = (np.c_[groups] * width + np.arange(width)).ravel()
    totals = np.bincount(cells, values.ravel(), group_count * width)
    return totals.astype(np.float64).reshape(group_count, *values.shape[1:])


def compute_ratio(numerator: ArrayLike, denominator: ArrayLike) -> FloatArray:
    """Divide elementwise, giving NaN where `denominator` is 0."""
    return np.asarray(np.divide(numerator, np.where(denominator, denominator, np.nan)))


def round_levels(levels: FloatArray) -> list[float | None]:
    """Round a vector of levels to 0.01 dB, replacing NaN with None and -0.0 with 0.0."""
    values: list[float | None] = (levels.round(2) + 0.0).tolist()
    for index in np.flatnonzero(np.isnan(levels)).tolist():
        values[index] = None
    return values
