"""Melodies and multi-instrument music."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from sensord.audio.decode import Samples
from sensord.synth.signals import Signal, Synthesizer, draw_log_uniform, mix_into, normalize_peak

SEMITONES = (-7, -5, -3, -2, 0, 2, 4, 5, 7)


def synthesize_tune(
    rng: Generator, duration_s: float, sample_rate: int, notes: Sequence[Samples] = ()
) -> Samples:
    """A random-walk melody in a major key, with one voice per recording in `notes`, or else one chime."""
    synth = Synthesizer(rng, 1.5, sample_rate)
    chime = synth.generate_tone(rng.uniform(500, 1000), 2) * np.exp(-4 * synth.time)
    track = np.zeros(round(duration_s * sample_rate))
    beat_size = round(rng.uniform(0.14, 0.35) * sample_rate)
    for note in map(normalize_peak, notes or [chime]):
        trimmed = note[np.argmax(np.abs(note) > 0.1) :]
        offset, degree = 0, int(rng.integers(len(SEMITONES)))
        while offset < len(track):
            indices = np.arange(min(beat_size * rng.choice([1, 1, 2, 2, 3, 4]), len(track) - offset))
            degree = int(np.clip(degree + rng.integers(-2, 3), 0, len(SEMITONES) - 1))
            positions = indices * 2 ** (SEMITONES[degree] / 12)
            transposed = np.interp(positions, np.arange(len(trimmed)), trimmed, right=0)
            release = np.minimum(indices[::-1] / (0.025 * sample_rate), 1)
            mix_into(track, rng.uniform(0.5, 1) * transposed * release, offset)
            offset += len(indices)
    return normalize_peak(track)


def synthesize_band(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """Drums, a bass line, chords and a melody, whose rhythms repeat every bar."""
    step_s, key_hz = rng.uniform(0.17, 0.4), draw_log_uniform(rng, 45, 90)
    step_count, step_size = int(duration_s / step_s) + 1, round(step_s * sample_rate)
    scale_hz = key_hz * 2 ** (np.array(SEMITONES) / 12)
    roots = np.repeat(rng.integers(len(SEMITONES) - 4, size=step_count), 4)[:step_count]
    bass_hz = 1.5 * scale_hz[roots + rng.choice([0, 0, 4], step_count)][:, None]
    chords_hz, melody_hz = 4 * scale_hz[roots[:, None] + (0, 2, 4)], 6 * rng.choice(scale_hz, (step_count, 1))
    tracks = [_synthesize_drums(rng, step_count, step_size, sample_rate)]
    tracks += [_synthesize_voice(rng, hz, step_size, sample_rate) for hz in (bass_hz, chords_hz, melody_hz)]
    mix = rng.lognormal(0, 0.9, 4) * (1.5, 1, 0.4, 0.5) @ np.array(tracks)
    return normalize_peak(np.resize(mix, round(duration_s * sample_rate)))


def _synthesize_drums(rng: Generator, step_count: int, step_size: int, sample_rate: int) -> Signal:
    synth, track = Synthesizer(rng, 0.35, sample_rate), np.zeros(step_count * step_size)
    tone = synth.generate_tone(rng.uniform(45, 75) * (1 + 1.5 * np.exp(-40 * synth.time)), 3)
    kick = 3 * tone * np.exp(-rng.uniform(7, 25) * synth.time)
    snare = synth.generate_noise(-2) * np.exp(-25 * synth.time)
    hi_hat = synth.generate_noise(4) * np.exp(-60 * synth.time)
    pattern = rng.random((8, 3)) < (0.25, 0.05, 0.7)
    pattern[::4, 0] = pattern[2::4, 1] = True
    for step, drum_index in np.argwhere(np.resize(pattern, (step_count, 3))):
        mix_into(track, (kick, snare, hi_hat)[drum_index], step * step_size)
    return track


def _synthesize_voice(rng: Generator, pitches_hz: Signal, step_size: int, sample_rate: int) -> Signal:
    """One instrument, which plays a random subset of the steps in `pitches_hz`, (steps, notes)."""
    track, pattern = np.zeros(len(pitches_hz) * step_size), rng.random(8) < rng.uniform(0.2, 0.9)
    pattern[0] = True
    roll_off, decay, vibrato = rng.uniform(0.6, 3), rng.choice([0.5, 3, 8]), rng.choice([0, 0, 0.005, 0.02])
    for step in np.flatnonzero(np.resize(pattern, len(pitches_hz))):
        synth = Synthesizer(rng, rng.integers(1, 4) * step_size / sample_rate, sample_rate)
        ramp = np.minimum(synth.time / 0.015, 1)
        envelope = np.minimum(ramp, ramp[::-1]) * np.exp(-decay * synth.time)
        for pitch_hz in pitches_hz[step]:
            note = synth.generate_tone(pitch_hz * np.exp(vibrato * np.sin(35 * synth.time)), roll_off)
            mix_into(track, note * envelope, int(step) * step_size)
    return track
