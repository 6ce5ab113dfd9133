"""Post-training steps: weight averaging, logit shift and selection of the hierarchy fusion."""

from typing import get_args

import numpy as np
import torch

from trainer.examples.sources import FloatArray
from trainer.examples.task import Task
from trainer.nets.network import Network
from trainer.recipe import Fusion, Recipe
from trainer.scoring.scores import compute_primary_metric
from trainer.training.batches import iter_batches, split_into_batches
from trainer.training.checkpoint import Checkpoint, History
from trainer.training.distributed import enable_autocast, get_device
from trainer.training.inference import compute_clip_probabilities, compute_logits

BATCH_NORM_EXAMPLE_COUNT = 4096


def select_best_epochs(recipe: Recipe, history: History) -> list[int]:
    """Return the epochs to average: those with the best validation score, or the last without validation."""
    ranking = sorted((row.get("score", 0), -row.get("validation_loss", 0), row["epoch"]) for row in history)
    return sorted(int(epoch) for _, _, epoch in ranking[::-1][: recipe.best_epochs])


@torch.no_grad()
def finalize_network(
    network: Network, recipe: Recipe, task: Task, checkpoint: Checkpoint, history: History
) -> FloatArray | None:
    """Update `network` in place. If it averages several epochs, return their mean validation predictions."""
    epochs, epoch_parameters, predictions = select_best_epochs(recipe, history), [], []
    for epoch in epochs:
        network.load_stored_tensors(checkpoint.load_weights(epoch))
        epoch_parameters.append([parameter.clone() for parameter in network.parameters()])
        if task.validation and len(epochs) > 1:
            logits = compute_logits(network, task.build_validation_source(), recipe.batch_size)
            predictions.append(compute_clip_probabilities(network, logits, recipe, task))
    if len(epochs) > 1:
        for parameter, *values in zip(network.parameters(), *epoch_parameters, strict=True):
            parameter.copy_(torch.stack(values).mean(0))
        if not recipe.freeze_norms:
            _update_batch_norm_statistics(network, recipe, task)
    network.shift_logits(torch.tensor([recipe.logit_shift.get(key, 0.0) for key in task.taxonomy.keys]))
    if recipe.network.fusion == "auto":
        _select_fusion(network, recipe, task)
    return np.mean(predictions, 0) if predictions else None


def _update_batch_norm_statistics(network: Network, recipe: Recipe, task: Task) -> None:
    """Recompute the running statistics, which are invalid for averaged weights."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.reset_running_stats()
            module.momentum = None  # Cumulative mean over the batches.
    indices = np.random.default_rng(0).permutation(len(task.source))[:BATCH_NORM_EXAMPLE_COUNT]
    batches = iter_batches(task.source, split_into_batches(indices, recipe.batch_size), (), get_device())
    network.train()
    with enable_autocast():
        for batch in batches:
            network(batch.features, batch.context)


def _select_fusion(network: Network, recipe: Recipe, task: Task) -> None:
    if not (task.validation and network.hierarchy.trained_children.any()):
        return
    logits, scores = compute_logits(network, task.build_validation_source(), recipe.batch_size), {}
    for fusion in get_args(Fusion):
        network.hierarchy.fusion = fusion
        probabilities = compute_clip_probabilities(network, logits, recipe, task)
        scores[fusion] = compute_primary_metric(task.validation.dataset, probabilities)
    network.hierarchy.fusion = max(scores, key=scores.__getitem__)
