"""Weather, urban background noise and microphone self-noise."""

import numpy as np
from numpy.random import Generator

from sensord.audio.decode import Samples
from sensord.synth.signals import Synthesizer, convolve_signal, draw_log_uniform, normalize_peak


def synthesize_drips(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """Raindrops on a sensor's housing."""
    impulses = np.zeros(round(duration_s * sample_rate))
    offsets = rng.integers(len(impulses), size=1 + round(duration_s * draw_log_uniform(rng, 3, 40)))
    impulses[offsets] = rng.lognormal(0, 0.9, len(offsets))
    synth = Synthesizer(rng, 0.01, sample_rate)
    drop = synth.generate_noise(rng.uniform(0, 6)) * np.exp(-600 * synth.time)
    return normalize_peak(convolve_signal(impulses, drop))


def synthesize_clicks(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """Electrical interference: identical pulses of up to 3 ms, periodic or in random bursts."""
    impulses = np.zeros(round(duration_s * sample_rate))
    rate_hz = draw_log_uniform(rng, 0.5, 60) if rng.random() < 0.6 else rng.uniform(8, 12)
    intervals = np.ones(1 + round(duration_s * rate_hz)) / rate_hz
    if rng.random() < 0.3:
        intervals *= rng.exponential(1, len(intervals))
    offsets = (intervals.cumsum() * sample_rate).astype(int) % len(impulses)
    impulses[offsets] = rng.lognormal(0, 0.4 * (rng.random() < 0.3), len(offsets))
    size = max(1, round(draw_log_uniform(rng, 3e-5, 3e-3) * sample_rate))
    pulse = rng.standard_normal(size) if rng.random() < 0.5 else np.ones(size)
    return normalize_peak(
        convolve_signal(impulses, pulse * np.exp(-rng.uniform(0, 5) * np.arange(size) / size))
    )


def synthesize_hum(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """Mains hum at 50 or 60 Hz or their second harmonics, over low-level hiss."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    tone = synth.generate_tone(rng.choice([50, 60, 100, 120]), rng.uniform(0.7, 3))
    hiss = draw_log_uniform(rng, 0.001, 0.3) * synthesize_hiss(rng, duration_s, sample_rate)
    return normalize_peak(tone + hiss)


def synthesize_hiss(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """Microphone self-noise, between white and pink."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    return normalize_peak(synth.generate_noise(rng.uniform(-3.5, 0.5), ripple_db=0.7))


def synthesize_wind(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """Wind noise on a microphone, with gusts."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    gusts = np.exp(0.6 * synth.generate_drift(0.7) + 0.35 * synth.generate_drift(9))
    rumble = synth.generate_noise(rng.uniform(-13, -7), ripple_db=1)
    return normalize_peak(rumble * gusts + 0.02 * synth.generate_noise(-3))


def synthesize_street_ambience(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """Stationary urban background noise, with no nearby source."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    noise = synth.generate_noise(rng.uniform(-7, -5), ripple_db=1.5)
    return normalize_peak(noise * np.exp(0.08 * synth.generate_drift(0.5)))
