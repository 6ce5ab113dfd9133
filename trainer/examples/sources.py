"""Sources of training examples. A source is deterministic for given indices and RNG state."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from trainer.data.features import CachedFeatures

FloatArray = NDArray[np.float32]
BoolArray = NDArray[np.bool_]
IndexArray = NDArray[np.intp]


class Example(NamedTuple):
    features: FloatArray  # (frames, bands) in dB
    context: FloatArray  # (16,)
    target: FloatArray  # (keys,) from 0 to 1
    mask: FloatArray | BoolArray  # (keys,): nonzero where the target is known
    weight: float = 1.0
    frame_labels: FloatArray = np.empty((0, 0), np.float32)  # (time steps, keys), NaN where unknown


class ExampleSource(Protocol):
    def __len__(self) -> int:
        """Return the number of examples per epoch."""

    def get_batch(self, indices: Sequence[int], rng: np.random.Generator) -> Sequence[Example]:
        """Return examples of equal length. All randomness comes from `rng`, which is seeded per batch."""


def sample_examples(source: ExampleSource, count: int) -> Sequence[Example]:
    """Return a uniform sample with a fixed seed."""
    rng = np.random.default_rng(0)
    return source.get_batch(rng.permutation(len(source))[:count].tolist(), rng)


@dataclass(frozen=True)
class WindowSource:
    """One example per cached window, with the labels of its clip."""

    features: CachedFeatures
    contexts: FloatArray  # (clips, 16)
    targets: FloatArray  # (clips, keys)
    mask: BoolArray  # (clips, keys)
    weights: FloatArray  # (clips,)

    @cached_property
    def clip_indices(self) -> IndexArray:
        """The clip index of each window."""
        return np.repeat(np.arange(len(self.features)), self.features.window_counts)

    def __len__(self) -> int:
        return len(self.clip_indices)

    def get_batch(self, indices: Sequence[int], rng: np.random.Generator) -> Sequence[Example]:
        return [self.get_example(index) for index in indices]

    def get_example(self, index: int) -> Example:
        row = int(self.clip_indices[index])
        window = self.features[row][index - self.clip_indices.searchsorted(row)].astype(np.float32)
        return Example(window, self.contexts[row], self.targets[row], self.mask[row], self.weights[row])

    def get_labels(self) -> tuple[FloatArray, BoolArray]:
        """Return the targets and the mask, each (windows, keys)."""
        return self.targets[self.clip_indices], self.mask[self.clip_indices]

    def compute_balanced_probabilities(self) -> NDArray[np.float64]:
        """Return per-window sampling probabilities that make every class, and "no tag", equally frequent."""
        positives = np.multiply(*self.get_labels(), dtype=np.float64)
        classes = np.column_stack([positives, ~positives.any(1)])
        weights = (classes / np.maximum(classes.sum(0), 1)).sum(1)
        return np.asarray(weights / weights.sum())
