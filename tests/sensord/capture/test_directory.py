import stat

import numpy as np
import pytest

from sensord.audio.decode import Audio, decode
from sensord.capture.directory import CaptureDirectory
from sensord.domain.taxonomy import SONYC, Taxonomy
from sensord.util.errors import DatasetError
from tests.support.web import add_clip
from trainer.data.read import read_dataset

NOISE = Audio(np.random.default_rng(0).normal(0, 1e-3, 8000).astype(np.float32), 16_000)


@pytest.fixture
def directory(tmp_path):
    return CaptureDirectory(tmp_path / "captures")


def test_trainer_reads_labeled_clips(directory):
    first = add_clip(directory, "a", sensor_id='=1+1,"é"', reason="uncertain")
    add_clip(directory, "b")
    add_clip(directory, "unlabeled")
    directory.set_labels("a", ["fine.siren", "coarse.engine"])
    directory.set_labels("b", [])

    dataset = read_dataset(directory.path)
    assert [(clip.name, clip.capture) for clip in dataset.clips] == [
        ("a.flac", "uncertain"),
        ("b.flac", "random"),
    ]
    assert dataset.clips[0].context == first.context
    assert first.sensor_id in dataset.clips[0].group
    assert "\"'=1+1" in (directory.path / "annotations.csv").read_text()
    keys = np.array(SONYC.keys)
    assert set(keys[dataset.targets[0] > 0]) == {"coarse.engine", "coarse.alert-signal", "fine.siren"}
    # coarse.engine has no fine label, so its children are unknown.
    assert list(keys[~dataset.labeled[0]]) == [
        key for key in keys if key.startswith("fine.") and "engine" in key
    ]
    assert dataset.labeled[1].all()
    assert not dataset.targets[1].any()


def test_labels_survive_taxonomy_change(directory):
    clip = add_clip(directory, "a")
    directory.set_labels("a", ["coarse.dog"])
    directory.add_clip(
        clip.model_copy(update={"name": "b"}), NOISE, Taxonomy.from_names(["dog", 'café "bell"'])
    )
    dataset = read_dataset(directory.path)
    assert dataset.taxonomy.keys == ("coarse.dog", 'coarse.café "bell"')
    assert (dataset.targets[0, 0], dataset.labeled[0].tolist()) == (1, [True, False])


def test_add_clip_preserves_low_level_audio_and_restricts_permissions(directory):
    clip = add_clip(directory, "a").model_copy(update={"name": "b"})
    directory.add_clip(clip, NOISE)
    stored = decode(directory.get_audio_path(clip).read_bytes()).samples
    assert np.std(stored - NOISE.samples) < 1e-7
    assert stat.S_IMODE(directory.path.stat().st_mode) == 0o700


def test_add_clip_keeps_labels_of_existing_clip(directory):
    add_clip(directory, "a")
    directory.set_labels("a", ["coarse.dog"])
    add_clip(directory, "a")
    assert directory.read_clip("a").labels["coarse.dog"]


def test_remove_clips_deletes_annotations_and_orphaned_audio(directory):
    add_clip(directory, "a")
    directory.set_labels("a", [])
    for filename in ("orphan.flac", ".1234.temporary.flac"):
        (directory.path / "audio" / filename).write_bytes(b"x")
    directory.remove_clips(lambda clips: clips)
    assert {path.name for path in directory.path.rglob("*.*")} == {"format.json", "taxonomy.toml"}


def test_corrupt_record_is_skipped_and_its_audio_is_kept(directory, caplog):
    corrupt_clip = add_clip(directory, "a")
    add_clip(directory, "b")
    (directory.path / "clips/a.json").write_text("{")
    assert [clip.name for clip in directory.remove_clips(lambda clips: clips)] == ["b"]
    assert directory.get_audio_path(corrupt_clip).exists()
    assert "a.json is corrupt" in caplog.text


def test_newer_format_version_is_rejected(directory):
    add_clip(directory, "a")
    (directory.path / "format.json").write_text('{"version": 2}')
    for operation in (
        directory.list_clips,
        lambda: directory.remove_clips(lambda clips: clips),
        lambda: add_clip(directory, "b"),
    ):
        with pytest.raises(DatasetError, match="format 1"):
            operation()
