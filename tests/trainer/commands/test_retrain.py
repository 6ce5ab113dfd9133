import re
import shutil

import pytest
from typer.testing import CliRunner

from sensord.capture.directory import CaptureDirectory
from sensord.domain.context import Context
from sensord.domain.taxonomy import SONYC, Taxonomy
from sensord.model.archive import read_model, write_model
from sensord.model.tagger import Tagger
from tests.support.labelled import write_tones
from tests.support.site import (
    HUM_HZ,
    LOCAL_ENGINE_HZ,
    SIREN_HZ,
    add_labeled_clip,
    add_labeled_site_clips,
    make_tone_audio,
)
from tests.support.training import read_weights
from tests.support.web import add_clip
from trainer.cli import app
from trainer.data.dataset import Clip
from trainer.data.features import hash_content
from trainer.data.taxonomies import write_taxonomy
from trainer.ensemble.fuse_models import fuse_models
from trainer.export.background import BACKGROUND_FILENAME, add_background

CLIP_COUNT = 48


def run_trainer(command, state_dir, *options):
    return CliRunner().invoke(app, [command, "--state-dir", *map(str, [state_dir, *options])])


@pytest.fixture(scope="module")
def incumbent(edge_run, tmp_path_factory):
    model, path = read_model(edge_run / "model.zip"), tmp_path_factory.mktemp("incumbent") / "model.zip"
    files = {name: content for name, content in model.files.items() if name != BACKGROUND_FILENAME}
    write_model(path, model.manifest, {**files, "card.md": b"## Licence\n\nFor tests only."})
    return path


@pytest.fixture
def state_dir(incumbent, tmp_path):
    shutil.copy(incumbent, tmp_path / "model.zip")
    return tmp_path


@pytest.fixture(scope="module")
def retrained_dir(incumbent, tmp_path_factory):
    """A state directory after a promotion."""
    directory = tmp_path_factory.mktemp("retrained")
    shutil.copy(incumbent, directory / "model.zip")
    add_labeled_site_clips(directory, range(CLIP_COUNT))
    result = run_trainer("retrain", directory)
    assert "Promoted edge-retrained@" in result.output, result.output
    return directory


def test_retrain_learns_site_sound_and_retains_unlabeled_tags(incumbent, retrained_dir):
    old, new = Tagger.load(incumbent), Tagger.load(retrained_dir / "model.zip")
    engine, siren = make_tone_audio(100, LOCAL_ENGINE_HZ), make_tone_audio(101, SIREN_HZ)
    assert "coarse.engine" not in old.present(old.tag(engine))
    assert "coarse.engine" in new.present(new.tag(engine))
    assert new.tag(siren)["fine.siren"] > old.tag(siren)["fine.siren"] - 0.1 > 0.5
    assert new.manifest.get_threshold("fine.siren") == old.manifest.get_threshold("fine.siren")


def test_retrain_updates_position_range_and_keeps_license(retrained_dir):
    model = read_model(retrained_dir / "model.zip")
    encoder = model.manifest.members[0].context
    assert encoder.ranges["latitude"] == (51.5, 51.5)
    assert tuple(encoder.encode_context(Context(hour=3))) != encoder.neutral
    assert b"For tests only." in model.files["card.md"]


def test_retrain_retains_time_of_day_dependence(retrained_dir):
    tagger = Tagger.load(retrained_dir / "model.zip")
    night, day = (
        tagger.tag(make_tone_audio(1), Context(week=20, day=3, hour=hour))["coarse.dog"] for hour in (2, 14)
    )
    assert night > day + 0.5


def test_retrain_freezes_first_layers_and_batch_norm_statistics(incumbent, retrained_dir):
    old, new = read_weights(incumbent), read_weights(retrained_dir / "model.zip")
    changed = {name for name in old if not old[name].equal(new[name])}
    assert "towers.0.output.weight" in changed
    assert not [name for name in changed if "running" in name or "trunk.0." in name]


def test_retrain_excludes_held_out_clips_and_deletes_spectrograms(retrained_dir):
    trained_on = read_model(retrained_dir / "model.zip").manifest.training_clips
    hashes = [
        hash_content((retrained_dir / f"captures/audio/clip{n}.flac").read_bytes()) for n in range(CLIP_COUNT)
    ]
    assert [digest in trained_on for digest in hashes] == [n % 3 > 0 for n in range(CLIP_COUNT)]
    assert not list(retrained_dir.rglob("*.npy"))


def test_retrain_requires_new_labels_even_after_rollback(incumbent, retrained_dir, tmp_path):
    directory = shutil.copytree(retrained_dir, tmp_path / "state")
    assert "No new labels" in run_trainer("retrain", directory).output
    assert read_model(incumbent).id in run_trainer("rollback", directory).output
    add_labeled_site_clips(directory, [CLIP_COUNT])
    assert "Only 1 of the 5 new labels" in run_trainer("retrain", directory).output
    assert (directory / "model.zip").read_bytes() == incumbent.read_bytes()


@pytest.mark.parametrize("clips", [0, 24])
def test_retrain_skips_with_too_few_labels(tmp_path, clips):
    add_labeled_site_clips(tmp_path, range(clips))
    result = run_trainer("retrain", tmp_path)
    assert result.exit_code == 0
    assert "Too few labels: " in result.output
    assert (
        f"Of {clips} labeled clips, {clips * 2 // 3} are for training, {clips // 3} are held" in result.output
    )
    assert not (tmp_path / "model.zip").exists()


def test_retrain_deletes_work_directory_of_killed_process(tmp_path):
    (tmp_path / "retraining/work").mkdir(parents=True)
    (tmp_path / "retraining/work/clip.npy").touch()
    assert "Too few labels" in run_trainer("retrain", tmp_path).output
    assert not list(tmp_path.rglob("*.npy"))


def test_retrain_rejects_candidate_trained_on_shuffled_labels(incumbent, state_dir):
    add_labeled_site_clips(state_dir, range(CLIP_COUNT), shuffled=True)
    output = run_trainer("retrain", state_dir).output
    assert "The candidate is rejected" in output
    assert "mean ROC AUC on the training clips" in output
    assert (state_dir / "model.zip").read_bytes() == incumbent.read_bytes()
    assert "No new labels" in run_trainer("retrain", state_dir).output


def test_retrain_no_promote_writes_only_ensemble_candidate(incumbent, tmp_path):
    fuse_models([incumbent, incumbent], [1, 1], tmp_path / "pair.zip", "pair")
    before = (tmp_path / "pair.zip").read_bytes()
    add_labeled_site_clips(tmp_path, range(CLIP_COUNT))
    result = run_trainer("retrain", tmp_path, "--model", tmp_path / "pair.zip", "--no-promote")
    assert "would be promoted" in result.output
    assert len(read_model(tmp_path / "retraining/candidate.zip").manifest.members) == 2
    assert (tmp_path / "pair.zip").read_bytes() == before
    assert not (tmp_path / "retraining/tried.json").exists()


def add_tone_background(model_path, sonyc_directory):
    add_background(
        model_path, {"streets": [Clip(p.name, p) for p in sorted(sonyc_directory.glob("audio/*"))]}
    )


@pytest.mark.parametrize("has_background", [True, False])
def test_negative_labels_alone_remove_false_positives(incumbent, state_dir, sonyc_directory, has_background):
    if has_background:
        add_tone_background(state_dir / "model.zip", sonyc_directory)
    for index in range(CLIP_COUNT):
        add_labeled_clip(state_dir, index, make_tone_audio(index, HUM_HZ), [])
    output = run_trainer("retrain", state_dir).output
    assert "Promoted" in output, output
    assert re.search(r"coarse.engine +0 -> 0 of 0 +1\d -> 0 of 16", output)
    tagger = Tagger.load(state_dir / "model.zip")
    assert "fine.siren" in tagger.present(tagger.tag(make_tone_audio(101, SIREN_HZ)))
    assert not has_background or "coarse.engine" in tagger.present(tagger.tag(make_tone_audio(101, 200)))
    old, new = read_weights(incumbent), read_weights(state_dir / "model.zip")
    assert has_background == all(old[name].equal(new[name]) for name in old if ".trunk." in name)
    assert has_background == (BACKGROUND_FILENAME in read_model(state_dir / "model.zip").files)


def test_retrain_names_lack_of_sources_rather_than_labels(state_dir):
    for index in range(60):
        write_tones(state_dir / f"external/{index}.wav", 200, seed=index + 1000)
    rows = "".join(f"{index}.wav,engine,{index % 2},{('train', 'val')[index % 2]}\n" for index in range(60))
    (state_dir / "external/labels.csv").write_text("file,label,group,split\n" + rows)
    output = run_trainer("retrain", state_dir, "--data", state_dir / "external").output
    assert output.startswith("Too few sources")
    assert "its 30 clips are from 1" in output, output


def test_retrain_adds_tag_only_with_negatives_for_its_threshold(state_dir, sonyc_directory):
    for index in range(60):
        name = ("kettle", "engine")[index % 2]
        write_tones(state_dir / f"external/{name}/{index}.wav", (9000, 200)[index % 2], seed=index)
    write_taxonomy(state_dir / "tags.yaml", Taxonomy(coarse=SONYC.coarse | {"9": "kettle"}, fine=SONYC.fine))
    options = "--data", state_dir / "external", "--taxonomy", state_dir / "tags.yaml"
    assert "needs 50 labeled captures" in run_trainer("retrain", state_dir, *options).output
    add_tone_background(state_dir / "model.zip", sonyc_directory)
    result = run_trainer("retrain", state_dir, *options)
    assert "Promoted" in result.output, result.output
    tagger = Tagger.load(state_dir / "model.zip")
    assert (
        tagger.tag(make_tone_audio(1, 9000))["coarse.kettle"]
        > tagger.tag(make_tone_audio(1, 200))["coarse.kettle"] + 0.2
    )
    assert tagger.tag(make_tone_audio(1, SIREN_HZ))["fine.siren"] > 0.5
    assert "Ungrouped split" in result.output
    for pitches_hz in ([], [1000], [SIREN_HZ], [1000, SIREN_HZ]):
        assert "coarse.kettle" not in tagger.present(tagger.tag(make_tone_audio(2, *pitches_hz)))


def test_retrain_warns_if_daemon_serves_another_model(tmp_path, caplog):
    add_clip(CaptureDirectory(tmp_path / "captures"), "late", model="other@1", captured_at=2**42)
    run_trainer("retrain", tmp_path)
    assert "seems to serve other@1" in caplog.text


def test_retrain_rejects_missing_state_directory(tmp_path):
    result = run_trainer("retrain", tmp_path / "missing")
    assert result.exit_code == 1
    assert "does not exist" in result.output
