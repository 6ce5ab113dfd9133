"""Deterministic batch loading: the seed and the batch index determine every example."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from sensord.util.cpu import count_usable_cores
from trainer.examples.batch import Batch, RenderedSource, collate_examples
from trainer.examples.sources import ExampleSource, IndexArray

MAX_WORKER_COUNT = 12


@dataclass
class _BatchDataset(Dataset[Any]):
    source: ExampleSource
    batch_indices: Sequence[IndexArray]
    seed: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.batch_indices)

    def __getitem__(self, index: int) -> Any:
        indices, rng = self.batch_indices[index].tolist(), np.random.default_rng([*self.seed, index])
        if isinstance(self.source, RenderedSource):
            return self.source.plan_batch(indices, rng)
        return collate_examples(self.source.get_batch(indices, rng))


def iter_batches(
    source: ExampleSource, batch_indices: Sequence[IndexArray], seed: tuple[int, ...], device: torch.device
) -> Iterator[Batch]:
    """Yield one batch on `device` per array of indices. For a GPU, worker processes prefetch them."""
    dataset, is_gpu = _BatchDataset(source, batch_indices, seed), device.type == "cuda"
    core_count = count_usable_cores() // torch.cuda.device_count() if is_gpu else 0
    workers = min(MAX_WORKER_COUNT, core_count, len(dataset) // 8)
    method = "fork" if workers else None  # A source need not be picklable.
    loader = DataLoader(dataset, None, num_workers=workers, pin_memory=is_gpu, multiprocessing_context=method)
    for item in loader:
        yield (
            source.render_batch(item, device)
            if isinstance(source, RenderedSource)
            else item.to_device(device)
        )


def split_into_batches(indices: IndexArray, max_size: int) -> list[IndexArray]:
    """Return batches of near-equal size, because a tiny last batch would distort batch norm."""
    return np.array_split(indices, -(-len(indices) // max_size)) if len(indices) else []
