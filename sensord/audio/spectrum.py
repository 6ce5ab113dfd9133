"""One STFT that yields both the mel spectrogram and the A-weighted power."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.fftpack
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sensord.audio.decode import Audio, Samples
from sensord.audio.weighting import DC_CANCELLATION_RATIO, SpectralWeights, build_hann_window, fit_a_weights

BLOCK_FRAMES = 128  # The spectra of a block fit the CPU cache.
BAND_GROUP_SIZE = 16
# Slaney's mel scale is linear up to 1 kHz, which is 15 mel, and logarithmic above.
KNEE_HZ, KNEE_MEL, LOG_STEP = 1000, 15, np.log(6.4) / 27


@dataclass(frozen=True)
class MelConfig:
    """Mel spectrogram parameters. The defaults are Liu et al.'s; `window` and `hop` are in samples."""

    sample_rate: int = 32_000
    window: int = 1024
    hop: int = 500
    bands: int = 64
    low_hz: float = 50
    high_hz: float = 14_000

    def select_stft_rate(self, rate: int) -> int:
        """Return `rate` if the window and the hop are whole sample counts at it, or else `sample_rate`."""
        is_fractional = (self.window * rate) % self.sample_rate or (self.hop * rate) % self.sample_rate
        return self.sample_rate if is_fractional else rate

    def scale_framing(self, rate: int) -> tuple[int, int]:
        """Return the window and the hop in samples at `rate`."""
        return self.window * rate // self.sample_rate, self.hop * rate // self.sample_rate


@dataclass(frozen=True, slots=True)
class Spectrogram:
    mel_power: NDArray[np.float32]  # (frames, bands)
    a_weighted_power: NDArray[np.float32]  # (frames,), the A-weighted mean square around each frame


def compute_spectrogram(audio: Audio, mel: MelConfig) -> Spectrogram:
    """Compute frames centered on each multiple of the hop, with reflection padding at both ends."""
    samples, rate = prepare_samples(audio, mel)
    size, hop = mel.scale_framing(rate)
    stft, frame_count = _plan_stft(mel, rate), len(samples) // hop + 1
    mel_power, a_power = np.empty((frame_count, mel.bands), np.float32), np.empty(frame_count, np.float32)
    for rows, block in iter_sample_blocks(samples, size, hop, BLOCK_FRAMES):
        frames = np.ndarray((rows.stop - rows.start, size), np.float32, block, strides=(4 * hop, 4))
        # Only this interface transforms in place, which keeps the block in the CPU cache.
        parts = np.asarray(scipy.fftpack.rfft(frames * stft.window, overwrite_x=True), np.float32)
        a_power[rows] = _square_and_weight(parts, stft.a_weights)
        for columns, bands, group in stft.mel_filters:
            np.matmul(parts[:, columns], group, out=mel_power[rows, bands])
    return Spectrogram(mel_power, a_power)


class _StftPlan(NamedTuple):
    """Weights in the order of packed spectra: bin 0, then the real and imaginary part of each later bin."""

    window: NDArray[np.float32]
    a_weights: SpectralWeights
    # The mel matrix is sparse, so it is split into dense groups of bands: (input columns, bands, matrix).
    mel_filters: list[tuple[slice, slice, NDArray[np.float32]]]


@lru_cache(maxsize=32)
def _plan_stft(mel: MelConfig, rate: int) -> _StftPlan:
    size, _ = mel.scale_framing(rate)
    matrix, power_weights, pair_weights = (
        weights.repeat(2, axis=0)[1 : size + 1]
        for weights in (build_mel_matrix(mel, size), *fit_a_weights(size, rate))
    )
    pair_weights[-2:] = 0  # These pairs span two frames.
    filters = []
    for first in range(0, mel.bands, BAND_GROUP_SIZE):
        bands = slice(first, first + BAND_GROUP_SIZE)
        used = np.flatnonzero(matrix[:, bands].any(axis=1))
        columns = slice(used[0], used[-1] + 1) if len(used) else slice(0, 1)
        filters.append((columns, bands, matrix[columns, bands].copy()))
    return _StftPlan(build_hann_window(size), SpectralWeights(power_weights, pair_weights), filters)


def _square_and_weight(parts: NDArray[np.float32], weights: SpectralWeights) -> NDArray[np.float32]:
    """Square packed spectra in place, and return each frame's A-weighted mean square."""
    first_square = np.square(parts[:, 1])
    parts[:, 1] += DC_CANCELLATION_RATIO * parts[:, 0]
    flat, pairs = parts.ravel(), np.empty_like(parts)
    np.multiply(flat[:-2], flat[2:], out=pairs.ravel()[:-2])  # One contiguous product is the fastest.
    pairs[-1, -2:] = 0
    np.square(parts, out=parts)
    # Unlike `@`, np.dot releases the GIL for so few rows.
    power: NDArray[np.float32] = np.dot(parts, weights.power) + np.dot(pairs, weights.pairs)
    parts[:, 1] = first_square
    return power


def prepare_samples(audio: Audio, mel: MelConfig) -> tuple[Samples, int]:
    """Return the samples, and their rate, at which the window and the hop are whole sample counts."""
    samples, rate = audio.samples, audio.sample_rate
    stft_rate = mel.select_stft_rate(rate)
    # A DC offset causes ringing at the resampler's edges. Otherwise it affects only the two lowest bins.
    if stft_rate != rate or mel.low_hz < mel.sample_rate / mel.window:
        samples = samples - samples.mean()
    if stft_rate != rate:
        samples = soxr.resample(samples, rate, stft_rate)
    return np.ascontiguousarray(samples, np.float32), stft_rate


def iter_sample_blocks(
    samples: Samples, size: int, hop: int, block_frames: int, extra_size: int = 0
) -> Iterator[tuple[slice, Samples]]:
    """Yield under 2 * `block_frames` frame indices at a time, with their samples and `extra_size` more."""
    frame_count = len(samples) // hop + 1
    block_count = max(1, frame_count // block_frames)
    for first, stop in pairwise(frame_count * index // block_count for index in range(block_count + 1)):
        start, end = first * hop - size // 2, (stop - 1) * hop - size // 2 + size + extra_size
        block, overrun = samples[max(start, 0) : end], max(end - len(samples), 0)
        if max(-start, overrun) >= len(samples) - 1:  # The padding reflects more than once.
            block = np.pad(block, (max(-start, 0), overrun), "reflect")
        elif start < 0 or overrun:  # Three times as fast as np.pad.
            block = np.concatenate([samples[max(-start, 0) : 0 : -1], block, samples[-2 : -2 - overrun : -1]])
        yield slice(first, stop), block


def compute_band_edges_hz(mel: MelConfig) -> NDArray[np.float64]:
    """Return (bands + 2,) edges: band i rises from edge i to edge i + 1, and falls to edge i + 2."""
    low, high = (
        KNEE_MEL * hz / KNEE_HZ if hz < KNEE_HZ else KNEE_MEL + np.log(hz / KNEE_HZ) / LOG_STEP
        for hz in (mel.low_hz, mel.high_hz)
    )
    mels = np.linspace(low, high, mel.bands + 2)
    ratios = np.where(mels < KNEE_MEL, mels / KNEE_MEL, np.exp((mels - KNEE_MEL) * LOG_STEP))
    return np.asarray(KNEE_HZ * ratios)


def build_mel_matrix(mel: MelConfig, size: int) -> NDArray[np.float32]:
    """Return triangular filters of unit area, (bins, bands), for a window of `size` samples."""
    bins_hz = np.arange(size // 2 + 1) * mel.sample_rate / mel.window
    band_corners = sliding_window_view(compute_band_edges_hz(mel), 3)
    triangles = [np.interp(bins_hz, hz, (0, 2 / (hz[2] - hz[0]), 0)) for hz in band_corners]
    return np.asarray(np.stack(triangles, 1) * (mel.window / size) ** 2, np.float32)
