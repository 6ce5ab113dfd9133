import numpy as np
import pytest
import torch
from torch.nn import functional

from sensord.domain.context import ContextEncoder
from sensord.domain.taxonomy import SONYC, Taxonomy
from sensord.model.archive import read_model
from sensord.util.errors import ModelFileError
from tests.support.training import has_same_weights, load_tiny_recipe, read_weights
from trainer.data.read import read_dataset
from trainer.nets.network import Network
from trainer.nets.pretrained import load_pretrained_weights
from trainer.pipelines.train import train_recipe
from trainer.recipe import load_recipe


def load_network(path, recipe, taxonomy=SONYC, encoder=None):
    network = Network(recipe.architecture, 64, taxonomy, taxonomy.keys).eval()
    load_pretrained_weights(path, network, recipe.front_end, encoder or ContextEncoder())
    return network


@pytest.fixture(scope="module")
def cnn10(tmp_path_factory):
    """Random weights with the keys and shapes of PANNs' CNN10, in the same legacy torch format."""
    torch.manual_seed(0)
    weights = {"logmel_extractor.melW": torch.zeros(513, 64), "fc_audioset.weight": torch.zeros(527, 512)}
    weights |= {"fc1.weight": torch.randn(512, 512) / 20, "fc1.bias": torch.randn(512)}
    norms, inputs = {"bn0": 64}, 1
    for block, channels in enumerate([64, 128, 256, 512], 1):
        for layer in (1, 2):
            weights[f"conv_block{block}.conv{layer}.weight"] = (
                torch.randn(channels, inputs, 3, 3) / inputs**0.5 / 3
            )
            norms[f"conv_block{block}.bn{layer}"] = inputs = channels
    for name, size in norms.items():
        weights |= {f"{name}.{part}": torch.rand(size) + 0.5 for part in ("weight", "running_var")}
        weights |= {f"{name}.{part}": torch.randn(size) for part in ("bias", "running_mean")}
    path = tmp_path_factory.mktemp("panns") / "Cnn10_mAP=0.380.pth"
    checkpoint = {"iteration": 1, "model": weights, "sampler": {"queue": [np.arange(3)]}}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    return path, weights


def test_load_cnn10_reproduces_outputs_in_both_towers(cnn10):
    path, weights = cnn10

    def apply_batch_norm(name, values):
        parts = (weights[f"{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(values, *parts)

    features = torch.randn(1, 16, 64) * 5
    expected = apply_batch_norm("bn0", features[:, None].transpose(1, 3)).transpose(1, 3)
    for block in range(1, 5):
        expected = functional.avg_pool2d(expected, 2) if block > 1 else expected
        for layer in (1, 2):
            expected = functional.conv2d(
                expected, weights[f"conv_block{block}.conv{layer}.weight"], padding=1
            )
            expected = apply_batch_norm(f"conv_block{block}.bn{layer}", expected).relu()
    network = load_network(path, load_recipe("liu-1"))
    for tower in network.towers:
        assert torch.allclose(tower.trunk(network.normalize_features(features)), expected, atol=1e-3)
        assert tower.hidden.weight[:512, :512].equal(weights["fc1.weight"])


@pytest.mark.parametrize(("name", "cause"), [("liu-1", "at width 1"), ("edge", "the liu recipes")])
def test_load_cnn10_rejects_incompatible_recipe(cnn10, name, cause):
    with pytest.raises(ModelFileError, match=cause):
        load_network(cnn10[0], load_tiny_recipe(name))


def test_load_checkpoint_rejects_pickled_code_without_executing_it(tmp_path):
    class FileCreatingPayload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"model": FileCreatingPayload()}, tmp_path / "odd.pth")
    (tmp_path / "text.pth").write_text("<html>Not found</html>")
    for name in ("odd.pth", "text.pth"):
        with pytest.raises(ModelFileError, match="plain tensors"):
            load_network(tmp_path / name, load_tiny_recipe("liu-1"))
    assert not (tmp_path / "ran").exists()


def test_load_model_copies_all_trained_weights(edge_run):
    model = edge_run / "model.zip"
    encoder = read_model(model).manifest.members[0].context
    network, expected = (
        load_network(model, load_tiny_recipe("edge", "width=0.25"), encoder=encoder),
        read_weights(model),
    )
    network.neutral_context.copy_(expected["neutral"])
    actual, trained = network.get_stored_tensors(), np.isin(SONYC.keys, read_model(model).manifest.tags)
    for name in ("towers.0.output.weight", "towers.0.output.bias"):
        actual[name], expected[name] = actual[name][trained], expected[name][trained]
    assert has_same_weights(actual, expected)


def test_load_model_maps_outputs_by_tag(edge_run):
    model = edge_run / "model.zip"
    (tower,) = load_network(
        model, load_tiny_recipe("edge", "width=0.25"), Taxonomy.from_names(["bells", "engine"])
    ).towers
    assert tower.output.weight[1, :-16].equal(read_weights(model)["towers.0.output.weight"][0, :-16])
    assert not tower.output.weight[:, -16:].any()


def test_load_model_rejects_incompatible_trunk_or_front_end(edge_run):
    with pytest.raises(ModelFileError, match=r"trained as edge, at width 0\.25"):
        load_network(edge_run / "model.zip", load_tiny_recipe("edge"))
    with pytest.raises(ModelFileError, match=r"with front_end\.high_hz=14000"):
        load_network(edge_run / "model.zip", load_tiny_recipe("edge", "width=0.25", "front_end.high_hz=7800"))


def test_fine_tuned_model_inherits_training_clips(edge_run, sonyc_directory, feature_cache, tmp_path):
    subset = read_dataset(sonyc_directory).select_rows([*range(8), *range(48, 56)])
    recipe = load_tiny_recipe("edge", "width=0.25", "epochs=1", f"init={edge_run / 'model.zip'}")
    tuned = read_model(train_recipe(recipe, sonyc_directory, tmp_path, subset, feature_cache))
    assert tuned.manifest.training_clips == read_model(edge_run / "model.zip").manifest.training_clips
    assert str(edge_run) not in tuned.manifest.model_dump_json()
