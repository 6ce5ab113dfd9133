"""The metric of DCASE 2020 task 5, computed by sorting.

Each true positive, false positive and false negative holds over one interval of thresholds, so the counts
at every threshold follow from the sorted interval endpoints.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trainer.data.dataset import Dataset
from trainer.data.taxonomies import Category, get_categories

Level = Literal["coarse", "fine"]
Floats = NDArray[np.floating]
Mask = NDArray[np.bool_]

MIN_THRESHOLD = 0.01
F1_THRESHOLD = 0.5


@dataclass(frozen=True)
class CountCurve:
    """Confusion counts at ascending thresholds, the last of which is 1."""

    thresholds: Floats
    counts: NDArray[np.intp]  # (3, thresholds): true positives, false positives, false negatives.

    @property
    def precision(self) -> Floats:
        true_positives, false_positives, _ = self.counts
        return np.asarray(true_positives / np.maximum(true_positives + false_positives, 0.5))

    @property
    def recall(self) -> Floats:
        true_positives, _, false_negatives = self.counts
        return np.asarray(true_positives / np.maximum(true_positives + false_negatives, 0.5))

    @property
    def has_positives(self) -> bool:
        return bool(self.counts[[0, 2]].any())

    def compute_auprc(self) -> float:
        order = np.lexsort((-self.thresholds, self.recall))
        return float(np.trapezoid(np.r_[1, self.precision[order], 0], np.r_[0, self.recall[order], 1]))

    def compute_f1(self) -> float:
        true_positives, false_positives, false_negatives = self.counts[
            :, np.searchsorted(self.thresholds, F1_THRESHOLD)
        ]
        return float(2 * true_positives / max(2 * true_positives + false_positives + false_negatives, 1))


def compute_official_scores(dataset: Dataset, probabilities: Floats, level: Level) -> dict[str, Any] | None:
    """Return one level's scores, or None if it has no predictions or no positives. NaN counts as 0.

    A category without positives scores None, and is excluded from the macro average.
    """
    coarse, fine = np.hsplit(probabilities, [len(dataset.taxonomy.coarse)])
    if np.isnan(coarse if level == "coarse" else fine).all():
        return None
    probabilities = np.nan_to_num(probabilities)
    curves = {
        category.name: _build_curve(dataset, probabilities, category, level)
        for category in get_categories(dataset.taxonomy)
        if level == "coarse" or category.fine
    }
    areas = {name: curve.compute_auprc() if curve.has_positives else None for name, curve in curves.items()}
    scored = [area for area in areas.values() if area is not None]
    if not scored:
        return None
    thresholds = np.unique(np.concatenate([curve.thresholds for curve in curves.values()]))
    counts = [curve.counts[:, np.searchsorted(curve.thresholds, thresholds)] for curve in curves.values()]
    micro = CountCurve(thresholds, np.sum(counts, axis=0))
    return {
        "macro_auprc": float(np.mean(scored)),
        "micro_auprc": micro.compute_auprc(),
        "micro_f1": micro.compute_f1(),
        "class_auprc": areas,
    }


def _build_curve(dataset: Dataset, probabilities: Floats, category: Category, level: Level) -> CountCurve:
    columns, other = ([category.column], None) if level == "coarse" else (category.children, category.other)
    scores, truth = probabilities[:, columns], dataset.present[:, columns]
    absent = dataset.labeled[:, columns] & ~truth
    other_score = np.zeros(len(dataset)) if other is None else probabilities[:, other]
    other_truth = np.zeros(len(dataset), bool) if other is None else dataset.present[:, other]
    thresholds = np.unique(np.append(scores[scores >= MIN_THRESHOLD], 1.0))

    def count_active(where: Mask, low: ArrayLike = -np.inf, high: ArrayLike = np.inf) -> NDArray[np.intp]:
        """At each threshold, count the intervals selected by `where` that have low < threshold <= high."""
        highs = np.broadcast_to(high, where.shape)[where]
        lows = np.minimum(np.broadcast_to(low, where.shape)[where], highs)
        return np.searchsorted(np.sort(lows), thresholds) - np.searchsorted(np.sort(highs), thresholds)

    max_score = np.maximum(scores.max(axis=1, initial=0), other_score)
    max_true_score = scores.max(axis=1, where=truth, initial=0)
    # If the label is "other or unknown", any prediction is a true positive and none is a false positive.
    true_positives = count_active(truth, high=scores) + count_active(
        other_truth, low=max_true_score, high=max_score
    )
    false_positives = count_active(absent & ~other_truth[:, None], high=scores)
    if other is not None:
        min_score = scores.min(axis=1) if columns else -np.inf
        false_positives += count_active(absent.all(axis=1) & ~other_truth, low=min_score, high=other_score)
    false_negatives = count_active(truth, low=scores) + count_active(
        other_truth & ~truth.any(axis=1), low=max_score
    )
    return CountCurve(thresholds, np.stack([true_positives, false_positives, false_negatives]))
