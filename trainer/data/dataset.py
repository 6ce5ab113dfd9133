"""The in-memory representation of clips and labels, shared by all dataset layouts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sensord.domain.context import Context
from sensord.domain.taxonomy import Taxonomy
from sensord.util.errors import DatasetError
from trainer.data.taxonomies import get_categories

Labels = NDArray[np.float32]  # (..., keys): from ABSENT to PRESENT, or UNKNOWN.
ABSENT, PRESENT, UNKNOWN = 0.0, 1.0, np.nan
CSV_UNKNOWN = -1  # UNKNOWN in a CSV file. Only readers and writers use it.


@dataclass(frozen=True, slots=True)
class Clip:
    """One recording. `name` identifies it in label files and prediction files."""

    name: str
    path: Path
    split: str = "train"  # "train", "validate" or "test".
    group: str = ""  # Sensor or source recording, never split across folds. Empty means a group of one.
    context: Context = field(default_factory=Context)
    verified: bool = True
    fold: int | None = None  # The dataset's predefined fold.
    weight: float | None = None  # Overrides the recipe's `unverified_weight`.
    capture: str = ""  # The daemon's capture reason, "random" or "uncertain". Empty for other sources.
    # True if `group` cannot keep the clip's source out of training when the clip is held out.
    may_leak: bool = field(default=False, compare=False)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labeled clips. `labels` and the matrices derived from it are (clips, taxonomy.keys)."""

    taxonomy: Taxonomy
    clips: tuple[Clip, ...]
    labels: Labels  # The fraction of annotators who marked the tag present, or UNKNOWN.
    single_label: bool = False

    def __len__(self) -> int:
        return len(self.clips)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(clip.name for clip in self.clips)

    @cached_property
    def verified(self) -> NDArray[np.bool_]:
        return np.array([clip.verified for clip in self.clips], bool)

    @cached_property
    def labeled(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.labels)

    @cached_property
    def targets(self) -> NDArray[np.float32]:
        """`labels` with 0 for UNKNOWN, for use with `mask` in a loss."""
        return np.nan_to_num(self.labels)

    @cached_property
    def present(self) -> NDArray[np.bool_]:
        """The positives for scoring: tags marked by at least half of the annotators."""
        return self.labels >= 0.5

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        """The loss mask. A positive "other or unknown" tag masks its absent siblings, which it may denote."""
        mask = self.labeled.copy()
        for category in get_categories(self.taxonomy):
            if category.other is not None:
                has_other = self.labels[:, [category.other]] > 0
                mask[:, category.children] &= ~has_other | (self.labels[:, category.children] > 0)
        return mask

    @property
    def has_tags(self) -> NDArray[np.bool_]:
        return np.asarray(self.targets.any(axis=1))

    @property
    def trainable_keys(self) -> tuple[str, ...]:
        """The keys with at least one nonzero label."""
        return tuple(compress(self.taxonomy.keys, np.any(self.labels > 0, axis=0)))

    def get_tags(self, row: int) -> list[str]:
        """Return the keys with a nonzero label in clip `row`."""
        return list(compress(self.taxonomy.keys, self.labels[row] > 0))

    def compute_weights(self, unverified: float = 1.0) -> NDArray[np.float32]:
        """Return each clip's loss weight. `unverified` is the default for unverified clips."""
        defaults = {True: 1.0, False: unverified}
        weights = [defaults[clip.verified] if clip.weight is None else clip.weight for clip in self.clips]
        return np.array(weights, np.float32)

    def get_split_rows(self, split: str) -> NDArray[np.intp]:
        return np.flatnonzero([clip.split == split for clip in self.clips])

    def select_rows(self, rows: ArrayLike) -> Self:
        """Return the subset given by `rows`, which holds indices or a boolean mask."""
        indices = to_indices(rows, len(self))
        return replace(self, clips=tuple(self.clips[row] for row in indices), labels=self.labels[indices])

    def replace_targets(self, targets: ArrayLike) -> Self:
        """Return a copy with `targets` as its labels. UNKNOWN labels stay UNKNOWN."""
        return replace(self, labels=np.where(self.labeled, targets, UNKNOWN).astype(np.float32))

    def threshold_labels(self, above: float = 0.3) -> Self:
        """Return a copy with binary labels. By default, one vote in three is a positive."""
        return self.replace_targets(self.labels > above)


def to_indices(rows: ArrayLike, row_count: int) -> NDArray[np.intp]:
    """Convert indices or a boolean mask, possibly an empty list, to an index array."""
    return np.arange(row_count)[np.asarray(rows)] if np.size(rows) else np.zeros(0, np.intp)


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    if any(dataset.taxonomy.keys != datasets[0].taxonomy.keys for dataset in datasets):
        raise DatasetError("the datasets have different tags; specify one taxonomy file for all of them")
    clips = tuple(clip for dataset in datasets for clip in dataset.clips)
    labels = np.concatenate([dataset.labels for dataset in datasets])
    return Dataset(datasets[0].taxonomy, clips, labels, all(dataset.single_label for dataset in datasets))
