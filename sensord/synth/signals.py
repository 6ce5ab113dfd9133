"""Signal primitives for the sound generators."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft

from sensord.audio.decode import Samples

Signal = NDArray[np.floating]

WAVETABLE_SIZE = 4096


class Synthesizer:
    """Generates random signals on one time axis. `time` is in seconds."""

    def __init__(self, rng: Generator, duration_s: float, sample_rate: int) -> None:
        self.rng, self.sample_rate = rng, sample_rate
        self.time: Signal = np.arange(round(duration_s * sample_rate)) / sample_rate

    def generate_tone(self, pitch_hz: Signal | float, roll_off: float) -> Signal:
        """Return a harmonic tone at unit RMS, in which harmonic n has an amplitude near n ** -roll_off."""
        rng, pitch_hz = self.rng, np.broadcast_to(pitch_hz, self.time.shape)
        count = int(np.clip(self.sample_rate / 2 / pitch_hz.max(), 1, 80))
        amplitudes = np.arange(1, count + 1) ** -float(roll_off) * rng.lognormal(0, 0.5, count)
        table = fft.irfft(np.r_[0, amplitudes * np.exp(2j * np.pi * rng.random(count))], WAVETABLE_SIZE)
        phase = (np.cumsum(pitch_hz) * (WAVETABLE_SIZE / self.sample_rate)).astype(np.int64) % WAVETABLE_SIZE
        return np.asarray((table / table.std())[phase])

    def generate_noise(self, slope_db: float, ripple_db: float = 3) -> Signal:
        """Return noise at unit RMS with a slope of `slope_db` per octave and random broad resonances."""
        size = fft.next_fast_len(max(len(self.time), 16), real=True)
        octaves = np.log2(np.maximum(fft.rfftfreq(size, 1 / self.sample_rate), 50) / 50)
        ripple = np.interp(octaves, np.linspace(0, 9, 16), self.rng.normal(0, ripple_db, 16))
        gain = 10 ** ((slope_db * octaves + ripple) / 20)
        noise = fft.irfft(fft.rfft(self.rng.standard_normal(size)) * gain, size)
        return np.asarray(noise[: len(self.time)] / noise.std())

    def generate_drift(self, rate_hz: float) -> Signal:
        """Return a piecewise linear random curve of about unit variance, with `rate_hz` knots per second."""
        knots = np.arange(-1, self.time[-1] * rate_hz + 2) + self.rng.random()
        return np.asarray(np.interp(self.time * rate_hz, knots, self.rng.standard_normal(len(knots))))


def convolve_signal(signal: Signal, impulse_response: Signal) -> Signal:
    size = fft.next_fast_len(len(signal) + len(impulse_response), real=True)
    spectrum = fft.rfft(signal, size) * fft.rfft(impulse_response, size)
    return np.asarray(fft.irfft(spectrum, size)[: len(signal)])


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def normalize_peak(signal: Signal) -> Samples:
    return np.asarray(signal / max(np.abs(signal).max(), 1e-12), dtype=np.float32)


def mix_into(track: Signal, sound: Signal, offset: int) -> None:
    """Add `sound` to `track` at sample `offset`, in place, truncated at the end of `track`."""
    track[offset : offset + len(sound)] += sound[: max(len(track) - offset, 0)]
