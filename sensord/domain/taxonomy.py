"""The tag taxonomy (coarse tags, and fine tags under them) and the operations on its hierarchy."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from sensord.util.serialization import StoredModel


class Taxonomy(StoredModel):
    """Tag names by code: "2" is coarse, "2-1" its first child, and "2-X" its "other or unknown" child."""

    coarse: dict[str, str] = Field(alias="coarse")
    fine: dict[str, str] = Field(default_factory=dict, alias="fine")

    @classmethod
    def from_names(cls, names: Iterable[str]) -> Self:
        """Return a taxonomy with only coarse tags, numbered from 1."""
        return cls(coarse={str(number): name for number, name in enumerate(names, 1)})

    @model_validator(mode="after")
    def _validate_hierarchy(self) -> Self:
        for code, name in self.fine.items():
            if code.rpartition("-")[0] not in self.coarse:
                raise ValueError(f"fine tag {name!r} has the code {code!r}, which is under no coarse tag")
        if duplicates := sorted({key for key in self.keys if self.keys.count(key) > 1}):
            raise ValueError(f"duplicate tag names: {', '.join(duplicates)}")
        return self

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """Every tag's key, such as "coarse.dog", in the order of a model's outputs: coarse, then fine."""
        coarse_keys = (f"coarse.{name}" for name in self.coarse.values())
        return (*coarse_keys, *(f"fine.{name}" for name in self.fine.values()))

    @cached_property
    def codes(self) -> tuple[str, ...]:
        """The code of each of `keys`."""
        return (*self.coarse, *self.fine)

    @cached_property
    def parent_indices(self) -> tuple[int, ...]:
        """For each fine tag, the index of its coarse parent."""
        return tuple(self.codes.index(code.rpartition("-")[0]) for code in self.fine)

    @cached_property
    def coarse_indices(self) -> tuple[int, ...]:
        """For each of `keys`, the index of its parent, or its own index if it is coarse."""
        return (*range(len(self.coarse)), *self.parent_indices)


def clip_to_parents(probabilities: NDArray[np.floating], taxonomy: Taxonomy) -> None:
    """Limit each fine tag of (rows, keys) to its parent's value, in place. A NaN parent sets no limit."""
    fine, parents = probabilities[:, len(taxonomy.coarse) :], probabilities[:, list(taxonomy.parent_indices)]
    np.copyto(fine, parents, where=fine > parents)


def propagate_to_parents(labels: NDArray[Any], taxonomy: Taxonomy) -> None:
    """Raise each parent of (..., keys), even a NaN one, to its largest positive child, in place."""
    for child, parent in enumerate(taxonomy.parent_indices, len(taxonomy.coarse)):
        parent_labels, child_labels = labels[..., parent], labels[..., child]
        np.fmax(parent_labels, child_labels, out=parent_labels, where=child_labels > 0)


def expand_labels(labels: NDArray[np.floating], taxonomy: Taxonomy) -> None:
    """Apply the hierarchy to (..., keys) labels, in place.

    A positive fine tag implies its parent. A positive parent with no positive child makes its children NaN.
    """
    is_fine = np.arange(len(taxonomy.keys)) >= len(taxonomy.coarse)
    is_specified = (labels > 0) & is_fine
    propagate_to_parents(is_specified, taxonomy)
    propagate_to_parents(labels, taxonomy)
    labels[((labels > 0) & ~is_specified)[..., list(taxonomy.coarse_indices)] & is_fine] = np.nan


def map_columns(values: NDArray[Any], source: Sequence[object], target: Sequence[object]) -> NDArray[Any]:
    """Reindex floats from (..., `source` keys) to (..., `target` keys), with NaN for missing keys."""
    source_indices = {key: index for index, key in enumerate(source)}
    padded = np.insert(values, len(source), np.nan, axis=-1)
    return padded[..., [source_indices.get(key, -1) for key in target]]


SONYC = Taxonomy(
    coarse={
        "1": "engine",
        "2": "machinery-impact",
        "3": "non-machinery-impact",
        "4": "powered-saw",
        "5": "alert-signal",
        "6": "music",
        "7": "human-voice",
        "8": "dog",
    },
    fine={
        "1-1": "small-sounding-engine",
        "1-2": "medium-sounding-engine",
        "1-3": "large-sounding-engine",
        "1-X": "engine-of-uncertain-size",
        "2-1": "rock-drill",
        "2-2": "jackhammer",
        "2-3": "hoe-ram",
        "2-4": "pile-driver",
        "2-X": "other-unknown-impact-machinery",
        "3-1": "non-machinery-impact",
        "4-1": "chainsaw",
        "4-2": "small-medium-rotating-saw",
        "4-3": "large-rotating-saw",
        "4-X": "other-unknown-powered-saw",
        "5-1": "car-horn",
        "5-2": "car-alarm",
        "5-3": "siren",
        "5-4": "reverse-beeper",
        "5-X": "other-unknown-alert-signal",
        "6-1": "stationary-music",
        "6-2": "mobile-music",
        "6-3": "ice-cream-truck",
        "6-X": "music-from-uncertain-source",
        "7-1": "person-or-small-group-talking",
        "7-2": "person-or-small-group-shouting",
        "7-3": "large-crowd",
        "7-4": "amplified-speech",
        "7-X": "other-unknown-human-voice",
        "8-1": "dog-barking-whining",
    },
)
