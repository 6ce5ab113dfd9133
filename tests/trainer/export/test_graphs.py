import logging

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper

from sensord.domain.taxonomy import SONYC
from sensord.model.archive import read_model
from sensord.model.runtime import CpuGraph
from tests.support.training import load_tiny_recipe
from trainer.data.read import read_dataset
from trainer.export import member
from trainer.export.graphs import InferenceNetwork, convert_to_float16, export_float32_graph, quantize_to_int8
from trainer.export.optimized_layers import replace_slow_layers
from trainer.nets.network import Network
from trainer.pipelines.train import train_recipe

FEATURES = np.random.default_rng(0).normal(0, 5, (3, 64, 64)).astype(np.float32)
RAW_CONTEXT = [2019] * 4 + [0] * 10 + [40.7303, -73.9987]


def build_network(name, *assignments):
    """Return a network with perturbed weights and statistics, and a context that needs float32."""
    torch.manual_seed(0)
    network = Network(load_tiny_recipe(name, *assignments).architecture, 64, SONYC, SONYC.keys)
    for weight in network.parameters():
        weight.data += torch.randn_like(weight) / 10
    for _ in range(30):
        network(torch.tensor(FEATURES), torch.zeros(3, 16))
    network.neutral_context += torch.tensor(RAW_CONTEXT) - 0.49
    return network.eval()


@pytest.mark.parametrize(
    "name", ["edge", "edge network.time_pool=odds", "liu-1", "iqbal-vgg13-a", "iqbal-gcrnn-a"]
)
def test_graphs_match_torch_for_any_batch_size_and_length(name):
    # Ten narrow layers of random weights would amplify rounding errors.
    shallow_overrides = ["network.channels=[64, 128]", "network.pools=[2, 2]"] if "iqbal" in name else []
    network, context = (
        build_network(*name.split(), "network.fusion=geometric", *shallow_overrides),
        np.array([RAW_CONTEXT] * 3, np.float32),
    )
    expected = InferenceNetwork(network)(torch.tensor(FEATURES), torch.tensor(context))[0].detach().numpy()
    graph = export_float32_graph(network, 32, free_frames=True)
    int8 = quantize_to_int8(
        export_float32_graph(replace_slow_layers(network, 32), 32, True), FEATURES, context[0]
    )
    for serialized_graph, tolerance in (
        (graph.SerializeToString(), 1e-5),
        (convert_to_float16(graph), member.FLOAT16_TOLERANCE),
        (int8, 0.05),
    ):
        session = onnxruntime.InferenceSession(serialized_graph, providers=["CPUExecutionProvider"])
        (actual,) = session.run(None, {"features": FEATURES, "context": context})
        assert actual == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (5, 2), (7, 2), (5, 4), (3, 1), ([7, 5], [4, 2])])
def test_folded_stem_preserves_output(kernel, stride):
    network = build_network(
        "edge", f"network.stem_kernel={kernel}", f"network.stem={stride}", "front_end.frames=64"
    )
    inputs = torch.tensor(FEATURES), network.neutral_context.repeat(3, 1)
    assert torch.allclose(replace_slow_layers(network, 4)(*inputs), network(*inputs), atol=1e-4)


def test_pooling_convolution_preserves_output():
    network = build_network("liu-1", "network.pools=[[3, 2], 2, 2, 1]")
    inputs = torch.tensor(FEATURES), network.neutral_context.repeat(3, 1)
    assert torch.allclose(replace_slow_layers(network)(*inputs), network(*inputs), atol=1e-4)


@pytest.mark.parametrize("name", ["edge", "liu-10"])
def test_int8_trunk_is_fully_quantized_and_cannot_saturate(name, tmp_path):
    graph = quantize_to_int8(
        export_float32_graph(replace_slow_layers(build_network(name), 64), 64, False),
        FEATURES,
        np.zeros(16, "f4"),
    )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    run = onnx.load(tmp_path / "run.onnx").graph
    op_types = [node.op_type for node in run.node]
    assert (op_types.count("QuantizeLinear"), op_types.count("DequantizeLinear"), op_types.count("Conv")) == (
        1,
        1,
        0,
    )
    weights = [numpy_helper.to_array(weight) for weight in run.initializer if len(weight.dims) == 4]
    assert all(weight.dtype == np.int8 and int(abs(weight).max()) * 255 * 2 < 2**15 for weight in weights)


def test_gpu_graph_has_float16_convolutions(edge_run):
    model = read_model(edge_run / "model.zip")
    graph = onnx.load_from_string(model.files[model.manifest.members[0].gpu_graph])
    onnx.checker.check_model(graph, full_check=True)
    assert {w.data_type for w in graph.graph.initializer if len(w.dims) == 4} == {onnx.TensorProto.FLOAT16}


def test_model_file_lists_tags_and_training_clips(edge_run):
    model = read_model(edge_run / "model.zip")
    tags = ("coarse.engine", "coarse.alert-signal", "coarse.dog", "fine.car-horn", "fine.siren")
    assert model.manifest.tags == tuple(model.manifest.thresholds) == tags
    assert len(model.manifest.training_clips) == 48
    assert "| fine.siren | 8 | 1.00" in model.files["card.md"].decode()


def test_export_falls_back_to_float32_outside_int8_tolerance(
    sonyc_directory, feature_cache, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(
        member, "_get_calibration_features", lambda task: FEATURES[:, :32] / 100
    )  # The calibration range is 100 times too small.
    with caplog.at_level(logging.INFO, "trainer"):
        recipe = load_tiny_recipe("edge", "epochs=6", "warmup_steps=0", "learning_rate=0.03", "best_epochs=0")
        model = read_model(train_recipe(recipe, sonyc_directory, tmp_path, cache_directory=feature_cache))
    assert model.manifest.members[0].cpu_precision == "float32"
    assert "int8 would change the tags" in caplog.text
    assert "int8 would change the tags" in model.files["card.md"].decode()


def test_int8_tolerance_rejects_large_outlier_and_per_tag_bias():
    errors = np.full((3, 48, 37), 0.002, np.float32)
    errors[0, 5, 5], errors[1, 5, 5], errors[2, :, 5] = 0.07, 0.2, 0.03
    assert [member.is_within_int8_tolerance(case) for case in errors] == [True, False, False]


def test_edge_exports_as_int8_on_real_clips(shared, feature_cache, tmp_path):
    clips = read_dataset(shared / "data/sonyc").select_rows(np.arange(0, 148, 4))
    recipe = load_tiny_recipe("edge", "front_end.frames=640", "width=0.5", "warmup_steps=0")
    model = read_model(train_recipe(recipe, shared, tmp_path, clips, feature_cache))
    assert model.manifest.members[0].cpu_precision == "int8"
    graph = CpuGraph(model.files[model.manifest.members[0].cpu_graph])
    assert graph({"features": np.zeros((2, 640, 64), "f4"), "context": np.zeros((2, 16), "f4")}).shape == (
        2,
        37,
    )
