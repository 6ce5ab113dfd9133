"""A version 1 model.zip loads, gives its recorded probabilities, and can be fine-tuned.

Commit 6790f67 trained `fixtures/v1/model/recipe.toml` on `write_sonyc_dataset`'s tones. `expected.json`
has that commit's probabilities for `write_tones` at three frequencies.
"""

import json
import zipfile
from pathlib import Path

import onnx
import pytest
import safetensors.torch
import torch

from sensord.audio.decode import decode
from sensord.model.tagger import Tagger
from tests.support.labelled import write_tones
from tests.support.training import write_sonyc_dataset
from trainer.pipelines.train import train_recipe
from trainer.recipe import validate_recipe

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures/v1/model"
V1_MODEL = FIXTURE_DIRECTORY / "model.zip"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


def read_archive_file(model_path, name):
    with zipfile.ZipFile(model_path) as archive:
        return archive.read(name)


def read_manifest_json(model_path):
    return json.loads(read_archive_file(model_path, "manifest.json"))


def assert_recorded_probabilities(model_path, audio_directory, tolerance):
    tagger = Tagger.load(model_path, "cpu")
    for frequency_hz, expected in EXPECTED["probabilities_by_tone_hz"].items():
        audio = decode(write_tones(audio_directory / "tone.wav", int(frequency_hz)).read_bytes())
        assert tagger.tag(audio) == pytest.approx(expected, abs=tolerance)


@pytest.fixture(scope="module")
def fine_tuned_model(tmp_path_factory):
    """The v1 model after one epoch of its stored recipe, at a learning rate that leaves it unchanged."""
    stored_recipe = read_manifest_json(V1_MODEL)["members"][0]["recipe"]
    overrides = {"epochs": 1, "learning_rate": 1e-9, "muon_rate": 1e-9, "freeze_norms": True}
    recipe = validate_recipe(stored_recipe | overrides | {"init": V1_MODEL})
    return train_recipe(
        recipe, write_sonyc_dataset(tmp_path_factory.mktemp("data")), tmp_path_factory.mktemp("run")
    )


def test_v1_model_gives_recorded_probabilities(tmp_path):
    assert Tagger.load(V1_MODEL, "cpu").model_id == EXPECTED["model_id"]
    assert_recorded_probabilities(V1_MODEL, tmp_path, tolerance=0.005)


def test_v1_recipe_round_trips():
    stored_recipe = read_manifest_json(V1_MODEL)["members"][0]["recipe"]
    assert validate_recipe(stored_recipe).model_dump(mode="json") == stored_recipe


def test_fine_tuning_restores_every_v1_tensor(fine_tuned_model, tmp_path):
    expected, actual = (
        safetensors.torch.load(read_archive_file(path, "fold-0/weights.safetensors"))
        for path in (V1_MODEL, fine_tuned_model)
    )
    assert actual.keys() == expected.keys()
    for key in expected:
        if ".output." not in key:  # The output rows of untrained tags are initialized again.
            torch.testing.assert_close(actual[key], expected[key], atol=1e-5, rtol=0)
    assert_recorded_probabilities(fine_tuned_model, tmp_path, tolerance=0.03)


def test_export_writes_v1_manifest_keys(fine_tuned_model):
    expected, actual = map(read_manifest_json, (V1_MODEL, fine_tuned_model))
    assert list(actual) == list(expected)
    assert actual["checksums"].keys() >= expected["checksums"].keys()
    (expected_member,), (actual_member,) = expected["members"], actual["members"]
    assert list(actual_member.pop("recipe")) == list(expected_member.pop("recipe"))
    assert actual_member == expected_member


@pytest.mark.parametrize("graph_name", ["fold-0/cpu.onnx", "fold-0/gpu.onnx"])
def test_export_converts_same_trunk_nodes_as_v1(fine_tuned_model, graph_name):
    def list_trunk_convolutions(model_path):
        nodes = onnx.load_from_string(read_archive_file(model_path, graph_name)).graph.node
        return [
            (
                node.name.partition("/towers")[2],
                node.input[1].endswith(("DequantizeLinear_Output", "/converted")),
            )
            for node in nodes
            if node.op_type == "Conv" and "/trunk/" in node.name
        ]

    expected = list_trunk_convolutions(V1_MODEL)
    assert [is_converted for _, is_converted in expected] == [True] * 6
    assert list_trunk_convolutions(fine_tuned_model) == expected
