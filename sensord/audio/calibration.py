"""Microphone calibration from a recording of an acoustic calibrator."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sensord.audio.decode import Audio
from sensord.audio.weighting import build_hann_window
from sensord.util.errors import SensordError

FRAME_S, STEADY_FRAME_COUNT, MAX_LEVEL_RANGE_DB = 0.25, 8, 0.3
MIN_TONE_HZ, MAX_TONE_HZ = 200, 1300  # Calibrators emit 250 Hz or 1 kHz.
MIN_TONE_POWER_RATIO = 0.97  # Of the power above 100 Hz. A lower ratio indicates noise or distortion.
TONE_HALF_WIDTH_BINS = 3


@dataclass(frozen=True, slots=True)
class CalibrationTone:
    frequency_hz: float
    level_dbfs: float  # Unweighted, relative to a full-scale sine.


def find_calibration_tone(audio: Audio) -> CalibrationTone:
    """Return the loudest pure tone with a stable level for 2 s, ignoring handling noise around it."""
    size = round(FRAME_S * audio.sample_rate)
    frames = audio.samples[: len(audio.samples) // size * size].reshape(-1, size)
    if len(frames) < STEADY_FRAME_COUNT:
        raise SensordError(f"the recording lasts {audio.duration_s:.1f} s; record the tone for 3 s or more")
    window = build_hann_window(size)
    power = np.abs(np.fft.rfft(frames * window)) ** 2 * 4 / (size * (window @ window))
    bins_hz = np.arange(power.shape[1]) / FRAME_S
    power[:, bins_hz < 100] = 0
    peak_bins = power.argmax(axis=1)
    is_tone_bin = np.abs(np.arange(len(bins_hz)) - peak_bins[:, None]) <= TONE_HALF_WIDTH_BINS
    tone_power, peaks_hz = np.sum(power, axis=1, where=is_tone_bin), bins_hz[peak_bins]
    is_pure = tone_power > MIN_TONE_POWER_RATIO * power.sum(axis=1)
    is_pure &= (peaks_hz >= MIN_TONE_HZ) & (peaks_hz <= MAX_TONE_HZ)
    levels_db = sliding_window_view(10 * np.log10(tone_power + 1e-30), STEADY_FRAME_COUNT)
    is_steady = sliding_window_view(is_pure, STEADY_FRAME_COUNT).all(axis=1)
    is_steady &= np.ptp(levels_db, axis=1) < MAX_LEVEL_RANGE_DB
    means_db = np.where(is_steady, levels_db.mean(axis=1), -np.inf)
    best = means_db.argmax()
    if means_db[best] > -0.1 or (not is_steady.any() and "clipped" in audio.flags):
        raise SensordError("the tone is clipped; lower the microphone's gain, and keep that gain afterwards")
    if not is_steady.any():
        raise SensordError("the recording has no pure tone that is steady for 2 s; reseat the calibrator")
    return CalibrationTone(float(peaks_hz[best]), float(means_db[best]))
