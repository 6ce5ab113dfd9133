import json
import logging
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from sensord.audio.decode import decode
from sensord.domain.context import Context
from sensord.model.archive import read_model
from sensord.model.tagger import Tagger
from sensord.util.errors import DatasetError
from tests.support.servers import wait_until
from tests.support.training import (
    TINY_OVERRIDES,
    has_same_weights,
    load_tiny_recipe,
    read_weights,
    to_set_options,
)
from trainer.data.read import read_dataset
from trainer.examples.task import build_dataset_tasks
from trainer.pipelines.train import exclude_pretraining_clips, read_teacher_labels, train_recipe
from trainer.scoring.predictions import read_predictions, write_predictions
from trainer.training import distributed
from trainer.training.checkpoint import Checkpoint, compute_fingerprint
from trainer.training.finalize import select_best_epochs
from trainer.training.loop import train_network
from trainer.training.optimizer import compute_learning_rate_factor

ALL_TRAINING_OPTIONS = ["mixup=1", "spec_augment=true", "loss_monitor=true", "balanced=true", "best_epochs=2"]


@pytest.fixture(scope="module", params=["cyclic", "raw"])
def tag_with_context(request, sonyc_directory, feature_cache, edge_run, tmp_path_factory):
    """Return a function that tags one validation clip in a given context, for each context encoding."""
    model = edge_run / "model.zip"
    if request.param == "raw":
        recipe = load_tiny_recipe("liu-10", "epochs=10", "learning_rate=0.01", "best_epochs=0")
        model = train_recipe(
            recipe, sonyc_directory, tmp_path_factory.mktemp("raw"), cache_directory=feature_cache
        )
    tagger, audio = Tagger.load(model, "cpu"), decode((sonyc_directory / "audio/57.wav").read_bytes())
    return lambda **context: tagger.tag(audio, Context(**context))


def test_model_uses_context_when_labels_depend_on_it(tag_with_context):
    assert (
        tag_with_context(hour=14)["coarse.dog"]
        < 0.2
        < tag_with_context()["coarse.dog"]
        < 0.8
        < tag_with_context(hour=2)["coarse.dog"]
    )


def test_model_ignores_out_of_range_position_and_year(tag_with_context):
    assert (
        tag_with_context(latitude=48.85, longitude=2.35) == tag_with_context(year=2031) == tag_with_context()
    )
    assert (
        tag_with_context(latitude=48.85, longitude=2.35, year=2031, hour=2)
        == tag_with_context(hour=2)
        != tag_with_context()
    )


def test_train_recipe_scores_validation_with_and_without_context(edge_run):
    assert read_model(edge_run / "model.zip").manifest.scores["coarse"]["micro_f1"] == 1
    assert "without context" in (edge_run / "report.html").read_text()
    assert read_predictions(edge_run / "validation.csv").names == tuple(f"{row}.wav" for row in range(48, 64))


def test_train_recipe_resumes_killed_run_to_same_weights(sonyc_directory, feature_cache, tmp_path, caplog):
    assignments, output_path = [*ALL_TRAINING_OPTIONS, "epochs=12"], tmp_path / "killed"
    command = [
        "train",
        "edge",
        "--data",
        sonyc_directory,
        "--out",
        output_path,
        "--cache",
        feature_cache,
        *to_set_options(TINY_OVERRIDES + assignments),
    ]
    with subprocess.Popen([sys.executable, "-m", "trainer", *command]) as process:
        try:
            wait_until(
                lambda: process.poll() is not None or any(output_path.glob("checkpoints/*/state.pt")), 120
            )
        finally:
            process.kill()
    assert not (output_path / "model.zip").exists()
    with caplog.at_level(logging.INFO, "trainer"):
        resumed = train_recipe(
            load_tiny_recipe("edge", *assignments),
            sonyc_directory,
            output_path,
            cache_directory=feature_cache,
        )
    assert "Resuming after epoch" in caplog.text
    uninterrupted = train_recipe(
        load_tiny_recipe("edge", *assignments),
        sonyc_directory,
        tmp_path / "unbroken",
        cache_directory=feature_cache,
    )
    assert has_same_weights(read_weights(resumed), read_weights(uninterrupted))


def test_train_command_exports_under_torchrun(sonyc_directory, feature_cache, tmp_path):
    options = to_set_options(
        [*TINY_OVERRIDES, *ALL_TRAINING_OPTIONS, "epochs=6", "batch_size=7", "learning_rate=0.01"]
    )
    command = [
        "-m",
        "trainer",
        "train",
        "liu-1",
        "--data",
        sonyc_directory,
        "--out",
        tmp_path,
        "--cache",
        feature_cache,
        *options,
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    cpu_environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [*torchrun, *loopback, *command], env=cpu_environment, capture_output=True, text=True, timeout=400
    )
    assert process.returncode == 0, process.stderr
    assert (process.stdout.count("Wrote"), process.stderr.count("epoch 1/6")) == (1, 1)
    history = json.loads((tmp_path / "run.json").read_text())["history"]
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    assert "fine.siren" in Tagger.load(tmp_path / "model.zip", "cpu").keys


def test_fingerprint_changes_with_labels_and_recipe(sonyc_directory, feature_cache):
    dataset, recipe = read_dataset(sonyc_directory), load_tiny_recipe("edge")
    (task,), (same,) = (build_dataset_tasks(recipe, dataset, feature_cache) for _ in range(2))
    (other,) = build_dataset_tasks(recipe, dataset.replace_targets(dataset.targets[::-1]), feature_cache)
    assert (
        compute_fingerprint(recipe, task)
        == compute_fingerprint(recipe, same)
        != compute_fingerprint(recipe, other)
    )
    assert compute_fingerprint(recipe, task) != compute_fingerprint(load_tiny_recipe("edge", "seed=1"), task)


def test_fingerprint_ignores_key_order(sonyc_directory, feature_cache):
    (task,) = build_dataset_tasks(load_tiny_recipe("edge"), read_dataset(sonyc_directory), feature_cache)
    keys = ["scenes.count=5", "scenes.short=0"]
    assert compute_fingerprint(load_tiny_recipe("edge", *keys), task) == compute_fingerprint(
        load_tiny_recipe("edge", *keys[::-1]), task
    )


def test_train_recipe_only_exports_after_post_training_key_changes(
    sonyc_directory, feature_cache, tmp_path, caplog
):
    before = read_weights(
        train_recipe(
            load_tiny_recipe("edge", "epochs=1"), sonyc_directory, tmp_path, cache_directory=feature_cache
        )
    )
    caplog.clear()
    with caplog.at_level(logging.INFO, "trainer"):
        recipe = load_tiny_recipe("edge", "epochs=1", "notes=New notes.", "thresholds.coarse.dog=0.9")
        model = train_recipe(recipe, sonyc_directory, tmp_path, cache_directory=feature_cache)
    assert "epoch 1/1" not in caplog.text
    assert has_same_weights(before, read_weights(model))
    assert read_model(model).manifest.get_threshold("coarse.dog") == 0.9


def test_exclude_pretraining_clips_filters_validation_set(edge_run, sonyc_directory, feature_cache):
    dataset, init_assignment = read_dataset(sonyc_directory), f"init={edge_run / 'model.zip'}"
    clips = [
        replace(clip, split="validate" if 40 <= row < 56 else "train")
        for row, clip in enumerate(dataset.clips)
    ]
    recipe, fold_recipe = (
        load_tiny_recipe("edge", init_assignment),
        load_tiny_recipe("edge", init_assignment, "folds=2"),
    )
    (task,) = exclude_pretraining_clips(
        recipe, build_dataset_tasks(recipe, replace(dataset, clips=tuple(clips)), feature_cache)
    )
    assert task.validation.dataset.names == dataset.names[48:56]
    with pytest.raises(DatasetError, match="no fold could hold them out"):
        exclude_pretraining_clips(fold_recipe, build_dataset_tasks(fold_recipe, dataset, feature_cache))


def test_train_network_averages_best_epochs(sonyc_directory, feature_cache, tmp_path):
    recipe = load_tiny_recipe("liu-10", "epochs=4", "best_epochs=2")
    (task,) = build_dataset_tasks(recipe, read_dataset(sonyc_directory), feature_cache)
    result = train_network(recipe, task, tmp_path)
    best_epochs, scores = select_best_epochs(recipe, result.history), [row["score"] for row in result.history]
    assert sorted(scores[epoch - 1] for epoch in best_epochs) == sorted(scores)[2:]
    first, second = map(Checkpoint.from_recipe(recipe, task, tmp_path).load_weights, best_epochs)
    for name, weight in result.network.named_parameters():
        assert torch.allclose(weight, (first[name] + second[name]) / 2)
    assert result.network.towers[0].trunk[1].num_batches_tracked == 6  # Recomputed in one pass.


def test_train_network_reduces_loss_in_mixed_precision(sonyc_directory, feature_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "get_half_dtype", lambda: torch.bfloat16)
    recipe = load_tiny_recipe("liu-10", "width=0.06", "network.recurrent=64", "mixup=0", "learning_rate=0.01")
    history = train_network(
        recipe, *build_dataset_tasks(recipe, read_dataset(sonyc_directory), feature_cache), tmp_path
    ).history
    assert history[-1]["train_loss"] < history[0]["train_loss"]


def test_muon_trains_dense_layers_in_float16_with_all_convolutions_frozen(
    sonyc_directory, feature_cache, tmp_path, monkeypatch
):
    monkeypatch.setattr(distributed, "get_half_dtype", lambda: torch.float16)
    recipe = load_tiny_recipe("edge", "frozen_layers=99", "mixup=0", "warmup_steps=0", "width=0.06")
    (task,) = build_dataset_tasks(recipe, read_dataset(sonyc_directory), feature_cache)
    history = train_network(recipe, task, tmp_path).history
    assert history[-1]["train_loss"] < history[0]["train_loss"]


def test_precomputed_probabilities_fill_only_unknown_training_labels(
    sonyc_directory, feature_cache, tmp_path
):
    dataset = read_dataset(sonyc_directory)
    labels = dataset.labels.copy()
    labels[::2, 0] = np.nan
    dataset = replace(dataset, labels=labels)
    write_predictions(tmp_path / "teacher.csv", dataset.names, dataset.taxonomy, np.full(labels.shape, 0.25))
    recipe = load_tiny_recipe("edge", "target_threshold=0", "distillation.probabilities=teacher.csv")
    (task,) = build_dataset_tasks(
        recipe, dataset, feature_cache, read_teacher_labels(recipe, tmp_path, dataset)
    )
    assert task.training_dataset.labels[:4, 0].tolist() == [0.25, 1, 0.25, 1]
    assert np.isnan(task.validation.dataset.labels[::2, 0]).all()


def test_train_recipe_writes_member_and_predictions_per_fold(sonyc_directory, feature_cache, tmp_path):
    model = train_recipe(
        load_tiny_recipe("edge", "folds=3", "epochs=1", "precision=float32"),
        sonyc_directory,
        tmp_path,
        cache_directory=feature_cache,
    )
    assert len(read_model(model).manifest.members) == 3
    assert sorted(read_predictions(tmp_path / "out_of_fold.csv").names) == sorted(
        f"{n}.wav" for n in range(48)
    )
    assert not has_same_weights(read_weights(model, 0), read_weights(model, 1))


def test_build_dataset_tasks_drops_empty_clips_only_if_configured(sonyc_directory, feature_cache):
    dataset = read_dataset(sonyc_directory)
    votes = dataset.replace_targets(dataset.targets / 3)
    soft, hard = (
        build_dataset_tasks(load_tiny_recipe(name), votes, feature_cache)[0].source
        for name in ("liu-1", "liu-2")
    )
    assert (len(soft), soft.targets.max()) == (48, np.float32(1 / 3))
    assert (len(hard), hard.targets.max()) == (dataset.has_tags[:48].sum(), 1)
    assert len(hard) < 48


def test_build_dataset_tasks_rejects_data_without_positives(sonyc_directory, feature_cache):
    dataset = read_dataset(sonyc_directory)
    with pytest.raises(DatasetError, match="insufficient training data"):
        build_dataset_tasks(
            load_tiny_recipe("edge"), dataset.replace_targets(dataset.targets * 0), feature_cache
        )


def test_step_schedule_decays_every_second_epoch():
    assert [compute_learning_rate_factor(load_tiny_recipe("liu-1"), epoch, 3, 10) for epoch in range(5)] == [
        1,
        1,
        0.9,
        0.9,
        0.9**2,
    ]
