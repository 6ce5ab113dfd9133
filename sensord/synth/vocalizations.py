"""Human voices, dogs, birds and insects."""

import numpy as np
from numpy.random import Generator
from scipy import fft

from sensord.audio.decode import Samples
from sensord.synth.signals import Signal, Synthesizer, draw_log_uniform, mix_into, normalize_peak


def synthesize_babble(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """One speaker: a sequence of random vowels."""
    track, offset = np.zeros(round(duration_s * sample_rate)), 0
    pitch_hz, syllable_s = draw_log_uniform(rng, 100, 330), rng.uniform(0.15, 0.35)
    while offset < len(track):
        synth = Synthesizer(rng, syllable_s * rng.uniform(0.6, 1.4), sample_rate)
        envelope = _build_sine_envelope(synth.time**0.6)
        bend = rng.normal(0, 0.08) + rng.normal(0, 0.15) * synth.time / synth.time[-1] + 0.1 * envelope
        tone = synth.generate_tone(pitch_hz * np.exp(bend), 0.7) * envelope
        vowel = _apply_formant_filter(tone, rng.uniform([300, 900, 2300], [850, 2200, 3100]), sample_rate)
        mix_into(track, normalize_peak(vowel) * rng.uniform(0.4, 1), offset)
        offset += len(vowel) + round(rng.choice([0.01, 0.03, 0.06, 0.4]) * sample_rate)
    return normalize_peak(track)


def synthesize_shout(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """One to four sustained vowels. Unlike a horn's, their pitch rises, falls and has jitter."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    knots = np.r_[0, np.cumsum(rng.uniform(0.15, 0.9, rng.integers(1, 5)))]
    envelope = np.sin(np.pi * (np.interp(synth.time, knots, np.arange(len(knots))) % 1)) ** 0.5
    bend = rng.uniform(0.1, 0.4) * envelope + 0.06 * synth.generate_drift(3)
    bend += 0.012 * synth.generate_drift(25)
    tone = synth.generate_tone(draw_log_uniform(rng, 170, 520) * np.exp(bend), 0.5) * envelope
    formants_hz = rng.uniform([500, 1100, 2500], [1000, 2200, 3300])
    return normalize_peak(_apply_formant_filter(tone, formants_hz, sample_rate))


def synthesize_bark(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """The barks of one dog of random size."""
    track, size = np.zeros(round(duration_s * sample_rate)), rng.random()
    formants_hz = np.array([1100, 1900, 3100]) * np.exp(rng.normal(0, 0.15, 3) - 0.85 * size)
    offset, jitter = round(rng.uniform(0, 0.3) * len(track)), draw_log_uniform(rng, 0.01, 0.15)
    while offset < len(track):
        synth = Synthesizer(rng, rng.uniform(0.09, 0.2) * (1 + size / 2), sample_rate)
        envelope = _build_sine_envelope(synth.time**0.6)
        bend = rng.normal(0, 0.07) + rng.uniform(0.3, 0.8) * (envelope**0.5 - 1)
        tone = synth.generate_tone(850 * np.exp(bend + jitter * synth.generate_drift(250) - size), 0.3)
        excitation = (tone + 5 * jitter * rng.standard_normal(len(tone))) * envelope
        bark = _apply_formant_filter(excitation, formants_hz, sample_rate)
        mix_into(track, bark * rng.uniform(0.5, 1), offset)
        offset += len(bark) + round(draw_log_uniform(rng, 0.08, 1.2) * sample_rate)
    return normalize_peak(track)


def synthesize_birdsong(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """Phrases of chirps, whistles or trills from one bird."""
    track, offset = np.zeros(round(duration_s * sample_rate)), 0
    pitch_hz, roll_off = min(draw_log_uniform(rng, 1900, 6000), 0.3 * sample_rate), rng.uniform(1.5, 5)
    while offset < len(track):
        synth = Synthesizer(rng, draw_log_uniform(rng, 0.03, 0.4), sample_rate)
        bend = rng.uniform(0.03, 0.25) * synth.generate_drift(rng.uniform(1, 4) / synth.time[-1])
        bend += rng.choice([0, 0.02, 0.08]) * np.sin(2 * np.pi * rng.uniform(30, 150) * synth.time)
        chirp = synth.generate_tone(pitch_hz * np.exp(bend), roll_off) * _build_sine_envelope(synth.time)
        gap_size = round(draw_log_uniform(rng, 0.02, 0.5) * sample_rate)
        for _ in range(rng.choice([1, 1, 2, 3, 5, 9])):
            mix_into(track, chirp * rng.uniform(0.5, 1), offset)
            offset += len(chirp) + gap_size
        offset += round(draw_log_uniform(rng, 0.03, 1.5) * sample_rate)
    return normalize_peak(track)


def synthesize_insects(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """One to four crickets, each a pulsed tone."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    track, pitch_hz = np.zeros_like(synth.time), min(draw_log_uniform(rng, 2300, 7000), 0.35 * sample_rate)
    for _ in range(rng.integers(1, 5)):
        bend = rng.normal(0, 0.12) + rng.choice([0.005, 0.02, 0.1]) * synth.generate_drift(600)
        pulses = np.sin(np.pi * draw_log_uniform(rng, 14, 80) * synth.time) ** 2
        gate = (synth.time * draw_log_uniform(rng, 0.5, 5) + rng.random()) % 1 < rng.uniform(0.2, 1.3)
        track += synth.generate_tone(pitch_hz * np.exp(bend), 4) * pulses * gate * rng.uniform(0.2, 1)
    return normalize_peak(track)


def _build_sine_envelope(time: Signal) -> Signal:
    return np.asarray(np.sin(np.pi * time / time[-1]).clip(0))


def _apply_formant_filter(signal: Signal, formants_hz: Signal, sample_rate: int) -> Signal:
    bins_hz = fft.rfftfreq(len(signal), 1 / sample_rate)
    response = [1, 0.7, 0.3] @ (1 / (1 + np.square((bins_hz - formants_hz[:, None]) / 180)))
    return np.asarray(fft.irfft(fft.rfft(signal) * response, len(signal)))
