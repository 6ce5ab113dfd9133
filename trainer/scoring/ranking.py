"""Ranking metrics for single-label data."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]

TOP_K = 3


def rank_classes(probabilities: Floats) -> NDArray[np.intp]:
    """Return class indices by descending probability, with NaN last: (clips, classes)."""
    return np.argsort(-probabilities, axis=1, kind="stable")


def compute_reciprocal_ranks(classes: NDArray[np.intp], probabilities: Floats) -> Floats:
    """Return 1 / rank of each clip's true class, or 0 outside the top three. The mean is MAP@3."""
    trained = ~np.isnan(probabilities[np.arange(len(classes)), classes])
    matches = rank_classes(probabilities)[:, :TOP_K] == classes[:, None]
    return np.asarray((matches / np.arange(1, matches.shape[1] + 1)).sum(axis=1) * trained)


def compute_confusion_matrix(classes: NDArray[np.intp], probabilities: Floats) -> NDArray[np.intp]:
    """Return clip counts by true class (rows) and predicted class (columns)."""
    matrix = np.zeros((probabilities.shape[1],) * 2, np.intp)
    np.add.at(matrix, (classes, rank_classes(probabilities)[:, 0]), 1)
    return matrix
