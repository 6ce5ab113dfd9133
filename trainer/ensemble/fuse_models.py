"""The weighted geometric mean as the head of a model file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sensord.model.archive import read_model
from trainer.ensemble.fuse import MIN_PROBABILITY, compute_tag_weights
from trainer.ensemble.join import get_shared_taxonomy, join_models
from trainer.export.model import HeldOutPredictions
from trainer.scoring.precision import Floats


class GeometricMean(nn.Module):
    def __init__(self, tag_weights: Floats, single_label: bool) -> None:
        super().__init__()
        self.tag_weights = torch.tensor(tag_weights, dtype=torch.float32)
        self.known_mask = torch.tensor(tag_weights.any(0), dtype=torch.float32)
        self.single_label = single_label

    def forward(self, members: Tensor) -> Tensor:
        """(n, models, keys) -> (n, keys)"""
        fused = (members.clamp(min=MIN_PROBABILITY).log() * self.tag_weights).sum(1).exp() * self.known_mask
        return fused / fused.sum(1, keepdim=True) if self.single_label else fused


def fuse_models(
    paths: Sequence[Path],
    weights: Sequence[float],
    output_path: Path,
    name: str,
    held_out: HeldOutPredictions | None = None,
    *,
    notes: str = "",
    licence: str = "",
    thresholds: Mapping[str, float] | None = None,
) -> None:
    """Write a fused model. Without `held_out`, its thresholds are the geometric mean of the models' own."""
    # Omit models with zero weight, which would only add inference time.
    paths, weights = zip(*((path, w) for path, w in zip(paths, weights, strict=True) if w), strict=True)
    manifests = [read_model(path, include_weights=False).manifest for path in paths]
    keys = get_shared_taxonomy(manifests).keys
    tag_weights = compute_tag_weights(
        weights, np.array([np.isin(keys, manifest.tags) for manifest in manifests])
    )
    model_thresholds = np.array([[manifest.get_threshold(key) for key in keys] for manifest in manifests])
    means = zip(keys, (model_thresholds**tag_weights).prod(0).round(3).tolist(), tag_weights.T, strict=True)
    inherited = {} if held_out else {key: mean for key, mean, key_weights in means if key_weights.any()}
    thresholds = {**inherited, **(thresholds or {})}
    head = GeometricMean(tag_weights, all(manifest.single_label for manifest in manifests))
    notes = f"{notes.strip()}\n\nA geometric mean, with the weights {', '.join(f'{w:g}' for w in weights)}."
    join_models(paths, head, output_path, name, notes, licence, held_out, thresholds)
