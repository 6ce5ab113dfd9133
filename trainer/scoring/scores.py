"""The scores shared by training, reports and `trainer evaluate`."""

from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from trainer.data.dataset import Dataset
from trainer.scoring.official import Level, compute_official_scores
from trainer.scoring.ranking import compute_reciprocal_ranks

METRIC_NAMES = {"macro_auprc": "macro AUPRC", "micro_auprc": "micro AUPRC", "micro_f1": "micro F1"}


def get_scorable_mask(dataset: Dataset) -> NDArray[np.bool_]:
    """Return a mask of the verified clips, or of all clips if none is verified."""
    return dataset.verified if dataset.verified.any() else np.ones(len(dataset), bool)


def describe_leakage(dataset: Dataset) -> str:
    """Return the warning that accompanies any score on an ungrouped split, or "" for a grouped one."""
    if not (count := sum(clip.may_leak for clip in dataset.clips)):
        return ""
    return (
        f"Ungrouped split: {count} of the {len(dataset)} scored clips have no group, or share theirs with "
        "training clips, so leakage of a source recording or sensor may inflate the scores."
    )


def compute_scores(dataset: Dataset, probabilities: NDArray[np.floating]) -> dict[str, Any]:
    """Return each scorable level's official scores, MAP@3 and accuracy if single-label, and any warning."""
    rows = get_scorable_mask(dataset)
    dataset, probabilities = dataset.select_rows(rows), probabilities[rows]
    levels = {level: compute_official_scores(dataset, probabilities, level) for level in get_args(Level)}
    scores: dict[str, Any] = {level: result for level, result in levels.items() if result}
    if dataset.single_label:
        ranks = compute_reciprocal_ranks(dataset.targets.argmax(axis=1), probabilities)
        scores |= {"map3": float(ranks.mean()), "accuracy": float(np.mean(ranks == 1))}
    if scores and (warning := describe_leakage(dataset)):
        scores["warning"] = warning
    return scores


def compute_primary_metric(dataset: Dataset, probabilities: NDArray[np.floating]) -> float:
    """Return the model selection metric: MAP@3, or the mean of the levels' macro AUPRC."""
    scores = compute_scores(dataset, probabilities)
    if dataset.single_label:
        return float(scores["map3"])
    return float(
        np.mean([scores[level]["macro_auprc"] for level in get_args(Level) if level in scores] or [0])
    )


def get_primary_metric_name(dataset: Dataset) -> str:
    return "MAP@3" if dataset.single_label else "macro AUPRC"
