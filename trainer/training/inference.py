"""Inference with torch, for validation and the loss monitor."""

import numpy as np
import torch
from torch import Tensor

from trainer.examples.sources import ExampleSource, FloatArray, IndexArray
from trainer.examples.task import Task
from trainer.nets.network import Network
from trainer.recipe import Recipe
from trainer.training import distributed
from trainer.training.batches import iter_batches, split_into_batches


@torch.no_grad()
def compute_logits(
    network: Network, source: ExampleSource, batch_size: int, indices: IndexArray | None = None
) -> Tensor:
    """Return (examples, keys) on the CPU, for the examples at `indices` or for all."""
    indices = np.arange(len(source)) if indices is None else indices
    logits, offset = torch.empty(len(indices), sum(network.level_sizes)), 0
    network.eval()
    with distributed.enable_autocast():
        for batch in iter_batches(source, split_into_batches(indices, batch_size), (), network.device):
            logits[offset : offset + len(batch.features)] = network(batch.features, batch.context)
            offset += len(batch.features)
    return logits


def compute_logits_distributed(network: Network, source: ExampleSource, batch_size: int) -> Tensor:
    """Return the logits of all examples, sharded over the processes. Every process must call this."""
    shard = np.array_split(np.arange(len(source)), distributed.get_world_size())[distributed.get_rank()]
    return torch.cat(distributed.gather_objects(compute_logits(network, source, batch_size, shard)))


def compute_clip_probabilities(network: Network, logits: Tensor, recipe: Recipe, task: Task) -> FloatArray:
    """Convert the logits of the validation windows to (clips, keys) probabilities, as the daemon does."""
    probabilities = network.to_probabilities(logits.to(network.device))
    return task.pool_by_clip(probabilities.cpu().numpy(), recipe.pooling)
