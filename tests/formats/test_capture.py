"""The capture directory, as commit 6790f67 wrote it.

That commit added three clips of a 0.25 s, 1 kHz tone with the SONYC taxonomy. It labelled "siren" with
fine.siren and coarse.engine, labelled "negative" with no tags, and did not label "unlabelled".
"""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from sensord.audio.decode import decode
from sensord.capture.directory import CaptureDirectory
from sensord.domain.context import Context
from sensord.domain.taxonomy import SONYC

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures/v1/capture"
START_MS = 1_748_779_200_000
PRESENT_TAGS = {"siren": ["fine.siren", "coarse.engine"], "negative": []}


@pytest.fixture
def directory(tmp_path):
    return CaptureDirectory(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "captures"))


def test_clips_load_with_every_field(directory):
    siren, negative, unlabeled = directory.list_clips()
    assert (siren.name, siren.sensor_id, siren.timezone) == ("siren", '=é,"7"', "Europe/Paris")
    assert (siren.recorded_at, siren.captured_at) == (START_MS, START_MS + 15_000)
    assert (siren.reason, siren.uncertain_tag, siren.model) == ("uncertain", "fine.siren", "test@1")
    assert siren.probabilities == {"coarse.engine": 0.6, "fine.siren": 0.45}
    assert siren.suggested == ("coarse.engine",)
    assert (siren.context, negative.context) == (Context(2025, 22, 6, 12, 40.73, -73.99), Context())
    present_tags = {key for key, is_present in siren.labels.items() if is_present}
    assert present_tags == {"coarse.engine", "coarse.alert-signal", "fine.siren"}
    assert "fine.small-sounding-engine" not in siren.labels
    assert negative.labels == dict.fromkeys(SONYC.keys, False)
    assert unlabeled.labels is None


def test_taxonomy_and_audio_load(directory):
    assert directory.read_taxonomy() == SONYC
    expected = 0.01 * np.sin(np.arange(4000) * np.pi / 8)
    for clip in directory.list_clips():
        audio = decode(directory.get_audio_path(clip).read_bytes())
        np.testing.assert_allclose(audio.samples, expected, atol=1e-5)


def test_writing_same_clips_reproduces_fixture(directory, tmp_path):
    copy = CaptureDirectory(tmp_path / "copy")
    for clip in directory.list_clips():
        copy.add_clip(clip, decode(directory.get_audio_path(clip).read_bytes()))
    for name, present_tags in PRESENT_TAGS.items():
        copy.set_labels(name, present_tags)
    for name in (
        "format.json",
        "annotations.csv",
        *(f"clips/{clip.name}.json" for clip in copy.list_clips()),
    ):
        assert (copy.path / name).read_bytes() == (FIXTURE_DIRECTORY / name).read_bytes()
    actual, expected = ((path / "taxonomy.toml").read_text() for path in (copy.path, FIXTURE_DIRECTORY))
    assert tomllib.loads(actual) == tomllib.loads(expected)
