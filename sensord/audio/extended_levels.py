"""The optional levels: LCeq and LCpeak (IEC 61672-1), and third-octave levels (IEC 61260-1)."""

import math
from functools import lru_cache

import numpy as np
import scipy.fft
import scipy.signal
from numpy.typing import NDArray

from sensord.audio.decode import Audio, Samples
from sensord.audio.levels import convert_to_dbfs
from sensord.audio.weighting import POLES_HZ
from sensord.domain.measurement import THIRD_OCTAVE_CENTERS_HZ, ExtendedLevels

LOW_POLE_HZ, HIGH_POLE_HZ = POLES_HZ[0], POLES_HZ[3]
C_GAIN = 10 ** (0.062 / 20)  # Normalizes the C-weighting to 0 dB at 1 kHz.
EXACT_CENTERS_HZ = 10 ** (np.arange(14, 14 + len(THIRD_OCTAVE_CENTERS_HZ)) / 10)
HALF_BAND_RATIO, BAND_FILTER_ORDER = 10 ** (1 / 20), 6  # Butterworth band-pass filters.
BLOCK_SAMPLES = 2**20  # Bounds the memory of one FFT.
MIN_FFT_S = 4  # Resolves the 25 Hz band.
FADE_S = 0.002  # Without a fade, the cut in low-frequency noise would dominate the highest bands.
SETTLING_S = 0.25  # Of the C-weighting filter.
GROUPS_PER_DECADE = 1000  # Bins are summed in narrow groups, over which every filter's gain is constant.


def compute_extended_levels(audio: Audio) -> ExtendedLevels:
    """Return the levels of audio that has no dropouts. A full-scale sine at 1 kHz has an LCpeak of 3 dB."""
    samples, rate = audio.samples - audio.samples.mean(), audio.sample_rate
    blocks = np.array_split(samples, math.ceil(len(samples) / BLOCK_SAMPLES))
    peak = _compute_c_weighted_peak(blocks, rate)
    mean_squares = np.sum([_compute_weighted_energies(block, rate) for block in blocks], axis=0) / len(
        samples
    )
    lcpeak, lceq, *bands = convert_to_dbfs(np.r_[peak**2, mean_squares]).round(2).tolist()
    return ExtendedLevels(lceq, lcpeak, tuple(bands))


def _compute_weighted_energies(block: Samples, rate: int) -> NDArray[np.float64]:
    """Return the sum of squares after the C-weighting, then after each band's filter. Overwrites `block`."""
    fade = np.sin(np.linspace(0, np.pi / 2, round(FADE_S * rate))) ** 2
    block[: len(fade)] *= fade
    block[-len(fade) :] *= fade[::-1]
    size = scipy.fft.next_fast_len(max(len(block), MIN_FFT_S * rate), real=True)
    starts, gains = _build_filter_gains(size, rate)
    power = np.add.reduceat(np.abs(scipy.fft.rfft(block, size)) ** 2, starts)
    return np.asarray(gains @ power * (2 / size))


@lru_cache(maxsize=16)
def _build_filter_gains(size: int, rate: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return each group's first bin, and the power gains: (C-weighting and bands below Nyquist, groups)."""
    bin_count = size // 2 + 1
    exact_edges = np.geomspace(1, bin_count, round(GROUPS_PER_DECADE * math.log10(bin_count)))
    edges = np.unique(exact_edges.round().astype(np.intp))
    hz = (edges[:-1] + edges[1:] - 1) / 2 * rate / size
    c_gain = (C_GAIN * HIGH_POLE_HZ**2 * hz**2 / ((hz**2 + LOW_POLE_HZ**2) * (hz**2 + HIGH_POLE_HZ**2))) ** 2
    ratios = hz / EXACT_CENTERS_HZ[rate / 2 >= EXACT_CENTERS_HZ * HALF_BAND_RATIO, None]
    detuning = (ratios - 1 / ratios) / (HALF_BAND_RATIO - 1 / HALF_BAND_RATIO)
    return edges[:-1], np.vstack([c_gain, 1 / (1 + detuning ** (2 * BAND_FILTER_ORDER))])


def _compute_c_weighted_peak(blocks: list[Samples], rate: int) -> float:
    sections = _design_c_weighting(rate)
    # A filter that starts at rest would turn the first sample into a step. An odd extension has no step.
    extension = 2 * blocks[0][0] - blocks[0][round(SETTLING_S * rate) : 0 : -1]
    _, state = scipy.signal.sosfilt(sections, extension, zi=scipy.signal.sosfilt_zi(sections) * extension[0])
    peak = 0.0
    for block in blocks:
        weighted, state = scipy.signal.sosfilt(sections, block, zi=state)
        peak = max(peak, weighted.max(), -weighted.min())
    return float(peak)


@lru_cache(maxsize=16)
def _design_c_weighting(rate: int) -> NDArray[np.float64]:
    """Return second-order sections.

    The bilinear transform attenuates high frequencies too much, and the matched Z-transform too little, so
    each is applied to one of the two high poles.
    """
    low, high = -2 * np.pi * LOW_POLE_HZ, -2 * np.pi * HIGH_POLE_HZ
    zeros, poles, gain = scipy.signal.bilinear_zpk([0, 0], [low, low, high], -high * C_GAIN, rate)
    matched_pole = math.exp(high / rate)
    return np.asarray(scipy.signal.zpk2sos([*zeros, 0], [*poles, matched_pole], gain * (1 - matched_pole)))
