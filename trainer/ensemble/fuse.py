"""Liu et al.'s weighted geometric mean of predictions. This module does not import torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sensord.domain.taxonomy import Taxonomy, clip_to_parents
from sensord.util.errors import DatasetError
from trainer.data.dataset import Dataset
from trainer.data.read import read_labels, select_split_rows
from trainer.scoring.precision import Floats, Mask
from trainer.scoring.predictions import read_prediction_files, write_predictions
from trainer.scoring.provenance import read_training_names
from trainer.scoring.scores import get_scorable_mask

MIN_PROBABILITY = 1e-7  # Without a floor, one system's 0 would force the mean to 0.


def compute_tag_weights(weights: Sequence[float] | Floats, is_predicted: Mask) -> Floats:
    """Return (systems, keys) weights that sum to 1 over the systems that predict each tag, or are all 0."""
    masked = np.asarray(weights, float)[:, None] * is_predicted
    return np.asarray(masked / np.maximum(masked.sum(0), np.finfo(float).tiny))


def fuse_predictions(
    systems: Floats, weights: Sequence[float], taxonomy: Taxonomy, single_label: bool
) -> Floats:
    """Fuse (clips, systems, keys) to (clips, keys). NaN marks a tag that a system does not predict."""
    tag_weights = compute_tag_weights(weights, ~np.isnan(systems[0]))
    fused: Floats = np.exp((_compute_log_probabilities(systems) * tag_weights).sum(1))
    fused[:, ~tag_weights.any(0)] = np.nan
    if single_label:
        fused /= np.nansum(fused, 1, keepdims=True)
    clip_to_parents(fused, taxonomy)
    fused[~np.nan_to_num(systems).any((1, 2))] *= 0  # Digital silence stays at 0.
    return fused


def fuse_prediction_files(
    paths: Sequence[Path], weights: list[float] | None, data: Path | None, split: str, output_path: Path
) -> list[float]:
    """Write the fused predictions, and return their weights: `weights`, else fitted on `data`, else equal."""
    labels = read_labels(data) if data else None
    files = read_prediction_files(paths, labels.taxonomy if labels else None)
    taxonomy, names = files[0].taxonomy, files[0].names
    systems = np.stack([file.align_rows(names) for file in files], 1)
    if weights is None and labels and data:
        truth = labels.select_rows(select_split_rows(labels.clips, split, data))
        labeled_systems = np.stack([file.align_rows(truth.names, labels.names) for file in files], 1)
        weights = fit_weights(labeled_systems, truth)
    weights, sums = weights or [1.0] * len(paths), np.nansum(systems, 2)
    single_label = np.allclose(sums[sums > 0], 1, atol=1e-4)
    fused = fuse_predictions(systems, weights, taxonomy, single_label)
    write_predictions(
        output_path, names, taxonomy, fused, frozenset().union(*map(read_training_names, paths))
    )
    return weights


def fit_weights(systems: Floats, dataset: Dataset) -> list[float]:
    """Return the weights, summing to 1, that minimize cross-entropy on the verified clips."""
    from scipy.optimize import Bounds, minimize

    rows, columns = get_scorable_mask(dataset), ~np.isnan(systems).any((0, 1))
    log_probs = _compute_log_probabilities(systems)[rows][:, :, columns]
    truth, is_labeled = dataset.present[rows][:, columns], dataset.mask[rows][:, columns]
    if not (truth & is_labeled).any():
        raise DatasetError("cannot fit weights: no tag that every input predicts has a verified positive")

    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        fused = np.minimum(weights @ log_probs, -MIN_PROBABILITY)
        if dataset.single_label:
            fused -= np.log(np.exp(fused).sum(1, keepdims=True))
            losses, gradients = -fused * truth, np.exp(fused) * truth.any(1, keepdims=True) - truth
        else:
            losses = -np.where(truth, fused, np.log(-np.expm1(fused))) * is_labeled
            gradients = np.where(truth, -1, 1 / np.expm1(-fused)) * is_labeled
        return float(losses.sum() / len(truth)), np.einsum("csk,ck->s", log_probs, gradients) / len(truth)

    initial = np.full(systems.shape[1], 1 / systems.shape[1])
    simplex: Any = {"bounds": Bounds(0, 1), "constraints": {"type": "eq", "fun": lambda w: w.sum() - 1}}
    solution = minimize(compute_loss, initial, jac=True, method="SLSQP", **simplex)
    return [round(float(weight), 3) for weight in solution.x]


def _compute_log_probabilities(systems: Floats) -> Floats:
    return np.asarray(np.log(np.maximum(np.nan_to_num(systems, nan=1), MIN_PROBABILITY), dtype=float))
