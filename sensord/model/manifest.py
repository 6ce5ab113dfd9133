"""The schema of manifest.json. Each field's alias is its stored key."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from sensord.audio.frontend import FrontEnd
from sensord.domain.context import ContextEncoder
from sensord.domain.entry import DEFAULT_THRESHOLD
from sensord.domain.taxonomy import Taxonomy
from sensord.util.serialization import StoredModel

FORMAT_VERSION = 1


class Member(StoredModel):
    """One network: `features` (N, frames, bands) and `context` (N, 16) to `probabilities` (N, keys)."""

    front_end: FrontEnd = Field(alias="front_end")
    context: ContextEncoder = Field(default=ContextEncoder(), alias="context")
    pooling: Literal["max", "geometric"] = Field(default="max", alias="pooling")  # Over a segment's windows.
    # If set, the graphs also accept shorter windows, in multiples of this frame count.
    frame_step: PositiveInt | None = Field(default=None, alias="frame_step")
    cpu_graph: str = Field(alias="cpu_graph")
    cpu_precision: Literal["int8", "float32"] = Field(alias="cpu_precision")
    gpu_graph: str = Field(alias="gpu_graph")  # Half precision, with float32 inputs and output.
    weights: str = Field(alias="weights")  # Safetensors, for retraining.
    recipe: dict[str, Any] = Field(default={}, alias="recipe")  # The trainer rebuilds the network from it.


class Manifest(StoredModel):
    """A model's metadata. Graphs and weights are referenced by their paths in the archive."""

    format_version: Literal[1] = Field(default=1, alias="format_version")
    name: str = Field(alias="name")
    taxonomy: Taxonomy = Field(alias="taxonomy")
    tags: tuple[str, ...] = Field(min_length=1, alias="tags")  # The trained keys. No others are reported.
    single_label: bool = Field(default=False, alias="single_label")  # If true, probabilities sum to 1.
    members: tuple[Member, ...] = Field(min_length=1, alias="members")
    # A graph from `members` (N, members, keys) to `probabilities` (N, keys).
    head: str | None = Field(default=None, alias="head")
    thresholds: dict[str, float] = Field(default={}, alias="thresholds")
    scores: dict[str, Any] = Field(default={}, alias="scores")
    training_clips: tuple[str, ...] = Field(default=(), alias="training_clips")  # Content hashes.
    checksums: dict[str, str] = Field(default={}, alias="checksums")  # SHA-256 by path; set by `write_model`.

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if unknown_tags := set(self.tags) - set(self.taxonomy.keys):
            raise ValueError(f"tags are not in the taxonomy: {', '.join(sorted(unknown_tags))}")
        if len(self.members) > 1 and self.head is None:
            raise ValueError("a model with several members requires a head")
        return self

    def get_threshold(self, key: str) -> float:
        """Return the minimum probability at which the tag `key` is present."""
        return self.thresholds.get(key, DEFAULT_THRESHOLD)
