"""IEC 61672's A-weighting, applied to the front end's Hann-windowed spectra.

Weighting each bin's power alone has two errors. An impulse has twice the weight at a frame's center as
between two frames, and low tones leak into bins with far higher weights. Adding the product of each pair
of adjacent bins corrects both. Half that product multiplies the squared window by 1 + cos/2, which
overlap-adds to a constant, and in the lowest bins its weights can be fitted to cancel the leakage.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

POLES_HZ = (20.598997, 107.65265, 737.86223, 12194.217)
FITTED_BIN_COUNT = 8
# A DC offset affects only bin 0, which has no weight, and bin 1. Adding this much of bin 0 cancels it there.
DC_CANCELLATION_RATIO = 0.5


class SpectralWeights(NamedTuple):
    power: NDArray[np.float32]  # (bins,)
    pairs: NDArray[np.float32]  # (bins,), for the product of a bin and the next.


def compute_a_weighting_gain(hz: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return the A-weighting as a power ratio, which is 1 at 1 kHz."""
    f1, f2, f3, f4 = (hz**2 + pole**2 for pole in POLES_HZ)
    return np.asarray(10**0.2 * POLES_HZ[3] ** 4 * hz**8 / (f1**2 * f2 * f3 * f4**2))


@lru_cache(maxsize=32)
def build_hann_window(size: int) -> NDArray[np.float32]:
    return np.hanning(size + 1)[:-1].astype(np.float32)


@lru_cache(maxsize=32)
def fit_a_weights(size: int, rate: int) -> SpectralWeights:
    """Return the A-weights for windows of `size` samples."""
    bins, bin_hz = size // 2 + 1, rate / size
    # Scaled by Parseval's theorem, for a one-sided spectrum and a Hann window.
    gain = compute_a_weighting_gain(np.arange(bins) * bin_hz) * 8 / size**2
    weights = np.stack([gain, np.sqrt(gain * np.roll(gain, -1)) / 2])

    tones_hz = np.linspace(0.1, FITTED_BIN_COUNT + 2, 100) * bin_hz
    phase = np.outer(tones_hz, np.arange(size) * 2 * np.pi / rate)
    terms = np.zeros((len(tones_hz), 2, bins))
    for tones in np.sin(phase), np.cos(phase):  # Together they have a mean square of 1 in any frame.
        spectra = np.fft.rfft(tones * build_hann_window(size))
        spectra[:, 1] += DC_CANCELLATION_RATIO * spectra[:, 0]
        power = np.abs(spectra) ** 2
        terms += np.stack([power, (spectra * np.roll(spectra, -1, axis=1).conj()).real], axis=1)
    target_gain = compute_a_weighting_gain(tones_hz)
    tolerance = target_gain + 1e-5  # Relative error, except for infrasound, which need only stay negligible.
    error = (target_gain - np.tensordot(terms, weights)) / tolerance
    fitted = terms[:, :, 1 : FITTED_BIN_COUNT + 1].reshape(len(tones_hz), -1) / tolerance[:, None]
    scale = np.tile(gain[1 : FITTED_BIN_COUNT + 1], 2)
    # Ridge regularization keeps the weights near the standard's, so that they do not cancel each other.
    normal = (fitted * scale).T @ (fitted * scale) + 1e-3 * np.eye(len(scale))
    correction = scale * np.linalg.solve(normal, (fitted * scale).T @ error)
    weights[:, 1 : FITTED_BIN_COUNT + 1] += correction.reshape(2, -1)
    weights[1, -1] = 0
    return SpectralWeights(*weights.astype(np.float32))
