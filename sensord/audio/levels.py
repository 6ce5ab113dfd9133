"""A-weighted levels of a segment: overall, over time, and the distribution of the fast-weighted level."""

import math
from collections.abc import Iterable
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from sensord.audio.spectrum import MelConfig, Spectrogram
from sensord.audio.timeline import Timeline
from sensord.domain.measurement import HISTOGRAM_BIN_DB, Levels

LEVELS_MEL_CONFIG = MelConfig()  # A fixed framing makes the levels independent of the model.
FRAME_S = LEVELS_MEL_CONFIG.hop / LEVELS_MEL_CONFIG.sample_rate
FAST_TIME_CONSTANT_S = 0.125
# The detector's state after each frame, down to -87 dB. The first frame is half as long as the others.
FAST_DECAY = np.exp(-np.arange(FRAME_S / 2, 20 * FAST_TIME_CONSTANT_S, FRAME_S) / FAST_TIME_CONSTANT_S)
FAST_IMPULSE_RESPONSE = -np.diff(FAST_DECAY) / FAST_DECAY[0]
FLOOR_DBFS = -150.0


def select_levels_mel_config(configs: Iterable[MelConfig]) -> MelConfig:
    """Return the first of `configs` whose STFT can be reused for the levels, or else `LEVELS_MEL_CONFIG`."""
    get_framing = attrgetter("sample_rate", "window", "hop")
    reusable = (config for config in configs if get_framing(config) == get_framing(LEVELS_MEL_CONFIG))
    return next(reusable, LEVELS_MEL_CONFIG)


def compute_levels(spectrogram: Spectrogram, timeline: Timeline | None = None) -> Levels:
    """Return the levels of a spectrogram with the framing of `LEVELS_MEL_CONFIG`."""
    power = spectrogram.a_weighted_power.astype(np.float64)
    intervals = (power[:-1] + power[1:]) / 2  # Between frame centers: half of each end frame is padding.
    count, mean = len(intervals), float(intervals.sum()) / len(intervals)
    timeline = timeline or Timeline(count * FRAME_S)
    power[0] /= 2
    fast = np.convolve(power, FAST_IMPULSE_RESPONSE[: count + 1])[: count + 1]
    peak = max(float(fast.max()), mean)
    fast[-2] = max(fast[-2], fast[-1])
    # A meter's detector is already charged when a segment starts. From zero, its rise would lower L90.
    initial = intervals[: round(FAST_TIME_CONSTANT_S / FRAME_S)].tolist()
    fast = fast[:count]
    fast[: len(FAST_DECAY)] += min(mean, sum(initial) / len(initial)) * FAST_DECAY[:count]
    np.minimum(fast, peak, out=fast)

    step_laeq: list[float | None] = [None] * timeline.step_count
    step_lamax = step_laeq.copy()
    steps, starts, sizes = timeline.group_intervals(count, FRAME_S)
    step_powers = np.add.reduceat(intervals, starts) / sizes, np.maximum.reduceat(fast, starts)
    all_dbfs = convert_to_dbfs(np.concatenate([(mean, peak), *step_powers, fast]))
    laeq, lamax, *step_levels = all_dbfs[:-count].round(2).tolist()
    for index, step in enumerate(steps):
        step_laeq[step], step_lamax[step] = step_levels[index], step_levels[len(steps) + index]
    histogram = _build_histogram(all_dbfs[-count:], timeline.live_duration_s)
    return Levels(laeq, lamax, tuple(step_laeq), tuple(step_lamax), histogram)


def convert_to_dbfs(mean_square: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return dB relative to a full-scale sine, with a floor of `FLOOR_DBFS`."""
    return 10 * np.log10(np.maximum(2 * mean_square, 10 ** (FLOOR_DBFS / 10)))


def _build_histogram(levels_dbfs: NDArray[np.float64], duration_s: float) -> dict[int, int]:
    """Return whole milliseconds by bin, which sum to `duration_s`."""
    first_bin = math.floor(FLOOR_DBFS / HISTOGRAM_BIN_DB)
    counts = np.bincount((levels_dbfs / HISTOGRAM_BIN_DB - first_bin).astype(np.intp))
    (bins,) = counts.nonzero()
    totals_ms = np.rint(counts[bins].cumsum() * (1000 * duration_s / len(levels_dbfs))).astype(np.intp)
    totals_ms[1:] -= totals_ms[:-1]
    return dict(zip((bins + first_bin).tolist(), totals_ms.tolist(), strict=True))
