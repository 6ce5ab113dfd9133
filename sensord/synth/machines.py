"""Vehicles, alarms, tools and impacts."""

import numpy as np
from numpy.random import Generator

from sensord.audio.decode import Samples
from sensord.synth.signals import Signal, Synthesizer, convolve_signal, draw_log_uniform, normalize_peak


def synthesize_engine(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """A piston engine that idles, accelerates or passes by."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    speed = np.exp(rng.choice([0.01, 0.1, 0.3]) * synth.generate_drift(0.4))
    firing_hz = draw_log_uniform(rng, 22, 110) * speed
    # Cylinder imbalance adds weaker half-order components between the harmonics of the firing rate.
    tone = synth.generate_tone(firing_hz, 1.2) + 0.3 * synth.generate_tone(firing_hz / 2, 1)
    pulses = 1 + rng.uniform(0.2, 0.9) * np.sin(2 * np.pi * np.cumsum(firing_hz) / sample_rate)
    noise = synth.generate_noise(rng.uniform(-7, -3)) * pulses
    distance = (synth.time - rng.uniform(0, duration_s)) * rng.choice([0, 0.3, 0.7])
    return normalize_peak((tone + rng.uniform(0.3, 1.2) * noise) * speed / np.hypot(1, distance))


def synthesize_pass_by(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """The tire noise of a passing vehicle."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    distance = (synth.time - rng.uniform(0.2, 0.8) * duration_s) * draw_log_uniform(rng, 0.4, 2)
    return normalize_peak(synth.generate_noise(rng.uniform(-4, 1)) / (1 + distance**2))


def synthesize_brakes(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """Brake squeal, or the hiss of air brakes."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    progress = np.minimum(synth.time / draw_log_uniform(rng, 0.3, 2.5), 1)
    envelope = np.sin(np.pi * progress ** rng.uniform(0.3, 1))
    if rng.random() < 0.5:
        return normalize_peak(synth.generate_noise(rng.uniform(3, 8)) * envelope)
    pitch_hz = min(draw_log_uniform(rng, 2800, 9000), 0.45 * sample_rate)
    tone = synth.generate_tone(pitch_hz * np.exp(0.004 * synth.generate_drift(5)), 1)
    return normalize_peak(tone * envelope * np.exp(0.6 * synth.generate_drift(8)))


def synthesize_horn(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """One to three bursts of a one- or two-tone car horn."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    pitch_hz = draw_log_uniform(rng, 290, 520) * np.exp(0.002 * synth.generate_drift(3))
    tone = synth.generate_tone(pitch_hz, rng.uniform(0.2, 0.9))
    if rng.random() < 0.7:
        tone += synth.generate_tone(pitch_hz * rng.uniform(1.17, 1.28), 0.6)
    gate, start_s = np.zeros_like(tone), rng.uniform(0, 0.3 * duration_s)
    for _ in range(rng.integers(1, 4)):
        end_s = start_s + draw_log_uniform(rng, 0.1, 1.5)
        gate += np.clip(np.minimum(synth.time - start_s, end_s - synth.time) / 0.015, 0, 1)
        start_s = end_s + rng.uniform(0.06, 0.4)
    return normalize_peak(tone * gate)


def synthesize_siren(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """An emergency vehicle's siren in wail, yelp or two-tone mode."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    mode = rng.choice(["wail", "yelp", "two-tone"], p=[0.6, 0.3, 0.1])
    period_s = {"wail": 4.5, "yelp": 0.3, "two-tone": 1.1}[mode] * rng.uniform(0.65, 1.5)
    phase = (synth.time / period_s + rng.random()) % 1
    if mode == "two-tone":
        sweep = 0.4 * (phase < 0.5)
    else:
        sweep = np.interp(phase, [0, rng.uniform(0.25, 0.6), 1], [0, 1, 0]) ** rng.uniform(0.5, 1)
    pitch_hz = rng.uniform(520, 800) + rng.uniform(550, 950) * sweep
    envelope = np.exp(0.4 * synth.generate_drift(4))
    return normalize_peak(synth.generate_tone(pitch_hz, rng.uniform(1.2, 3)) * envelope)


def synthesize_beeper(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """A truck's reverse beeper."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    pitch_hz = rng.uniform(950, 1500) if rng.random() < 0.75 else rng.uniform(1500, 3200)
    phase = synth.time / rng.uniform(0.55, 1.2) % 1
    gate = np.clip(np.minimum(phase, rng.uniform(0.4, 0.6) - phase) / 0.01, 0, 1)
    tone = synth.generate_tone(pitch_hz, rng.uniform(2, 4))
    return normalize_peak(tone * gate * np.exp(0.3 * synth.generate_drift(1)))


def synthesize_car_alarm(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """A car alarm: fast frequency sweeps, or two alternating tones."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    phase = synth.time * draw_log_uniform(rng, 1.5, 9) % 1
    sweep = [phase, 1 - phase, np.round(phase)][rng.integers(3)]
    pitch_hz = rng.uniform(900, 2000) * (1 + rng.uniform(0.25, 1) * sweep)
    return normalize_peak(synth.generate_tone(pitch_hz, rng.uniform(1, 2)))


def synthesize_impact(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """One to five impacts of one object, some followed by rebounds."""
    impulses = np.zeros(round(duration_s * sample_rate))
    for _ in range(rng.choice([1, 1, 2, 3, 5])):
        offset, amplitude = rng.uniform(0, 0.8) * len(impulses), rng.uniform(0.3, 1)
        for _ in range(rng.choice([1, 1, 2, 4])):
            impulses[int(offset) % len(impulses)] = amplitude
            offset += rng.uniform(0.02, 0.16) * sample_rate
            amplitude *= rng.uniform(0.3, 1.1)
    strike = _synthesize_strike(rng, draw_log_uniform(rng, 0.006, 0.09), sample_rate)
    return normalize_peak(convolve_signal(impulses, strike))


def synthesize_jackhammer(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """Bursts of a pneumatic breaker."""
    return _synthesize_hammering(rng, draw_log_uniform(rng, 13, 30), duration_s, sample_rate)


def synthesize_hoe_ram(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """Bursts of an excavator's hydraulic breaker, slower than a jackhammer."""
    return _synthesize_hammering(rng, draw_log_uniform(rng, 5, 12), duration_s, sample_rate)


def synthesize_rotating_saw(rng: Generator, duration_s: float, sample_rate: int) -> Samples:
    """A circular saw, whose pitch falls and whose noise rises under load."""
    synth = Synthesizer(rng, duration_s, sample_rate)
    load = 1 / (1 + np.exp(-3 * synth.generate_drift(0.8) - 1))
    speed = 1 - rng.uniform(0.05, 0.25) * load + 0.004 * synth.generate_drift(12)
    blade = synth.generate_tone(draw_log_uniform(rng, 1500, 4500) * speed, 1)
    motor = synth.generate_tone(draw_log_uniform(rng, 130, 550) * speed, 0.2)
    noise = synth.generate_noise(rng.uniform(-1, 3)) * load
    return normalize_peak(rng.uniform(0.2, 1) * blade + rng.uniform(0.2, 1) * motor + noise)


def _synthesize_hammering(rng: Generator, rate_hz: float, duration_s: float, sample_rate: int) -> Samples:
    synth = Synthesizer(rng, duration_s, sample_rate)
    strike_count = np.cumsum(rate_hz * np.exp(0.03 * synth.generate_drift(2))) // sample_rate
    gate = (synth.time / rng.uniform(2, 7)) % 1 < rng.uniform(0.55, 1.1)
    impulses = np.diff(strike_count, prepend=-1) * gate * np.exp(0.2 * synth.generate_drift(rate_hz))
    strike = _synthesize_strike(rng, rng.uniform(0.12, 0.4) / rate_hz, sample_rate)
    strikes, exhaust = convolve_signal(impulses, strike), synth.generate_noise(-2) * gate
    return normalize_peak(strikes + rng.uniform(0.05, 0.5) * strikes.std() * exhaust)


def _synthesize_strike(rng: Generator, decay_s: float, sample_rate: int) -> Signal:
    """One strike: a noise burst whose high frequencies decay first, plus the object's resonant modes."""
    synth = Synthesizer(rng, 12 * decay_s, sample_rate)
    body = synth.generate_noise(rng.uniform(-8, -1), ripple_db=6) * np.exp(-synth.time / decay_s)
    attack = synth.generate_noise(rng.uniform(-3, 1)) * np.exp(-3 * synth.time / decay_s)
    modes_hz = np.exp(rng.uniform(np.log(200), np.log(min(6000, sample_rate / 2)), (6, 1)))
    resonance = np.sin(2 * np.pi * modes_hz * synth.time).sum(axis=0) * np.exp(-0.5 * synth.time / decay_s)
    return np.asarray(body + rng.random() * attack + rng.choice([0, 0.05, 0.25]) * resonance)
