"""Golden-output test that ties `FEATURE_VERSION` to the output of decoding and the front end.

If it fails after an intended change, existing feature caches are stale. Increment `FEATURE_VERSION`, run this
file as a script to write the new golden file, and delete the old one.
"""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sensord.audio.frontend import FrontEnd
from trainer.data.dataset import Clip
from trainer.data.features import FEATURE_VERSION, extract_features

GOLDEN_PATH = Path(__file__).with_name(f"golden_features_v{FEATURE_VERSION}.npz")
# File name: sample rate, duration in seconds, channel gains, and front end overrides.
CASES = {
    "repeat_padding.wav": (32_000, 0.3, [1], {}),
    "minimum_padding.wav": (16_000, 0.3, [1], {"pad": "minimum"}),
    "stereo_resampling.flac": (44_100, 1.2, [1, 0.5], {}),
    "dead_channel.wav": (48_000, 0.6, [1, 0], {"scale": "relative"}),
    "silence_removal.wav": (32_000, 3, [1], {"remove_silence": True}),
    "dropout.wav": (32_000, 1.5, [1], {}),
    "segmentation.flac": (8_000, 20.2, [1], {"frames": 320, "bands": 4}),
}


def compute_features(name, directory):
    """Return the cached features of a chirp over noise, whose middle third is attenuated by 60 dB."""
    sample_rate, duration_s, gains, overrides = CASES[name]
    time_s = np.arange(round(sample_rate * duration_s)) / sample_rate
    samples = 0.3 * np.sin(2 * np.pi * (200 + 1500 * time_s / duration_s) * time_s)
    samples += np.random.RandomState(0).normal(0, 0.05, len(time_s))  # This stream is stable across versions.
    samples[len(samples) // 3 : 2 * len(samples) // 3] *= 0 if name == "dropout.wav" else 1e-3
    soundfile.write(directory / name, np.outer(samples, gains), sample_rate, "PCM_24")
    front_end = FrontEnd(**{"frames": 32, "bands": 16} | overrides)
    return extract_features([Clip(name, directory / name)], front_end, directory / "cache")[0]


@pytest.mark.parametrize("name", CASES)
def test_extract_features_matches_golden_output(tmp_path, name):
    with np.load(GOLDEN_PATH) as golden:
        # The tolerance is just over one float16 step at -100 dB, since rounding varies between CPUs.
        np.testing.assert_allclose(compute_features(name, tmp_path), golden[name], atol=0.07, strict=True)


def test_cache_directory_depends_on_feature_version(tmp_path, monkeypatch):
    current = extract_features([], FrontEnd(), tmp_path).directory
    monkeypatch.setattr("trainer.data.features.FEATURE_VERSION", FEATURE_VERSION + 1)
    assert extract_features([], FrontEnd(), tmp_path).directory != current


if __name__ == "__main__":
    # Mode "x" fails if the file exists, so new output requires a new version.
    with tempfile.TemporaryDirectory() as temporary_directory, GOLDEN_PATH.open("xb") as file:
        arrays = {name: compute_features(name, Path(temporary_directory)) for name in CASES}
        np.savez_compressed(file, **arrays)
