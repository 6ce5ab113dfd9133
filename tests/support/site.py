"""Captured and labeled clips from a simulated site that the test model misclassifies."""

import numpy as np

from sensord.audio.decode import Audio
from sensord.capture.clip import CapturedClip
from sensord.capture.directory import CaptureDirectory
from sensord.capture.split import GAP_MS, HELD_OUT_MS, PERIOD_MS
from sensord.domain.context import Context
from tests.support.labelled import SAMPLE_RATE

START_MS = 1_750_000_000_000 // PERIOD_MS * PERIOD_MS
HUM_HZ, SIREN_HZ, LOCAL_ENGINE_HZ = 300, 4000, 9000


def compute_recorded_at(index):
    """Return a time such that every third clip is held out, and each three clips share one period."""
    return START_MS + index // 3 * PERIOD_MS + (HELD_OUT_MS + GAP_MS) * (index % 3 > 0) + index


def make_tone_audio(index, *pitches_hz, seconds=0.5):
    rng, time = np.random.default_rng(index), np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    tones = sum(0.1 * np.sin(2 * np.pi * hz * time) for hz in pitches_hz)
    return Audio((rng.normal(0, 0.01, len(time)) + tones).astype(np.float32), SAMPLE_RATE)


def make_site_audio(index, seconds=0.5):
    """Return the site's engine (a false negative) for an even index, and a hum (a false positive) for odd."""
    return make_tone_audio(index, HUM_HZ if index % 2 else LOCAL_ENGINE_HZ, seconds=seconds)


def add_labeled_clip(state_dir, index, audio, tags, reason="random"):
    clip = CapturedClip(
        name=f"clip{index}",
        sensor_id=str(index % 2),
        recorded_at=compute_recorded_at(index),
        captured_at=compute_recorded_at(index),
        timezone="UTC",
        context=Context(2025, 24, 6, 15, 51.5, -0.12),
        reason=reason,
        model="test@1",
        probabilities={},
        suggested=(),
    )
    directory = CaptureDirectory(state_dir / "captures")
    directory.add_clip(clip, audio)
    directory.set_labels(clip.name, tags)


def add_labeled_site_clips(state_dir, indices, shuffled=False):
    for index in indices:
        # Shuffled training labels are positive for exactly half of each sound class.
        is_engine = index // 12 % 2 if shuffled and index % 3 else index % 2 == 0
        add_labeled_clip(state_dir, index, make_site_audio(index), ["coarse.engine"] * is_engine)
