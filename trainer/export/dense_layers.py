"""Reading the input of a model's output layer, and replacing that layer without changing the trunk."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx import GraphProto, NodeProto, TensorProto, helper

from sensord.audio.decode import Audio
from sensord.audio.frontend import compute_log_mel_windows
from sensord.domain.context import CONTEXT_SIZE, Context
from sensord.domain.taxonomy import Taxonomy, map_columns
from sensord.model.archive import ModelFile
from sensord.model.runtime import CPU_PROVIDER, create_session
from sensord.model.tagger import NO_CONTEXT
from sensord.util.errors import ModelFileError
from trainer.data.audio import read_audio_segments
from trainer.training.linear_probe import Matrix

OUTPUT_LAYER, FRAME_LAYER = "towers.0.output", "frame_output"  # Stored weight keys.
TRUNK_END_NODE = "towers.0/ReduceMean"  # The mean over frequency.
UNTRAINED_BIAS = -20.0


def describe_unsupported_model(model: ModelFile) -> str | None:
    """Return why the model has no single sigmoid output layer, or None if it has."""
    manifest = model.manifest
    if manifest.single_label:
        return f"{model.id} is a single-label model, so a new class would change every other probability"
    if manifest.head:
        return f"{model.id} is an ensemble; convert it to one network with `trainer distill` first"
    if any(key.startswith("towers.1.") for key in _read_weights(model)):
        return f"{model.id} has two towers; convert it to one with `trainer distill` first"
    return None


class Embedder:
    """Computes the input of the output layer with the served CPU graph. Thread-safe."""

    def __init__(self, model: ModelFile) -> None:
        self._member = model.manifest.members[0]
        graph_model = onnx.load_from_string(model.files[self._member.cpu_graph])
        self._output_name = _find_output_layer_input(graph_model.graph)
        graph_model.graph.output.append(
            helper.make_tensor_value_info(self._output_name, TensorProto.FLOAT, None)
        )
        self._session = create_session(graph_model.SerializeToString(), CPU_PROVIDER)

    def embed_audio(self, audio: Audio, context: Context = NO_CONTEXT) -> Matrix:
        """Return (steps, size). A network that pools before its output layer has one step per window."""
        windows = compute_log_mel_windows(
            audio.remove_dropouts(), self._member.front_end, self._member.frame_step
        )
        encoded = np.array([self._member.context.encode_context(context)], np.float32)
        feeds = ({"features": window[None], "context": encoded} for window in windows)
        return np.vstack([self._session.run([self._output_name], feed)[0][0] for feed in feeds])

    def embed_file(self, path: Path, context: Context = NO_CONTEXT) -> Matrix:
        return np.vstack([self.embed_audio(audio, context) for audio in read_audio_segments(path)])


def read_output_layer(model: ModelFile, taxonomy: Taxonomy) -> Matrix:
    """Return (taxonomy.keys, size + 1), with the bias last. The rows of untrained tags output 0."""
    return _read_layer(model, _read_weights(model), OUTPUT_LAYER, taxonomy)


def replace_output_layer(
    model: ModelFile, layer: Matrix, taxonomy: Taxonomy, thresholds: dict[str, float]
) -> ModelFile:
    """Return a model with `layer` (taxonomy.keys, size + 1), whose tags are the keys of `thresholds`.

    The frame output, if any, gets the same change. That of a new tag reaches 0.5 at the tag's threshold.
    """
    import torch  # Deferred: the import takes seconds, and `Embedder` does not need it.

    from trainer.export.graphs import export_float32_graph
    from trainer.nets.network import Network
    from trainer.recipe import validate_recipe

    member, weights = model.manifest.members[0], _read_weights(model)
    recipe = validate_recipe(
        {k: v for k, v in member.recipe.items() if k in ("network", "width", "front_end")}
    )
    layers = {OUTPUT_LAYER: layer}
    if recipe.network.frame_output:
        layers[FRAME_LAYER] = _update_frame_layer(model, layer, taxonomy, thresholds, recipe.network.hidden)
    for name, values in layers.items():
        weights[f"{name}.weight"], weights[f"{name}.bias"] = values[:, :-1].copy(), values[:, -1].copy()
    tags = tuple(key for key in taxonomy.keys if key in thresholds)
    architecture = recipe.architecture.model_copy(update={"towers": 1})
    network = Network(architecture, member.front_end.bands, taxonomy, tags).requires_grad_(False)
    network.load_stored_tensors({key: torch.tensor(values) for key, values in weights.items()})
    head = export_float32_graph(network, member.front_end.frames, bool(member.frame_step)).graph
    files = {name: _replace_head(model.files[name], head) for name in (member.cpu_graph, member.gpu_graph)}
    files[member.weights] = safetensors.numpy.save(weights)
    manifest = model.manifest.model_copy(
        update={"taxonomy": taxonomy, "tags": tags, "thresholds": thresholds}
    )
    return ModelFile(manifest, {**model.files, **files}, model.id)


def _read_weights(model: ModelFile) -> dict[str, Matrix]:
    return safetensors.numpy.load(model.files[model.manifest.members[0].weights])


def _read_layer(model: ModelFile, weights: dict[str, Matrix], name: str, taxonomy: Taxonomy) -> Matrix:
    stored = np.column_stack([weights[f"{name}.weight"], weights[f"{name}.bias"]])
    layer = map_columns(stored.T, model.manifest.taxonomy.keys, taxonomy.keys).T.copy()
    is_untrained = np.isin(taxonomy.keys, model.manifest.tags, invert=True)
    layer[is_untrained, :-1], layer[is_untrained, -1] = 0, UNTRAINED_BIAS
    return layer


def _update_frame_layer(
    model: ModelFile, layer: Matrix, taxonomy: Taxonomy, thresholds: dict[str, float], has_hidden_layer: bool
) -> Matrix:
    frame_layer = _read_layer(model, _read_weights(model), FRAME_LAYER, taxonomy)
    if not has_hidden_layer:  # Then both layers have the same input, apart from the context.
        change = layer - read_output_layer(model, taxonomy)
        frame_layer += np.delete(change, np.s_[-CONTEXT_SIZE - 1 : -1], axis=1)
    for key in thresholds.keys() - set(model.manifest.tags):
        row, threshold = taxonomy.keys.index(key), thresholds[key]
        # With a hidden layer, the tag's events span whole segments.
        frame_layer[row, -1] -= (
            2 * UNTRAINED_BIAS if has_hidden_layer else np.log(threshold / (1 - threshold))
        )
    return frame_layer


def _find_output_layer_input(graph: GraphProto) -> str:
    producers = {name: node for node in graph.node for name in node.output}
    for node in graph.node:
        if any(name.endswith(f"{OUTPUT_LAYER}.bias") for name in node.input):
            # The layer is one Gemm, or a MatMul followed by an Add.
            product = (
                node if node.op_type == "Gemm" else next(producers[n] for n in node.input if n in producers)
            )
            return str(product.input[0])
    raise ModelFileError("the model's graph has no output layer that this trainer recognizes")


def _find_trunk_output(graph: GraphProto) -> str:
    for node in graph.node:
        if node.name.endswith(TRUNK_END_NODE):
            return str(node.output[0])
    raise ModelFileError("the model's graph has no trunk that this trainer recognizes")


def _select_ancestors(
    nodes: Sequence[NodeProto], outputs: Iterable[str], inputs: Collection[str] = ()
) -> list[NodeProto]:
    """Return the nodes that compute `outputs` from `inputs`, in topological order."""
    required, selected = set(outputs), []
    for node in reversed(nodes):
        if required.intersection(node.output).difference(inputs):
            required.update(node.input)
            selected.append(node)
    return selected[::-1]


def _select_initializers(graph: GraphProto, nodes: Iterable[NodeProto]) -> list[TensorProto]:
    input_names = {name for node in nodes for name in node.input}
    return [initializer for initializer in graph.initializer if initializer.name in input_names]


def _replace_head(graph_bytes: bytes, donor: GraphProto) -> bytes:
    """Return the graph with the trunk of `graph_bytes` and all later layers of `donor`."""
    model = onnx.load_from_string(graph_bytes)
    trunk, trunk_output = model.graph, _find_trunk_output(model.graph)
    donor = onnx.compose.add_prefix_graph(donor, "head", rename_inputs=False, rename_outputs=False)
    donor_input = _find_trunk_output(donor)
    trunk_nodes = _select_ancestors(trunk.node, [trunk_output])
    head_nodes = _select_ancestors(donor.node, (output.name for output in donor.output), [donor_input])
    nodes = [
        *trunk_nodes,
        helper.make_node("Identity", [trunk_output], [donor_input], "head/input"),
        *head_nodes,
    ]
    initializers = [*_select_initializers(trunk, trunk_nodes), *_select_initializers(donor, head_nodes)]
    model.graph.CopyFrom(helper.make_graph(nodes, trunk.name, trunk.input, donor.output, initializers))
    return bytes(model.SerializeToString())
