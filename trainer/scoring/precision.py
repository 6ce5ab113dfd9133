"""Per-tag metrics: precision, recall, average precision with a confidence interval, and thresholds."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sensord.domain.entry import DEFAULT_THRESHOLD
from trainer.data.dataset import Dataset
from trainer.scoring.scores import get_scorable_mask

Floats = NDArray[np.floating]
Mask = NDArray[np.bool_]

BOOTSTRAP_RESAMPLE_COUNT = 1000
BOOTSTRAP_BATCH_SIZE = 100
MIN_CLIPS_PER_CLASS = 5  # With fewer positives or negatives, the fitted threshold is mostly noise.
# For a poorly learned tag, always predicting positive maximizes F1. These limits exclude such thresholds.
MIN_THRESHOLD, MIN_PRECISION, MAX_FALSE_POSITIVE_RATE = 0.1, 0.5, 0.2


@dataclass(frozen=True)
class TagScore:
    """A tag's average precision and its 95% confidence interval, which are None without positives."""

    key: str
    clip_count: int
    positive_count: int
    average_precision: float | None = None
    low: float | None = None
    high: float | None = None


def compute_precision_recall(
    truth: ArrayLike, scores: ArrayLike, weights: Floats | None = None
) -> tuple[Floats, Floats, Floats]:
    """Return (precision, recall, threshold) per distinct score, descending. `weights` is (..., clips)."""
    truth, scores = np.ravel(truth), np.ravel(scores)
    order = np.argsort(-scores, kind="stable")
    weights = np.ones(len(order)) if weights is None else weights[..., order]
    ends = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))
    true_positives = np.cumsum(weights * truth[order], axis=-1)[..., ends]
    predicted = np.cumsum(weights, axis=-1)[..., ends]
    with np.errstate(invalid="ignore"):
        return (
            true_positives / np.maximum(predicted, 1e-9),
            true_positives / true_positives[..., -1:],
            scores[order][ends],
        )


def compute_average_precision(truth: ArrayLike, scores: ArrayLike) -> float:
    """Return scikit-learn's average precision (micro-averaged for several tags), or NaN without positives."""
    return float(_compute_area(*compute_precision_recall(truth, scores)[:2])) if np.any(truth) else np.nan


def compute_bootstrap_interval(truth: Mask, scores: Floats, seed: int = 0) -> tuple[float, float]:
    """Return the 95% confidence interval of one tag's average precision, by resampling clips."""
    rng = np.random.default_rng(seed)
    areas = []
    for _ in range(BOOTSTRAP_RESAMPLE_COUNT // BOOTSTRAP_BATCH_SIZE):
        draws = rng.integers(len(truth), size=(BOOTSTRAP_BATCH_SIZE, len(truth)))
        weights = np.array([np.bincount(draw, minlength=len(truth)) for draw in draws], np.float32)
        areas.append(_compute_area(*compute_precision_recall(truth, scores, weights)[:2]))
    low, high = np.nanpercentile(areas, [2.5, 97.5]).clip(0, 1)
    return float(low), float(high)


def iter_tag_predictions(dataset: Dataset, probabilities: Floats) -> Iterator[tuple[str, Mask, Floats]]:
    """Yield (key, labels, scores) for each predicted tag, over the scorable clips that have its label."""
    known = dataset.mask & get_scorable_mask(dataset)[:, None]
    for column, key in enumerate(dataset.taxonomy.keys):
        if not np.isnan(probabilities[:, column]).all():
            yield key, dataset.present[known[:, column], column], probabilities[known[:, column], column]


def _score_tag(key: str, truth: Mask, scores: Floats) -> TagScore:
    if not truth.any():
        return TagScore(key, len(truth), 0)
    low, high = compute_bootstrap_interval(truth, scores)
    return TagScore(key, len(truth), int(truth.sum()), compute_average_precision(truth, scores), low, high)


def compute_tag_scores(dataset: Dataset, probabilities: Floats) -> list[TagScore]:
    return list(starmap(_score_tag, iter_tag_predictions(dataset, probabilities)))


def fit_thresholds(dataset: Dataset, probabilities: Floats) -> dict[str, float]:
    """Return each predicted tag's threshold: the best F1, subject to the limits on false positives."""
    predictions = iter_tag_predictions(dataset, probabilities)
    return {key: _fit_threshold(truth, scores) for key, truth, scores in predictions}


def _fit_threshold(truth: Mask, scores: Floats) -> float:
    if min(truth.sum(), (~truth).sum()) < MIN_CLIPS_PER_CLASS:
        return DEFAULT_THRESHOLD
    precision, recall, cutoffs = compute_precision_recall(truth, scores)
    fpr_limit = float(np.quantile(scores[~truth], 1 - MAX_FALSE_POSITIVE_RATE, method="higher"))
    allowed = (cutoffs > fpr_limit) & (cutoffs >= MIN_THRESHOLD) & (precision >= MIN_PRECISION)
    if allowed.any():
        best = np.argmax(allowed * precision * recall / np.maximum(precision + recall, 1e-9))
        threshold = max(cutoffs[best : best + 2].mean(dtype=float), MIN_THRESHOLD)  # Midway to the next.
    else:
        threshold = max(fpr_limit + 0.001, DEFAULT_THRESHOLD)
    return min(round(float(threshold), 3), 0.999)  # Stored probabilities have three decimals.


def _compute_area(precision: Floats, recall: Floats) -> Floats:
    return np.asarray(np.sum(precision * np.diff(recall, axis=-1, prepend=0), axis=-1))
