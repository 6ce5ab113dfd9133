"""Batches of examples as tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from trainer.examples.sources import Example


class Batch(NamedTuple):
    features: Tensor  # (n, frames, bands)
    context: Tensor  # (n, 16)
    target: Tensor  # (n, keys)
    mask: Tensor  # (n, keys)
    weight: Tensor  # (n,)
    frame_labels: Tensor = torch.empty(0)  # (n, time steps, keys), NaN where unknown; or empty
    teacher_logits: Tensor = torch.empty(0)  # (n, teacher classes); or empty

    def to_device(self, device: torch.device) -> "Batch":
        return Batch(*(field.to(device, non_blocking=True) for field in self))


@runtime_checkable
class RenderedSource(Protocol):
    """An example source whose training batches are planned by loader processes and rendered on the device."""

    @property
    def teacher_class_count(self) -> int: ...

    def plan_batch(self, indices: Sequence[int], rng: np.random.Generator) -> Any:
        """Return a picklable description of the batch. All randomness comes from `rng`."""

    def render_batch(self, plan: Any, device: torch.device) -> Batch: ...


def collate_examples(examples: Sequence[Example]) -> Batch:
    return Batch(*(torch.from_numpy(np.array(field, np.float32)) for field in zip(*examples, strict=True)))
