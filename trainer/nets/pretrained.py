"""Loading initial weights from a model.zip or a PANNs CNN10 checkpoint, without executing code."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from sensord.audio.frontend import FrontEnd
from sensord.domain.context import CONTEXT_SIZE, FIELD_PERIODS, FIELD_SLICES, ContextEncoder
from sensord.model.archive import MANIFEST_FILENAME, ModelFile, read_model
from sensord.model.manifest import Member
from sensord.util.errors import ModelFileError
from trainer.nets.network import Network

Weights = Mapping[str, Tensor]

BAND_KEYS = ("bands", "low_hz", "high_hz", "scale")  # The front end keys that must match the weights'.
BATCH_NORM_EPSILON = 1e-5
BATCH_NORM_KEYS = ("weight", "bias", "running_mean", "running_var")
# Some published checkpoints also contain their sampler's state, as numpy arrays.
_REBUILD_ARRAY = np.empty(0).__reduce__()[0]
NUMPY_SAFE_GLOBALS: list[Any] = [_REBUILD_ARRAY, (_REBUILD_ARRAY, "numpy.core.multiarray._reconstruct")]
NUMPY_SAFE_GLOBALS += [np.ndarray, np.dtype, *(type(np.dtype(code)) for code in ("i4", "i8", "f4", "f8"))]


def read_initial_model(path: Path | None) -> ModelFile | None:
    """Return the model at `path`, or None if it is another kind of file. torch checkpoints are zips too."""
    if path is None:
        return None
    if not path.is_file():
        raise ModelFileError(f"cannot initialize from {path}: no such file")
    has_manifest = zipfile.is_zipfile(path) and zipfile.Path(path, MANIFEST_FILENAME).exists()
    return read_model(path) if has_manifest or path.suffix == ".zip" else None


@torch.no_grad()
def load_pretrained_weights(
    path: Path, network: Network, front_end: FrontEnd, encoder: ContextEncoder
) -> None:
    """Copy every compatible weight into `network`, with the input normalization that it was trained for."""
    if model := read_initial_model(path):
        _copy_model(model, network, front_end, encoder)
    else:
        _copy_cnn10(_read_checkpoint(path), network, front_end)


def _select_member(model: ModelFile, network: Network, front_end: FrontEnd) -> tuple[Member, Weights]:
    def list_mismatches(member: Member) -> list[str]:
        actual, needed = front_end.model_dump(), member.front_end.model_dump()
        return [f", with front_end.{key}={needed[key]}" for key in BAND_KEYS if needed[key] != actual[key]]

    trunk_shapes = _get_shapes(_select_by_prefix(network.get_stored_tensors(), "towers.0.trunk."))
    for member in model.manifest.members:
        weights = safetensors.torch.load(model.files[member.weights])
        has_same_trunk = _get_shapes(_select_by_prefix(weights, "towers.0.trunk.")) == trunk_shapes
        if has_same_trunk and not list_mismatches(member):
            return member, weights
    member = model.manifest.members[0]
    origin = f"trained as {member.recipe.get('name')}, at width {member.recipe.get('width')}"
    origin += "".join(list_mismatches(member))
    raise ModelFileError(f"cannot initialize from {model.id}: incompatible trunk or front end ({origin})")


def _copy_model(model: ModelFile, network: Network, front_end: FrontEnd, encoder: ContextEncoder) -> None:
    """Copy the first compatible member. Outputs are matched by tag, so the taxonomies may differ."""
    member, weights = _select_member(model, network, front_end)
    network.band_mean.copy_(weights["band_mean"])
    network.band_std.copy_(weights["band_deviation"])
    sources = [source for index in range(2) if (source := _select_by_prefix(weights, f"towers.{index}."))]
    source_tags = _split_tags_by_tower(model.manifest.taxonomy.keys, weights)
    destination_tags = _split_tags_by_tower(network.taxonomy.keys, network.get_stored_tensors())
    for index, tower in enumerate(network.tower_list):
        source, destination = sources[index % len(sources)], tower.get_stored_tensors()
        old_tags, new_tags = source_tags[index % len(sources)], destination_tags[index]
        matching_keys = dict(_get_shapes(source).items() & _get_shapes(destination).items()).keys()
        copied_keys = matching_keys - {"output.weight", "output.bias"}
        for key in copied_keys:
            destination[key].copy_(source[key])
        if len(copied_keys) == len(source) - 2 == len(destination) - 2:  # Outputs need all earlier layers.
            for tag in set(new_tags) & set(old_tags) & set(model.manifest.tags):
                tower.output.weight[new_tags.index(tag)] = source["output.weight"][old_tags.index(tag)]
                tower.output.bias[new_tags.index(tag)] = source["output.bias"][old_tags.index(tag)]
        _transfer_context_weights(tower.hidden or tower.output, member.context, encoder)
    if (head := network.teacher_output) and len(weights.get("teacher_output.bias", ())) == len(head.bias):
        head.load_state_dict(_select_by_prefix(weights, "teacher_output."))
    if (head := network.frame_output) and "frame_output.bias" in weights:
        old_keys, new_keys = model.manifest.taxonomy.keys, network.taxonomy.keys
        for key in set(old_keys) & set(new_keys):
            head.weight[new_keys.index(key)] = weights["frame_output.weight"][old_keys.index(key)]
            head.bias[new_keys.index(key)] = weights["frame_output.bias"][old_keys.index(key)]


def _transfer_context_weights(layer: nn.Linear, old: ContextEncoder, new: ContextEncoder) -> None:
    """Keep the weights of fields whose encoding is unchanged. The others act as their old neutral values."""
    weights = layer.weight[:, -CONTEXT_SIZE:]
    for field, columns in FIELD_SLICES.items():
        is_comparable = old.encoding == new.encoding and field in old.ranges and field in new.ranges
        if not (is_comparable and (field in FIELD_PERIODS or old.ranges[field] == new.ranges[field])):
            weights[:, columns] = 0
    layer.bias.add_(weights @ torch.tensor(np.subtract(new.neutral, old.neutral), dtype=weights.dtype))


def _read_checkpoint(path: Path) -> Weights:
    try:
        with torch.serialization.safe_globals(NUMPY_SAFE_GLOBALS):
            checkpoint = torch.load(path, "cpu", weights_only=True)
        weights = checkpoint.get("model", checkpoint)
        return {key.removeprefix("module."): tensor for key, tensor in weights.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, LookupError, ValueError):
        raise ModelFileError(f"{path} is neither a model.zip nor a checkpoint of plain tensors") from None


def _copy_cnn10(weights: Weights, network: Network, front_end: FrontEnd) -> None:
    if front_end.scale != "absolute" or network.architecture.layer != "conv-bn-relu":
        raise ModelFileError("a CNN10 checkpoint requires the network and front end of the liu recipes")
    if "conv_block5.conv1.weight" in weights:
        raise ModelFileError("the checkpoint has more than CNN10's four blocks; it may be CNN14")

    def get_tensor(key: str, destination: Tensor) -> Tensor:
        if key not in weights:
            raise ModelFileError(f"the checkpoint has no {key}: it is not CNN10, or the network is deeper")
        if weights[key].shape != destination.shape:
            shapes = f"{tuple(weights[key].shape)}, expected {tuple(destination.shape)}"
            raise ModelFileError(f"the checkpoint's {key} is {shapes}: CNN10 needs a liu recipe at width 1")
        return weights[key]

    # CNN10's first layer is a batch norm over bands, which is equivalent to standardization.
    gain, bias, mean, variance = (get_tensor(f"bn0.{key}", network.band_mean) for key in BATCH_NORM_KEYS)
    network.band_std.copy_((variance + BATCH_NORM_EPSILON).sqrt() / gain)
    network.band_mean.copy_(mean - bias * network.band_std)
    for tower in network.tower_list:
        destinations: dict[str, Tensor] = {}
        for kind, name, keys in ((nn.Conv2d, "conv", ("weight",)), (nn.BatchNorm2d, "bn", BATCH_NORM_KEYS)):
            for index, layer in enumerate(layer for layer in tower.trunk if isinstance(layer, kind)):
                prefix = f"conv_block{index // 2 + 1}.{name}{index % 2 + 1}"
                destinations |= {f"{prefix}.{key}": getattr(layer, key) for key in keys}
        if tower.hidden and not tower.gru:
            destinations["fc1.weight"] = tower.hidden.weight[:-CONTEXT_SIZE, :-CONTEXT_SIZE]
            destinations["fc1.bias"] = tower.hidden.bias[:-CONTEXT_SIZE]
        for key, destination in destinations.items():
            destination.copy_(get_tensor(key, destination))


def _select_by_prefix(weights: Weights, prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}


def _get_shapes(weights: Weights) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in weights.items()}


def _split_tags_by_tower(tags: tuple[str, ...], weights: Weights) -> list[tuple[str, ...]]:
    first_output_count = len(weights["towers.0.output.bias"])
    return [tags[:first_output_count], tags[first_output_count:]]
