"""Detection of dead microphones, dropouts, float spikes and clipping.

Each check runs on every segment, so each starts with a test that clean audio passes in microseconds.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sensord.util.errors import SegmentRejectedError

Samples = NDArray[np.float32]
Span = tuple[int, int]  # The index of the first sample, and the index after the last.

SILENCE_PEAK_TO_PEAK = 1e-9
MAX_DEAD_PEAK_TO_PEAK = 2**-6  # Two quantization steps at 8 bits.
CLIPPING_LEVEL, MIN_CLIPPED_FRACTION = 0.98, 0.001  # The maximum of A-law and mu-law is 0.98.

MIN_DROPOUT_S, MIN_DROPOUT_SAMPLES = 0.008, 96
# Quantized quiet audio and clipped audio also have constant runs. A run shorter than this counts only if the
# adjacent audio spans at least MIN_EDGE_STEPS quantization steps, and the run is not at the clipping level.
CERTAIN_DROPOUT_S, MIN_EDGE_STEPS = 0.25, 8
PROBES_PER_DROPOUT = 4
SPLICE_RAMP_S = 0.005
# A lossy codec smears the edge of digital silence into a fade, far below the level of the adjacent audio.
FADE_BLOCK_S, MAX_FADE_S, FADE_POWER_RATIO = 0.005, 0.2, 0.1
MAX_LOSSY_DEAD_PEAK_TO_PEAK = 2**-14

# A band-limited impulse rings for more than SPIKE_WIDTH_SAMPLES, and no recorder reaches +60 dBFS.
SPIKE_WIDTH_SAMPLES, MAX_SPIKE_RATIO, MAX_PLAUSIBLE_PEAK = 8, 20, 1000


def is_silent(samples: Samples, peak_to_peak: float, channel_count: int = 1) -> bool:
    """Return whether the samples are constant, apart from a toggling lowest bit or dither in each channel."""
    if not SILENCE_PEAK_TO_PEAK <= peak_to_peak <= MAX_DEAD_PEAK_TO_PEAK * channel_count:
        return peak_to_peak < SILENCE_PEAK_TO_PEAK
    max_value_count = 2 * channel_count + 1
    probes = samples[:: len(samples) // 256 + 1]
    return all(len(np.unique(values)) <= max_value_count for values in (probes, samples))


def is_clipped(samples: Samples, peak: float, has_headroom: bool) -> bool:
    """Return whether enough samples are at the limit. With `has_headroom`, the format can exceed 1."""
    if peak < CLIPPING_LEVEL:
        return False
    if has_headroom and peak > 1:  # Only a plateau at the peak shows that some earlier stage clipped.
        at_peak = np.abs(samples) == peak
        clipped_count = np.count_nonzero(at_peak[:-2] & at_peak[1:-1] & at_peak[2:])
    else:
        clipped_count = np.count_nonzero(np.abs(samples) >= CLIPPING_LEVEL)
    return bool(clipped_count >= MIN_CLIPPED_FRACTION * len(samples))


def check_spikes(samples: Samples, peak: float) -> None:
    """Raise `SegmentRejectedError` if samples above full scale are out of proportion to the others."""
    if peak <= 1:
        return
    middle, near_peak = len(samples) // 2, len(samples) - 1 - SPIKE_WIDTH_SAMPLES
    magnitudes = np.partition(np.abs(samples), (middle, near_peak))
    is_isolated = peak > MAX_SPIKE_RATIO * magnitudes[near_peak]
    if is_isolated or peak > MAX_PLAUSIBLE_PEAK * max(magnitudes[middle], 1):
        detail = (
            f"a float sample of {peak:.3g} is out of proportion to the rest of the audio; full scale is 1"
        )
        raise SegmentRejectedError("sample_spike", detail)


def find_dropouts(samples: Samples, sample_rate: int) -> tuple[Span, ...]:
    """Return the runs of constant samples that replace the signal, in order."""
    min_length = max(round(MIN_DROPOUT_S * sample_rate), MIN_DROPOUT_SAMPLES)
    if not _has_constant_run(samples, min_length // PROBES_PER_DROPOUT):
        return ()
    differences = np.abs(np.diff(samples))
    is_constant = differences < SILENCE_PEAK_TO_PEAK
    if is_constant.all():
        return ((0, len(samples)),)
    step = min(differences[~is_constant].min(), MAX_DEAD_PEAK_TO_PEAK / 2)
    runs = np.flatnonzero(np.diff(is_constant, prepend=False, append=False)).reshape(-1, 2) + np.array([0, 1])
    runs = runs[runs[:, 1] - runs[:, 0] >= min_length]
    dropouts = []
    for start, end in _merge_toggling_runs(samples, runs.tolist(), step):
        edges = samples[max(start - min_length, 0) : start + 1], samples[end - 1 : end + min_length]
        is_abrupt = max(np.ptp(edge) for edge in edges) >= MIN_EDGE_STEPS * step
        if end - start >= CERTAIN_DROPOUT_S * sample_rate or (
            is_abrupt and not _is_plateau(samples[start], edges)
        ):
            dropouts.append((start, end))
    return tuple(dropouts)


def _has_constant_run(samples: Samples, stride: int) -> bool:
    """Return False if no run of `PROBES_PER_DROPOUT * stride` samples is constant, reading few samples."""
    probes = samples[::stride].copy()
    is_equal = np.abs(probes[1:] - probes[:-1]) < SILENCE_PEAK_TO_PEAK
    starts = np.flatnonzero(is_equal[:-2] & is_equal[1:-1] & is_equal[2:]) * stride
    if not len(starts):
        return False
    candidates = samples[starts[:, None] + np.arange(0, 2 * stride, 3)]
    return bool((np.ptp(candidates, axis=1) < 2 * stride * SILENCE_PEAK_TO_PEAK).any())


def _merge_toggling_runs(samples: Samples, runs: list[list[int]], step: float) -> list[list[int]]:
    """Join consecutive runs that differ only in the lowest bit, as when a microphone dies in mid-segment."""
    merged = runs[:1]
    for start, end in runs[1:]:
        if np.ptp(samples[merged[-1][1] - 1 : start + 1]) <= 1.5 * step:
            merged[-1][1] = end
        else:
            merged.append([start, end])
    return merged


def _is_plateau(value: float, edges: tuple[Samples, Samples]) -> bool:
    """Return whether a run at `value` is a clipped crest: far from 0, and the adjacent audio's peak."""
    return abs(value) >= 0.25 and all(np.abs(edge).max() <= abs(value) * 1.001 for edge in edges)


def count_fade_samples(samples: Samples, sample_rate: int) -> int:
    """Return how many leading samples are a lossy codec's rendering of digital silence."""
    size = round(FADE_BLOCK_S * sample_rate)
    block_count = min(len(samples), sample_rate) // size
    if block_count < 2:
        return 0
    power = samples[: block_count * size].reshape(-1, size).var(axis=1)
    first_loud_index = np.argmax(power >= FADE_POWER_RATIO * np.sort(power)[block_count // 3])
    fade_block_count = int(first_loud_index) + bool(first_loud_index)  # The fade ends within that block.
    return min(fade_block_count * size, round(MAX_FADE_S * sample_rate))


def widen_dropouts(samples: Samples, dropouts: Iterable[Span], sample_rate: int) -> tuple[Span, ...]:
    """Return `dropouts` with the adjacent fades of a lossy codec, sorted, disjoint and within `samples`."""
    widened: list[Span] = []
    for start, end in sorted(span for span in dropouts if span[0] < min(span[1], len(samples))):
        first = start - count_fade_samples(samples[:start][::-1], sample_rate)
        last = min(end, len(samples)) + count_fade_samples(samples[end:], sample_rate)
        while widened and first <= widened[-1][1]:
            previous = widened.pop()
            first, last = min(first, previous[0]), max(last, previous[1])
        widened.append((first, last))
    return tuple(widened)


def splice_spans(samples: Samples, spans: list[Span], sample_rate: int) -> Samples:
    """Concatenate `spans`. A short ramp removes the step at each joint, which would be an audible click."""
    spliced = np.concatenate([samples[start:end] for start, end in spans])
    ramp = (1 + np.cos(np.linspace(0, np.pi, round(SPLICE_RAMP_S * sample_rate), dtype=np.float32))) / 2
    for joint in np.cumsum([end - start for start, end in spans[:-1]]):
        following = spliced[joint : joint + len(ramp)]
        following -= (spliced[joint] - spliced[joint - 1]) * ramp[: len(following)]
    return spliced
