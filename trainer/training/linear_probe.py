"""Logistic regression on frozen embeddings, with one label per clip and several time steps per clip."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize
from scipy.special import expit

from trainer.data.dataset import to_indices

Matrix = NDArray[np.float32]

MAX_ITERATION_COUNT = 60
SHRINKAGE = 1.0  # Added to the covariance's eigenvalues, as a multiple of their mean.


@dataclass(frozen=True, eq=False)
class Embeddings:
    """The input of a network's output layer. Clip i has the next `step_counts[i]` rows of `steps`."""

    steps: Matrix  # (steps, size)
    step_counts: NDArray[np.intp]

    @classmethod
    def from_clips(cls, clips: Sequence[Matrix]) -> Self:
        return cls(np.concatenate(clips), np.array([len(clip) for clip in clips], np.intp))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(np.concatenate([p.steps for p in parts]), np.concatenate([p.step_counts for p in parts]))

    def __len__(self) -> int:
        return len(self.step_counts)

    @cached_property
    def _starts(self) -> NDArray[np.intp]:
        return np.cumsum(self.step_counts) - self.step_counts

    def select_rows(self, rows: ArrayLike) -> Self:
        """Return the clips given by indices or a boolean mask, in their original order."""
        mask = np.isin(np.arange(len(self)), to_indices(rows, len(self)))
        return type(self)(self.steps[np.repeat(mask, self.step_counts)], self.step_counts[mask])

    def compute_logits(self, layer: Matrix) -> Matrix:
        """Return (clips, tags) for `layer`: (tags, size + 1), with the bias last."""
        return self.pool_logits(self.steps @ layer[:, :-1].T + layer[:, -1])[0]

    def pool_logits(self, step_logits: Matrix) -> tuple[Matrix, Matrix]:
        """Return each clip's log mean odds, (clips, tags), and its derivative by each step, (steps, tags)."""
        peaks = np.maximum.reduceat(step_logits, self._starts)
        odds = np.exp(np.maximum(step_logits - np.repeat(peaks, self.step_counts, 0), -30))
        sums = np.add.reduceat(odds, self._starts)
        pooled = peaks + np.log(sums / self.step_counts[:, None].astype(np.float32))
        return pooled, odds / np.repeat(sums, self.step_counts, 0)


@dataclass(frozen=True, eq=False)
class Whitening:
    """Coordinates in which the squared norm of a weight change approximates its effect on typical sound."""

    mean: Matrix  # (size,)
    basis: Matrix  # (size, size). Features that never vary, such as a neutral context, have zero rows.

    @classmethod
    def from_embeddings(cls, embeddings: Embeddings) -> Self:
        mean = embeddings.steps.mean(0)
        centered = embeddings.steps - mean
        variances, axes = np.linalg.eigh(centered.T @ centered / len(centered))
        basis = axes / np.sqrt(variances.clip(0) + SHRINKAGE * variances.mean() + 1e-12)
        return cls(mean, (basis * (np.ptp(embeddings.steps, axis=0) > 0)[:, None]).astype(np.float32))


def fit_layer(
    initial: Matrix,
    embeddings: Embeddings,
    targets: Matrix,
    weights: Matrix,
    whitening: Whitening,
    penalty: float,
) -> Matrix:
    """Return the layer, (tags, size + 1), that minimizes weighted cross-entropy plus an L2 penalty.

    `targets` and `weights` are (clips, tags). The penalty is on the whitened distance from `initial`.
    """
    initial_logits = embeddings.steps @ initial[:, :-1].T + initial[:, -1]

    def to_layer_change(parameters: NDArray[np.floating]) -> Matrix:
        whitened = parameters.reshape(initial.shape).astype(np.float32)
        change = whitened[:, :-1] @ whitening.basis.T
        return np.column_stack([change, whitened[:, -1] - change @ whitening.mean])

    def compute_loss(parameters: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        change = to_layer_change(parameters)
        logits, shares = embeddings.pool_logits(
            initial_logits + embeddings.steps @ change[:, :-1].T + change[:, -1]
        )
        loss = np.sum(weights * (np.logaddexp(0, logits) - targets * logits), dtype=float)
        errors = shares * np.repeat(weights * (expit(logits) - targets), embeddings.step_counts, 0).astype(
            np.float32
        )
        bias_gradient = errors.sum(0)
        weight_gradient = (
            errors.T @ embeddings.steps - np.outer(bias_gradient, whitening.mean)
        ) @ whitening.basis
        gradient = np.column_stack([weight_gradient, bias_gradient]).ravel()
        return loss + penalty * parameters @ parameters / 2, gradient + penalty * parameters

    result = minimize(
        compute_loss,
        np.zeros(initial.size),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": MAX_ITERATION_COUNT, "ftol": 1e-6},
    )
    return initial + to_layer_change(result.x)
