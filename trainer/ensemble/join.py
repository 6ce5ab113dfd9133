"""Merging several model files into one, under a new head."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper
from torch import nn

from sensord.domain.taxonomy import Taxonomy
from sensord.model.archive import CARD_FILENAME, ModelFile, read_model
from sensord.model.manifest import Manifest
from sensord.util.errors import ModelFileError
from trainer.export.model import HEAD_FILENAME, HeldOutPredictions, export_head_graph, save_model

DEFAULT_LICENSE = "The terms of each of its models apply; their cards are in this file."


def join_models(
    paths: Sequence[Path],
    head: nn.Module,
    output_path: Path,
    name: str,
    notes: str,
    license_text: str,
    held_out: HeldOutPredictions | None,
    thresholds: Mapping[str, float] | None,
) -> None:
    """Write one model whose `head` takes (N, models, keys): each model's output, after its own head.

    `held_out` must cover every model's tags. It provides the scores, and any threshold not in `thresholds`.
    """
    models = [read_model(path) for path in paths]
    manifests = [model.manifest for model in models]
    taxonomy = get_shared_taxonomy(manifests)
    top_head = export_head_graph(head, len(models), len(taxonomy.keys))
    files, members = {HEAD_FILENAME: _build_joint_head(models, top_head).SerializeToString()}, []
    for index, model in enumerate(models):
        files |= {f"{index}/{key}": data for key, data in model.files.items() if key != model.manifest.head}
        for member in model.manifest.members:
            moved = {key: f"{index}/{getattr(member, key)}" for key in ("cpu_graph", "gpu_graph", "weights")}
            members.append(member.model_copy(update=moved))
    manifest = Manifest(
        name=name,
        taxonomy=taxonomy,
        tags=tuple(key for key in taxonomy.keys if any(key in source.tags for source in manifests)),
        single_label=all(source.single_label for source in manifests),
        members=tuple(members),
        head=HEAD_FILENAME,
        thresholds=dict(thresholds or {}),
        training_clips=tuple(sorted({clip for source in manifests for clip in source.training_clips})),
    )
    listing = "\n".join(f"- {model.id}: {index}/{CARD_FILENAME}" for index, model in enumerate(models))
    paragraphs = [notes, "It combines these models:", listing]
    save_model(output_path, manifest, files, paragraphs, license_text or DEFAULT_LICENSE, held_out)


def get_shared_taxonomy(manifests: Sequence[Manifest]) -> Taxonomy:
    first = manifests[0]
    for other in manifests:
        if other.taxonomy.keys != first.taxonomy.keys:
            raise ModelFileError(f"cannot combine {first.name} and {other.name}: different taxonomies")
    return first.taxonomy


def _build_joint_head(models: Sequence[ModelFile], top: onnx.ModelProto) -> onnx.ModelProto:
    """Return a graph that applies each model's head to its members, and `top` to the stacked results."""
    sizes = np.array([len(model.manifest.members) for model in models])
    constants = [numpy_helper.from_array(sizes, "sizes"), numpy_helper.from_array(np.array([1]), "axis")]
    parts = [f"part{index}" for index in range(len(models))]
    nodes = [helper.make_node("Split", ["members", "sizes"], parts, axis=1)]

    def append_graph(head: onnx.ModelProto, source: str, prefix: str) -> str:
        graph = compose.add_prefix_graph(head.graph, prefix)
        nodes.extend([helper.make_node("Identity", [source], [f"{prefix}members"]), *graph.node])
        constants.extend(graph.initializer)
        return f"{prefix}probabilities"

    for index, model in enumerate(models):
        if model.manifest.head:
            head = onnx.load_from_string(model.files[model.manifest.head])
            output = append_graph(head, parts[index], f"{index}/")
            parts[index] = f"result{index}"
            nodes.append(helper.make_node("Unsqueeze", [output, "axis"], [parts[index]]))
    nodes.append(helper.make_node("Concat", parts, ["models"], axis=1))
    nodes.append(helper.make_node("Identity", [append_graph(top, "models", "top/")], ["probabilities"]))
    key_count, dtype = len(models[0].manifest.taxonomy.keys), onnx.TensorProto.FLOAT
    inputs = [helper.make_tensor_value_info("members", dtype, ["batch", int(sizes.sum()), key_count])]
    outputs = [helper.make_tensor_value_info("probabilities", dtype, ["batch", key_count])]
    graph = helper.make_graph(nodes, "head", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=top.opset_import, ir_version=top.ir_version)
