"""ONNX graphs of a network: float32, int8 for CPUs and float16 for CUDA."""

import copy
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import ModelProto, TensorProto, helper, numpy_helper
from onnxruntime import quantization
from torch import Tensor, nn

from sensord.domain.context import CONTEXT_SIZE
from trainer.examples.sources import FloatArray
from trainer.nets.network import Network

OPSET = 17
TRUNK_SCOPE = "/trunk/"  # Only nodes with this in their names are converted to int8 or float16.
FLOAT16_MAX = float(np.finfo(np.float16).max)
# Excludes batch norm that could not be folded into a convolution: its statistics need more than 8 bits.
INT8_OPERATORS = ["Conv", "Relu", "MaxPool", "Split", "Sigmoid", "Mul"]


class InferenceNetwork(nn.Module):
    """Wraps a network to output probabilities, as the daemon expects."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: Tensor, context: Tensor) -> tuple[Tensor, ...]:
        """Return (n, keys) and, if the network has a frame output, (n, time steps, keys)."""
        logits, frame_logits, _ = self.network.compute_outputs(features, context)
        probabilities = self.network.to_probabilities(logits)
        return (probabilities,) if frame_logits is None else (probabilities, frame_logits.sigmoid())


def trace_module(module: nn.Module, inputs: Mapping[str, Tensor], free_frames: bool = False) -> ModelProto:
    """Return the graph from the named `inputs` to `probabilities`, for any batch size."""
    has_frames = isinstance(module, InferenceNetwork) and module.network.frame_output is not None
    outputs = ["probabilities", "frame_probabilities"][: 1 + has_frames]
    axes, buffer = {name: {0: "batch"} for name in (*inputs, *outputs)}, io.BytesIO()
    if has_frames:
        axes["frame_probabilities"][1] = "steps"
    if free_frames:
        axes["features"][1] = "frames"
    with _disable_warnings():
        # The tracing exporter takes a tenth of the dynamo exporter's time, and keeps a GRU as one operator.
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            buffer,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(buffer.getvalue())


def export_float32_graph(network: Network, frames: int, free_frames: bool) -> ModelProto:
    features, context = torch.zeros(1, frames, len(network.band_mean)), torch.zeros(1, CONTEXT_SIZE)
    model = trace_module(InferenceNetwork(network), {"features": features, "context": context}, free_frames)
    # torch derives node names from attribute names. Replace the trunk's with the fixed scope.
    tower = network.tower_list[0]
    (attribute_name,) = (name for name, module in tower.named_children() if module is tower.trunk)
    for node in model.graph.node:
        node.name = node.name.replace(f"/{attribute_name}/", TRUNK_SCOPE)
    return model


def convert_to_float16(model: ModelProto) -> bytes:
    """Convert the trunk only. The other layers are cheap, and a raw context needs float32 precision.

    ONNX Runtime's converter is unsuitable: it rounds the values between the nodes that it leaves in float32.
    """
    model = copy.deepcopy(model)
    graph, nodes, converted_names = model.graph, [], set()
    weights = {weight.name: weight for weight in graph.initializer}
    trunk_outputs = {name for node in graph.node if TRUNK_SCOPE in node.name for name in node.output}
    for node in graph.node:
        is_trunk_node = TRUNK_SCOPE in node.name
        for index, name in enumerate(node.input):
            if (name in trunk_outputs) == is_trunk_node:
                continue
            node.input[index] = new_name = f"{name}/converted"
            if name in weights and name not in converted_names:
                values = numpy_helper.to_array(weights[name]).clip(-FLOAT16_MAX, FLOAT16_MAX)
                graph.initializer.append(numpy_helper.from_array(values.astype(np.float16), new_name))
            elif name not in converted_names:
                data_type = TensorProto.FLOAT16 if is_trunk_node else TensorProto.FLOAT
                nodes.append(helper.make_node("Cast", [name], [new_name], to=data_type))
            converted_names.add(name)
        nodes.append(node)
    input_names = {name for node in nodes for name in node.input}
    used_weights = [weight for weight in graph.initializer if weight.name in input_names]
    graph.CopyFrom(helper.make_graph(nodes, "half", graph.input, graph.output, used_weights))
    return bytes(model.SerializeToString())


def quantize_to_int8(model: ModelProto, features: FloatArray, context: FloatArray) -> bytes:
    """Quantize the trunk, with activation ranges calibrated on `features` (n, frames, bands)."""
    inputs = ({"features": window[None], "context": context[None]} for window in features)

    class CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, FloatArray] | None:
            return next(inputs, None)

    with tempfile.TemporaryDirectory() as directory, _disable_warnings():
        path = Path(directory, "graph.onnx")
        onnx.save(model, path)  # Preprocessing would mutate an in-memory model.
        quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
        quantization.quantize_static(
            path,
            path,
            CalibrationReader(),
            nodes_to_quantize=[node.name for node in onnx.load(path).graph.node if TRUNK_SCOPE in node.name],
            op_types_to_quantize=INT8_OPERATORS,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            per_channel=True,
            reduce_range=True,  # Without VNNI, sums of products of full 8-bit weights saturate.
        )
        return path.read_bytes()


@contextmanager
def _disable_warnings() -> Iterator[None]:
    """The converters emit many spurious warnings. `export_member` verifies their graphs by running them."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
