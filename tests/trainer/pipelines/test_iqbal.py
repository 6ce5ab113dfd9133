"""End-to-end tests of Iqbal's system: the paper's tables, training, stacking, relabeling and serving."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from sensord.domain.taxonomy import Taxonomy
from sensord.model.archive import read_model
from tests.support.daemon import SensorClient, run_daemon
from tests.support.labelled import write_files, write_tones
from tests.support.sounds import encode_audio, make_noise, make_tone
from trainer.cli import app
from trainer.data.read import read_dataset
from trainer.nets.network import Network
from trainer.recipe import load_recipe
from trainer.scoring.predictions import read_predictions

PITCHES_HZ = {"low": 300, "middle": 1500, "high": 6000}
TINY_OVERRIDES = [
    "width=0.0625",
    "folds=2",
    "epochs=4",
    "batch_size=4",
    "learning_rate=0.005",
    "precision=float32",
]


def invoke_trainer(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def invoke_train(recipe, data, output_path, *settings):
    invoke_trainer(
        "train",
        recipe,
        "--data",
        data,
        "--out",
        output_path,
        *(f"--set={assignment}" for assignment in [*TINY_OVERRIDES, *settings]),
    )
    return output_path


@pytest.mark.parametrize("config", "ab")
@pytest.mark.parametrize("name", ["vgg13", "crnn", "gcnn", "gcrnn"])
def test_networks_match_table_3_shapes(name, config):
    recipe, classes = load_recipe(f"iqbal-{name}-{config}"), Taxonomy.from_names(map(str, range(41)))
    front_end = recipe.front_end
    assert (front_end.window, front_end.hop) == {"a": (1024, 512), "b": (512, 256)}[config]
    assert (recipe.batch_size, recipe.learning_rate, recipe.decay, recipe.decay_every) == (
        128,
        0.0005,
        0.9,
        2,
    )

    with torch.device("meta"):  # Computes shapes only.
        tower = Network(recipe.architecture, front_end.bands, classes, classes.keys, True).towers[0]
        feature_maps, pooled = torch.zeros(2, 1, front_end.frames, front_end.bands), []
    assert feature_maps.shape[2:] == (128, 64)
    for layer in tower.trunk:
        feature_maps = layer(feature_maps)
        pooled += [tuple(feature_maps.shape[1:])] * isinstance(layer, nn.MaxPool2d)
    assert pooled == [(64, 64, 32), (128, 32, 16), (256, 16, 8), (512, 8, 4), (512, 4, 2)]

    one_layer = [nn.Conv2d, nn.GLU if name.startswith("g") else nn.ReLU, nn.BatchNorm2d]
    assert [type(layer) for layer in tower.trunk] == [*one_layer, *one_layer, nn.MaxPool2d] * 5
    assert {layer.kernel_size for layer in tower.trunk if isinstance(layer, nn.Conv2d)} == {(3, 3)}
    gru = tower.gru and (tower.gru.hidden_size, tower.gru.bidirectional)
    assert gru == ((512, True) if "r" in name else None)
    assert (tower.hidden, tower.output.out_features) == (None, 41)


def test_stack_recipes_have_published_members():
    four, eight = ({member.name for member in load_recipe(f"iqbal-stack-{size}").members} for size in (4, 8))
    assert len(eight) == 8
    assert four == {name for name in eight if name.startswith("iqbal-gc")}


@pytest.fixture(scope="module")
def kaggle_directory(tmp_path_factory):
    """Tones in FSDKaggle2018's layout. A third are unverified, and low-0.wav has the wrong label."""
    directory, rows = tmp_path_factory.mktemp("kaggle"), ["fname,label,manually_verified"]
    for label, hz in PITCHES_HZ.items():
        for index in range(12):
            write_tones(directory / f"audio_train/{label}-{index}.wav", hz, seed=index)
            rows.append(
                f"{label}-{index}.wav,{'high' if (hz, index) == (300, 0) else label},{int(index > 3)}"
            )
    return write_files(directory, {"train.csv": "\n".join(rows)})


@pytest.fixture(scope="module")
def stack_run(kaggle_directory, tmp_path_factory):
    members = 'members=["iqbal-gcrnn-a", "iqbal-vgg13-b"]'
    return invoke_train("iqbal-stack-8", kaggle_directory, tmp_path_factory.mktemp("runs") / "stack", members)


def test_daemon_serves_stack_with_same_probabilities_as_predict(stack_run, tmp_path, broker, redis_server):
    silence = np.zeros(3 * 48_000, np.float32)
    signals = {
        "0.5s": make_tone(300, 0.5) + make_noise(0.5, rms=0.01),
        "2.3s": make_tone(1500, 2.3) + make_noise(2.3, rms=0.01),
        "30s": np.concatenate(
            [silence, make_tone(6000, 19), silence, make_tone(300, 2) + make_noise(2), silence]
        ),
        "quiet": make_noise(7, rms=1e-3),
    }
    for name, samples in signals.items():
        (tmp_path / f"{name}.wav").write_bytes(encode_audio(samples))
    invoke_trainer(
        "predict", stack_run / "model.zip", "--data", tmp_path, "--out", tmp_path / "predicted.csv"
    )
    predicted = read_predictions(tmp_path / "predicted.csv")
    expected = predicted.align_rows([f"{name}.wav" for name in signals])

    servers = {"mqtt_url": broker.url, "redis_url": redis_server.url}
    with run_daemon(**servers, model=stack_run / "model.zip") as daemon, SensorClient(broker.url) as sender:
        for name in signals:
            sender.publish_message("41", (tmp_path / f"{name}.wav").read_bytes(), segment_id=name)
        entries = {entry["segment_id"]: entry for entry in daemon.read_entries("41", len(signals))}
    served = [[float(entries[name][key]) for key in predicted.taxonomy.keys] for name in signals]
    np.testing.assert_allclose(served, expected, atol=0.00051)
    np.testing.assert_allclose(expected.sum(axis=1), 1, atol=1e-5)
    assert np.ptp(expected, axis=0).max() > 0.05


def test_stack_command_matches_recipe_and_reports_baselines(stack_run, kaggle_directory, tmp_path):
    result = invoke_trainer(
        "stack", *sorted(stack_run.glob("members/*")), "--data", kaggle_directory, "--out", tmp_path
    )
    assert all(row in result.stdout for row in ("MAP@3", "iqbal-gcrnn-a", "arithmetic mean"))
    built, by_recipe = (read_model(run / "model.zip") for run in (tmp_path, stack_run))
    assert built.files[built.manifest.head] == by_recipe.files[by_recipe.manifest.head]

    scores = json.loads(
        invoke_trainer(
            "evaluate", tmp_path / "out_of_fold.csv", "--annotations", kaggle_directory, "--json"
        ).stdout
    )
    assert scores["map3"] == built.manifest.scores["map3"] > 0.9


def test_relabel_command_corrects_copy_and_lists_changes(stack_run, kaggle_directory, tmp_path):
    before = (kaggle_directory / "train.csv").read_bytes()
    invoke_trainer("relabel", stack_run, "--data", kaggle_directory, "--out", tmp_path, "--confidence", 0)
    with (tmp_path / "changes.csv").open() as file:
        replaced = [row[:4] for row in csv.reader(file) if row[1] == "replaced"]
    assert replaced == [["low-0.wav", "replaced", "high", "low"]]
    relabeled = read_dataset(tmp_path)
    assert all(
        relabeled.get_tags(row) == [f"coarse.{name.split('-')[0]}"]
        for row, name in enumerate(relabeled.names)
    )
    assert relabeled.compute_weights(0.7).min() == pytest.approx(0.9)

    assert (
        "overwrites nothing"
        in invoke_trainer(
            "relabel", stack_run, "--data", kaggle_directory, "--out", kaggle_directory, exit_code=1
        ).stderr
    )
    assert (kaggle_directory / "train.csv").read_bytes() == before


@pytest.mark.parametrize("command", ["relabel", "stack"])
def test_command_requires_out_of_fold_predictions(command, stack_run, kaggle_directory, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(stack_run / "model.zip", tmp_path / "run")
    result = invoke_trainer(
        command, tmp_path / "run", "--data", kaggle_directory, "--out", tmp_path / "out", exit_code=1
    )
    assert "train it with several folds" in result.stderr


def test_folds_stack_and_relabel_support_multi_label_data(tmp_path):
    rows = [
        "sensor_id,audio_filename,annotator_id,1_engine_presence,5_alert-signal_presence,5-3_siren_presence"
    ]
    for index in range(48):
        engine, siren, volunteer = index % 2, index // 2 % 2, index < 8
        write_tones(
            tmp_path / f"data/audio/{index}.wav",
            *[200] * engine,
            *[3000, 6000, 9000] * siren,
            seconds=2,
            seed=index,
        )
        siren_label = 0 if index == 2 else siren
        rows.append(f"{index // 4 % 4},{index}.wav,{int(volunteer)},{engine},{siren_label},{siren_label}")
    data = write_files(tmp_path / "data", {"annotations.csv": "\n".join(rows)})
    run = invoke_train("iqbal-gcrnn-a", data, tmp_path / "run", "mixup=0", "epochs=6")

    invoke_trainer("stack", run, "--data", data, "--out", tmp_path / "stack")
    manifest = read_model(tmp_path / "stack/model.zip").manifest
    assert (manifest.tags, manifest.single_label) == (
        ("coarse.engine", "coarse.alert-signal", "fine.siren"),
        False,
    )
    assert manifest.scores["coarse"]["macro_auprc"] > 0.9

    invoke_trainer(
        "relabel", tmp_path / "stack", "--data", data, "--out", tmp_path / "relabeled", "--confidence", 0.5
    )
    assert read_dataset(tmp_path / "relabeled").get_tags(2) == ["coarse.alert-signal", "fine.siren"]
