"""ONNX graphs that are built at load time for the GPU, so that every model file benefits from them."""

import math

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, helper, numpy_helper

from sensord.audio.spectrum import MelConfig, build_mel_matrix
from sensord.audio.weighting import DC_CANCELLATION_RATIO, build_hann_window, fit_a_weights


class _GraphBuilder:
    """Collects nodes, and adds constants to `graph`."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self.nodes: list[NodeProto] = []

    def add_constant(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> str:
        name = f"sensord/constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def add_node(self, operator: str, *inputs: str, output: str = "", axis: int | None = None) -> str:
        output = output or f"sensord/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], axis=axis))
        return output

    def add_slice(self, source: str, starts: list[int], ends: list[int]) -> str:
        return self.add_node("Slice", source, self.add_constant(starts), self.add_constant(ends))


def build_spectrogram_graph(mel: MelConfig, rate: int) -> bytes:
    """Return `compute_spectrogram` as a graph, from `hops` (rows, hop) to `power` (frames, bands + 1).

    Frame i starts at row i, and the last output column is the A-weighted power. The DFT is a matrix product,
    because CUDA has no STFT kernel, and a convolution would need a plan for each duration.
    """
    size, hop = mel.scale_framing(rate)
    bin_count, row_count, end = size // 2 + 1, math.ceil(size / hop), 2**31
    dft = np.fft.rfft(np.diag(build_hann_window(size).astype(np.float64)))
    # Bin 1 appears twice: unchanged for the mel filters, then without DC for the A-weighting.
    dft = np.insert(dft, 2, dft[:, 1] + DC_CANCELLATION_RATIO * dft[:, 0], axis=1)
    a_weights = fit_a_weights(size, rate)
    power_weights, pair_weights = np.zeros((bin_count + 1, mel.bands + 1)), np.zeros((bin_count + 1, 1))
    power_weights[:, :-1] = np.insert(build_mel_matrix(mel, size), 2, 0, axis=0)
    power_weights[2:, -1] = a_weights.power[1:]
    pair_weights[2:, 0] = a_weights.pairs[1:]

    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 17]> spectrogram (float[R, {hop}] hops)'
        f" => (float[F, {mel.bands + 1}] power) {{}}"
    )
    builder = _GraphBuilder(model.graph)

    def add_product(source: str, matrix: ArrayLike) -> str:
        return builder.add_node("MatMul", source, builder.add_constant(matrix, np.float32))

    shifted_rows = (
        builder.add_slice("hops", [row, 0], [row + 1 - row_count or end, size - row * hop])
        for row in range(row_count)
    )
    parts = add_product(builder.add_node("Concat", *shifted_rows, axis=1), np.hstack([dft.real, dft.imag]))
    power = add_product(builder.add_node("Mul", parts, parts), np.tile(power_weights, (2, 1)))
    neighbors = builder.add_slice(parts, [0, 0], [end, -1]), builder.add_slice(parts, [0, 1], [end, end])
    pairs = add_product(builder.add_node("Mul", *neighbors), np.tile(pair_weights, (2, 1))[:-1])
    last_column = builder.add_constant(np.arange(mel.bands + 1) == mel.bands, np.float32)
    builder.add_node("Add", power, builder.add_node("Mul", pairs, last_column), output="power")
    model.graph.node.extend(builder.nodes)
    return bytes(model.SerializeToString())


def pad_convolutions(graph: bytes, max_frames: int) -> bytes:
    """Return a graph with the same outputs, whose convolutions have one shape for any number of frames.

    Each convolution's input is padded with zeros in time, to its size for `max_frames`, and its output is
    cropped again. Those zeros equal the convolution's own padding, and no other operator sees them.
    """
    model = onnx.load_from_string(graph)
    builder = _GraphBuilder(model.graph)
    add_node, add_constant = builder.add_node, builder.add_constant
    frame_count = builder.add_slice(add_node("Shape", "features"), [1], [2])
    missing_count = add_node("Sub", add_constant([max_frames]), frame_count)
    for node in model.graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type != "Conv" or not {"kernel_shape", "pads"} <= attributes.keys():
            builder.nodes.append(node)
            continue
        # The input is (N, channels, time, ...).
        kernel, pads, rank = (
            attributes["kernel_shape"],
            attributes["pads"],
            len(attributes["kernel_shape"]) + 2,
        )
        stride, dilation = (attributes.get(name, [1])[0] for name in ("strides", "dilations"))
        length = builder.add_slice(add_node("Shape", node.input[0]), [2], [3])
        padding = add_node("Div", add_node("Mul", length, missing_count), frame_count)
        all_pads = add_node("Mul", padding, add_constant(np.arange(2 * rank) == rank + 2))
        node.input[0] = add_node("Pad", node.input[0], all_pads)
        output, node.output[0] = node.output[0], f"{node.output[0]}/padded"
        builder.nodes.append(node)
        offset = pads[0] + pads[len(kernel)] - dilation * (kernel[0] - 1) - 1 + stride
        output_length = add_node(
            "Div", add_node("Add", length, add_constant([offset])), add_constant([stride])
        )
        add_node("Slice", node.output[0], add_constant([0]), output_length, add_constant([2]), output=output)
    old_graph = model.graph
    model.graph.CopyFrom(
        helper.make_graph(builder.nodes, "padded", old_graph.input, old_graph.output, old_graph.initializer)
    )
    return bytes(model.SerializeToString())
