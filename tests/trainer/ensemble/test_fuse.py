import logging
import shutil

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from sensord.domain.taxonomy import Taxonomy
from sensord.model.archive import read_model
from tests.support.daemon import SensorClient, run_daemon
from tests.support.labelled import make_dataset
from tests.support.training import load_tiny_recipe
from trainer.cli import app
from trainer.data.read import read_clips
from trainer.ensemble.fuse import compute_tag_weights, fit_weights, fuse_predictions
from trainer.ensemble.fuse_models import GeometricMean
from trainer.pipelines.train import train_recipe
from trainer.scoring.predictions import read_predictions

TWO_TAG_TAXONOMY = Taxonomy.from_names(["a", "b"])
FAST_OVERRIDES = ["width=0.06", "epochs=2", "learning_rate=0.01"]


def run_trainer(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def predict_validation_split(model, sonyc_directory, out):
    run_trainer("predict", model, "--data", sonyc_directory, "--split", "validate", "--out", out)
    return read_predictions(out).probabilities


@pytest.fixture(scope="module")
def submission(sonyc_directory, feature_cache, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "third"
    return train_recipe(
        load_tiny_recipe("liu-submission-3", *FAST_OVERRIDES),
        sonyc_directory,
        out,
        cache_directory=feature_cache,
    ).parent


def test_fuse_predictions_is_weighted_geometric_mean():
    systems = np.array([[[0.9, 0.5], [0.1, np.nan]]])
    assert fuse_predictions(systems, [3, 1], TWO_TAG_TAXONOMY, False)[0] == pytest.approx(
        [0.9**0.75 * 0.1**0.25, 0.5]
    )


@pytest.mark.parametrize("single_label", [False, True])
def test_geometric_mean_head_matches_fuse_predictions(single_label):
    systems = np.array([[[0.9, 0.1], [0.0, 1.0]], [[0.3, 0.7], [0.4, 0.6]]], np.float32)
    head = GeometricMean(compute_tag_weights([3, 1], np.ones((2, 2), bool)), single_label)
    assert head(torch.tensor(systems)).numpy() == pytest.approx(
        fuse_predictions(systems, [3, 1], TWO_TAG_TAXONOMY, single_label), rel=1e-5
    )


@pytest.mark.parametrize("single_label", [False, True])
def test_fit_weights_favors_informative_system(single_label):
    rng = np.random.default_rng(0)
    probabilities = rng.random((2, 1000))
    labels = rng.random(1000) < probabilities[0]
    systems = np.stack([probabilities.T, 1 - probabilities.T], 2)
    weights = fit_weights(
        systems, make_dataset(np.column_stack([labels, ~labels]), single_label=single_label)
    )
    assert weights == pytest.approx([1, 0], abs=0.1)


def test_daemon_output_for_ensemble_matches_fused_prediction_files(
    submission, sonyc_directory, broker, redis_server, tmp_path
):
    files = [tmp_path / f"{name}.csv" for name in ("liu-2", "liu-8", "liu-9")]
    members = [
        predict_validation_split(submission / "members" / file.stem, sonyc_directory, file) for file in files
    ]
    assert np.nanmax(abs(members[0] - members[2])) > 0.01  # Same settings, different seeds.
    run_trainer("fuse", *files, "--weights", "0.4,0.2,0.4", "--out", tmp_path / "fused.csv")
    fused, clips = read_predictions(tmp_path / "fused.csv"), read_clips(sonyc_directory, "validate")
    servers = {"mqtt_url": broker.url, "redis_url": redis_server.url}
    with run_daemon(model=submission / "model.zip", **servers) as daemon, SensorClient(broker.url) as sender:
        for clip in clips:
            context = {part: getattr(clip.context, part) for part in clip.context.__slots__}
            sender.publish_message("3", clip.path.read_bytes(), segment_id=clip.name, **context)
        entries = {entry["segment_id"]: entry for entry in daemon.read_entries("3", len(clips))}
    served = [[float(entries[name].get(key, "nan")) for key in fused.taxonomy.keys] for name in fused.names]
    assert np.array(served) == pytest.approx(fused.probabilities, abs=0.00051, nan_ok=True)


def test_ensemble_trains_only_missing_members(submission, sonyc_directory, feature_cache, caplog):
    recipe = load_tiny_recipe("liu-submission-3", *FAST_OVERRIDES, 'members=["liu-2", "liu-9", "liu-11"]')
    with caplog.at_level(logging.INFO, "trainer"):
        train_recipe(recipe, sonyc_directory, submission.with_name("other"), cache_directory=feature_cache)
    trained = {message.split()[0] for message in caplog.messages if " epoch " in message}
    assert (trained, caplog.text.count("already trained")) == ({"liu-11"}, 2)


@pytest.mark.parametrize("combine", ["fuse", "stack"])
def test_ensemble_keeps_recipe_thresholds_notes_and_license(
    combine, sonyc_directory, feature_cache, tmp_path_factory
):
    metadata_overrides = ["thresholds.coarse.dog=0.777", "licence=Ours alone.", "notes=For the harbour."]
    size_overrides = ['members=["liu-10"]', "weights=[1]", "folds=2", "epochs=1", "precision=float32"]
    recipe = load_tiny_recipe(
        "liu-submission-3", *FAST_OVERRIDES, *size_overrides, *metadata_overrides, f"combine={combine}"
    )
    model = read_model(
        train_recipe(recipe, sonyc_directory, tmp_path_factory.mktemp(combine), cache_directory=feature_cache)
    )
    assert model.manifest.thresholds["coarse.dog"] == 0.777
    assert all(text in model.files["card.md"].decode() for text in ("Ours alone.", "For the harbour."))


def test_fuse_accepts_ensembles_and_different_front_ends(submission, edge_run, sonyc_directory, tmp_path):
    files = [tmp_path / "liu.csv", tmp_path / "edge.csv"]
    for run, file in zip((submission, edge_run), files, strict=True):
        predict_validation_split(run, sonyc_directory, file)
    run_trainer("fuse", *files, "--weights", "1,2", "--out", tmp_path / "files.csv")
    run_trainer("fuse", submission, edge_run / "model.zip", "--weights", "1,2", "--out", tmp_path / "both")
    assert len(read_model(tmp_path / "both/model.zip").manifest.members) == 4
    actual = predict_validation_split(tmp_path / "both", sonyc_directory, tmp_path / "models.csv")
    assert actual == pytest.approx(
        read_predictions(tmp_path / "files.csv").probabilities, abs=1e-5, nan_ok=True
    )

    from_files = run_trainer(
        "fuse", *files, "--annotations", sonyc_directory / "annotations.csv", "--out", tmp_path / "fit.csv"
    )
    from_models = run_trainer(
        "fuse", submission, edge_run, "--data", sonyc_directory, "--out", tmp_path / "fit.zip"
    )
    assert from_files.split()[:4:2] == from_models.split()[:4:2]
    assert float(from_files.split()[2]) > 0.9
    assert read_model(tmp_path / "fit.zip").manifest.scores["coarse"]["micro_auprc"] > 0.9


def test_fuse_rejects_fitting_on_training_clips(submission, edge_run, sonyc_directory, tmp_path):
    options = ["--data", sonyc_directory, "--split", "train", "--out", tmp_path]
    assert "trained on every clip" in run_trainer("fuse", submission, edge_run, *options, exit_code=1)


def test_fuse_rejects_invalid_arguments(edge_run, tmp_path):
    file, out = shutil.copy(edge_run / "validation.csv", tmp_path), tmp_path / "out.csv"
    (tmp_path / "short.csv").write_text("audio_filename,1_engine\n48.wav,0.5\n")
    assert "needs 2 comma-separated numbers" in run_trainer(
        "fuse", file, file, "--weights", "0,4,0,6", "--out", out, exit_code=1
    )
    assert "not both kinds" in run_trainer("fuse", file, edge_run, "--out", out, exit_code=1)
    assert "one of the inputs" in run_trainer("fuse", file, file, "--out", file, exit_code=1)
    assert "lacks clips" in run_trainer("fuse", file, tmp_path / "short.csv", "--out", out, exit_code=1)
    assert not out.exists()
