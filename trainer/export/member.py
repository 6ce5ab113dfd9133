"""Exporting one network as the graphs and weights of a model file, verified against torch."""

import logging
import math
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch

from sensord.model.manifest import Member
from sensord.model.runtime import CpuGraph
from sensord.util.errors import ModelFileError
from trainer.examples.sources import FloatArray, sample_examples
from trainer.examples.task import Task
from trainer.export.graphs import InferenceNetwork, convert_to_float16, export_float32_graph, quantize_to_int8
from trainer.export.optimized_layers import replace_slow_layers
from trainer.export.rounding import round_weights
from trainer.nets.network import Network
from trainer.recipe import Recipe

log = logging.getLogger(__name__)

CALIBRATION_WINDOW_COUNT, ROUNDING_WINDOW_COUNT = 64, 16
CHECK_WINDOW_COUNT, FLOAT_CHECK_WINDOW_COUNT = 48, 4
FLOAT32_TOLERANCE, FLOAT16_TOLERANCE = 1e-3, 0.02
INT8_MEAN_TOLERANCE, INT8_TAG_TOLERANCE = 0.01, 0.02


@dataclass(frozen=True)
class ExportedMember:
    member: Member
    files: dict[str, bytes]
    note: str  # The precision and error of the graphs, for the model card.


def export_member(network: Network, recipe: Recipe, task: Task, directory: str) -> ExportedMember:
    """Export to files under `directory` in the archive. A graph outside its tolerance stays float32."""
    reference, frames = _ReferenceOutputs(network, task), recipe.front_end.frames
    graph = export_float32_graph(network, frames, bool(recipe.frame_step))
    cpu_graph, gpu_graph = graph.SerializeToString(), convert_to_float16(graph)
    if not (error := reference.compute_max_error(cpu_graph)) <= FLOAT32_TOLERANCE:
        raise ModelFileError(f"the exported graph differs from the trained network by {error:.3f}")
    gpu_note = ""
    if not (error := reference.compute_max_error(gpu_graph)) <= FLOAT16_TOLERANCE:
        gpu_graph = cpu_graph
        gpu_note = f" The GPU graph is float32, because float16 would change a tag by {error:.3f}."

    precision, note = "float32", "The CPU graph is float32, as the recipe specifies."
    if recipe.precision == "int8":
        features = _get_calibration_features(task)
        rounded_network = round_weights(network, features[:ROUNDING_WINDOW_COUNT])
        optimized_network = replace_slow_layers(rounded_network, math.gcd(frames, recipe.frame_step))
        graph = export_float32_graph(optimized_network, frames, bool(recipe.frame_step))
        int8_graph = quantize_to_int8(graph, features, np.array(task.encoder.neutral, np.float32))
        errors = reference.compute_errors(int8_graph)
        summary = (
            f"by {errors.mean():.4f} on average, and {_compute_max_tag_rmse(errors):.3f} (RMS) "
            f"for the worst tag, over {len(errors)} windows"
        )
        if is_within_int8_tolerance(errors):
            cpu_graph, precision = int8_graph, "int8"
            note = f"The CPU graph is int8, and differs from torch {summary}."
        else:
            note = f"The CPU graph is float32, which is slower, because int8 would change the tags {summary}."
    log.info(note + gpu_note)

    stored_recipe = recipe.to_table()
    stored_recipe["network"]["fusion"] = network.hierarchy.fusion
    member = Member(
        front_end=recipe.front_end,
        context=task.encoder,
        pooling=recipe.pooling,
        frame_step=recipe.frame_step or None,
        cpu_graph=f"{directory}/cpu.onnx",
        cpu_precision=precision,
        gpu_graph=f"{directory}/gpu.onnx",
        weights=f"{directory}/weights.safetensors",
        recipe=stored_recipe | {"init": None, "taxonomy": None},  # Local paths are not stored.
    )
    tensors = {key: tensor.contiguous() for key, tensor in network.get_stored_tensors().items()}
    files = {member.cpu_graph: cpu_graph, member.gpu_graph: gpu_graph}
    return ExportedMember(member, files | {member.weights: safetensors.torch.save(tensors)}, note + gpu_note)


def is_within_int8_tolerance(errors: FloatArray) -> bool:
    """Test the mean and per-tag RMS of absolute `errors` (windows, tags). Their maximum grows with size."""
    return bool(errors.mean() <= INT8_MEAN_TOLERANCE and _compute_max_tag_rmse(errors) <= INT8_TAG_TOLERANCE)


def _compute_max_tag_rmse(errors: FloatArray) -> float:
    return float(np.sqrt(np.mean(errors**2, axis=0)).max())


def _get_calibration_features(task: Task) -> FloatArray:
    if task.calibration_features is not None:
        return task.calibration_features
    return np.array([example.features for example in sample_examples(task.source, CALIBRATION_WINDOW_COUNT)])


class _ReferenceOutputs:
    """torch's probabilities for validation windows, or for calibration windows if there are none."""

    def __init__(self, network: Network, task: Task) -> None:
        if task.validation:
            examples = sample_examples(task.build_validation_source(), CHECK_WINDOW_COUNT)
            self.features = np.array([example.features for example in examples])
            self.context = np.array([example.context for example in examples])
        else:
            self.features = _get_calibration_features(task)[:CHECK_WINDOW_COUNT]
            self.context = np.tile(np.array(task.encoder.neutral, np.float32), (len(self.features), 1))
        self.is_trained = np.isin(task.taxonomy.keys, task.trained_tags)
        batches = (torch.split(torch.tensor(values), 4) for values in (self.features, self.context))
        with torch.no_grad():
            outputs = map(InferenceNetwork(network).eval(), *batches)
            self.expected = torch.cat([probabilities for probabilities, *_ in outputs]).numpy()

    def compute_errors(self, graph: bytes, count: int = CHECK_WINDOW_COUNT) -> FloatArray:
        """Return the absolute errors of `graph` on the first `count` windows: (windows, trained tags)."""
        actual = CpuGraph(graph)({"features": self.features[:count], "context": self.context[:count]})
        return np.abs(actual - self.expected[:count])[:, self.is_trained]  # type: ignore[no-any-return]

    def compute_max_error(self, graph: bytes) -> float:
        return float(self.compute_errors(graph, FLOAT_CHECK_WINDOW_COUNT).max())
