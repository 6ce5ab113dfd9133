"""Converts a network's probabilities over time to the spans in which each tag is active."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from sensord.analytics.energy import compute_energy, compute_mean_level
from sensord.audio.frontend import Windows
from sensord.audio.levels import FRAME_S
from sensord.audio.timeline import Timeline
from sensord.domain.measurement import LEVEL_STEP_S, Levels, TagSpan
from sensord.model.runtime import Tensor

ACTIVE_PROBABILITY = 0.5
# A present tag whose steps all stay below ACTIVE_PROBABILITY is active near its peak.
MIN_PEAK_RATIO = 0.75


def compute_step_probabilities(
    outputs: Tensor, windows: Windows, frame_s: float, timeline: Timeline
) -> NDArray[np.float64]:
    """Map a graph's (windows, network steps, keys) to the segment's (steps, keys).

    Overlapping windows are averaged, and padding is ignored. A step with no frames has probability 0.
    """
    assert windows.starts is not None
    _, output_count, key_count = outputs.shape
    stride, frame_count = windows.features.shape[1] // output_count, max(windows.frame_count - 1, 1)
    # A last network step that is mostly padding would report the repeated start of the audio.
    output_count = min(output_count, max(round(frame_count / stride), 1))
    output_indices = np.minimum(np.arange(windows.features.shape[1]) // stride, output_count - 1)
    steps = timeline.find_steps(frame_count, frame_s)
    totals, counts = np.zeros((timeline.step_count, key_count)), np.zeros((timeline.step_count, 1))
    for start, output in zip(windows.starts, outputs, strict=True):
        window_steps = steps[start : start + len(output_indices)]
        first, step_count = window_steps[0], window_steps[-1] - window_steps[0] + 1
        pairs = (window_steps - first) * output_count + output_indices[: len(window_steps)]
        overlaps = np.bincount(pairs, minlength=step_count * output_count).reshape(step_count, output_count)
        totals[first : first + step_count] += overlaps @ output[:output_count]
        counts[first : first + step_count, 0] += overlaps.sum(axis=1)
    # The few frames after the last window can start a step of their own.
    last_covered, last = window_steps[-1], steps[-1]
    if last == last_covered + 1:
        totals[last], counts[last] = totals[last_covered], counts[last_covered]
    return totals / np.maximum(counts, 1)


def find_tag_spans(
    tag: str,
    probability: float,
    step_probabilities: Sequence[float] | None,
    levels: Levels,
    duration_s: float,
) -> Iterator[TagSpan]:
    """Yield each run of active steps. Without `step_probabilities`, all steps outside dropouts are active."""
    is_active = [level is not None for level in levels.step_laeq_dbfs]
    if step_probabilities is not None:
        pairs = list(zip(step_probabilities, is_active, strict=True))
        threshold = min(ACTIVE_PROBABILITY, MIN_PEAK_RATIO * max(p for p, is_live in pairs if is_live))
        is_active = [is_live and p >= threshold for p, is_live in pairs]
    # The audio after the last frame is too short for a level of its own, and belongs to the previous step.
    has_remainder = levels.step_laeq_dbfs[-1] is None and duration_s % LEVEL_STEP_S < 2 * FRAME_S
    last_step = len(is_active) - (2 if has_remainder and duration_s % LEVEL_STEP_S else 1)
    for is_run_active, run in groupby(range(len(is_active)), is_active.__getitem__):
        if is_run_active:
            steps = list(run)
            end_s = duration_s if steps[-1] >= last_step else (steps[-1] + 1) * LEVEL_STEP_S
            laeq, lamax = _measure_steps(steps, levels, duration_s)
            yield TagSpan(tag, steps[0] * LEVEL_STEP_S, round(end_s, 3), probability, laeq, lamax)


def _measure_steps(steps: list[int], levels: Levels, duration_s: float) -> tuple[float, float]:
    """Return LAeq and LAFmax over `steps`, none of which is within a dropout."""
    if len(steps) == len(levels.step_laeq_dbfs) - levels.step_laeq_dbfs.count(None):
        return levels.laeq_dbfs, levels.lamax_dbfs
    energy, total_ms, lamax = 0.0, 0.0, -math.inf
    for step in steps:
        step_laeq, step_lamax = levels.step_laeq_dbfs[step], levels.step_lamax_dbfs[step]
        assert step_laeq is not None
        assert step_lamax is not None
        step_ms = 1000 * min(LEVEL_STEP_S, duration_s - step * LEVEL_STEP_S)
        energy += compute_energy(step_laeq, step_ms)
        total_ms, lamax = total_ms + step_ms, max(lamax, step_lamax)
    laeq = round(float(compute_mean_level(energy, total_ms)), 2)
    return laeq, max(lamax, laeq)
