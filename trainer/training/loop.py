"""The training loop that every model uses."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sensord.util.errors import SensordError
from trainer.examples.batch import Batch
from trainer.examples.sources import ExampleSource, FloatArray, IndexArray, WindowSource
from trainer.examples.task import Task
from trainer.nets.network import Network, NetworkOutputs
from trainer.recipe import Recipe
from trainer.scoring.scores import compute_primary_metric, describe_leakage, get_primary_metric_name
from trainer.training import distributed
from trainer.training.augment import apply_mix_style, apply_mixup, apply_spec_augment, drop_context
from trainer.training.batches import iter_batches, split_into_batches
from trainer.training.checkpoint import Checkpoint, History, TrainingState
from trainer.training.finalize import finalize_network, select_best_epochs
from trainer.training.inference import compute_clip_probabilities, compute_logits_distributed
from trainer.training.initialize import initialize_network
from trainer.training.loss import compute_batch_loss, compute_tag_losses, compute_training_loss
from trainer.training.loss_monitor import select_high_loss_examples
from trainer.training.optimizer import build_optimizers, compute_learning_rate_factor

log = logging.getLogger(__name__)

Seed = tuple[int, ...]


@dataclass(frozen=True)
class TrainingResult:
    network: Network  # On the CPU. Under torchrun, only the main process's is finalized.
    history: History
    excluded_indices: list[list[int]]  # The examples that the loss monitor excluded, per epoch that it ran.
    epoch_mean_probabilities: FloatArray | None  # (validation clips, keys), averaged over the best epochs.


@contextmanager
def _flush_denormals() -> Iterator[None]:
    """Decaying weights and moments become denormal, which slows CPU arithmetic many times over."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@_flush_denormals()
def train_network(recipe: Recipe, task: Task, checkpoint_directory: Path, fold: int = 0) -> TrainingResult:
    """Train one network, resuming from a checkpoint of the same recipe and data if there is one."""
    seed, is_main = (recipe.seed, recipe.variant, fold), distributed.is_main_process()
    _seed_torch(seed)
    network = initialize_network(recipe, task)
    runner = EpochRunner(network, recipe)
    checkpoint = Checkpoint.from_recipe(recipe, task, checkpoint_directory)
    state = distributed.run_on_main_process(checkpoint.load_state)
    if state.history:
        runner.load_state_dicts(state.state_dicts)
        log.info("Resuming after epoch %d.", len(state.history))

    for epoch in range(len(state.history), recipe.epochs):
        start_s = time.perf_counter()
        excluded = _run_loss_monitor(network, recipe, task.source, epoch, state)
        indices = _sample_indices(recipe, task.source, excluded, (*seed, epoch))
        loss = runner.train_epoch(task.source, indices, epoch, (*seed, epoch, distributed.get_rank()))
        metrics = {"fold": fold, "epoch": epoch + 1, "train_loss": loss}
        metrics |= _compute_validation_metrics(network, recipe, task)
        state.history.append(metrics | {"examples": len(indices), "seconds": time.perf_counter() - start_s})
        if is_main:
            state.state_dicts = runner.get_state_dicts(is_finished=epoch + 1 == recipe.epochs)
            checkpoint.save_state(state, select_best_epochs(recipe, state.history))
            log.info(_format_epoch_summary(recipe, task, state.history[-1], len(excluded)))

    _seed_torch(seed)
    probabilities = finalize_network(network, recipe, task, checkpoint, state.history) if is_main else None
    return TrainingResult(network.cpu().eval(), state.history, state.excluded_indices, probabilities)


class _TrainingNetwork(nn.Module):
    """Exposes all of a network's outputs through `forward`, which DistributedDataParallel requires."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: Tensor, context: Tensor) -> NetworkOutputs:
        return self.network.compute_outputs(features, context)


class EpochRunner:
    """A network on its training device, with its optimizers and gradient scaler."""

    def __init__(self, network: Network, recipe: Recipe) -> None:
        torch.backends.cudnn.deterministic = True  # So that a resumed run equals an uninterrupted one.
        self.network, self.recipe, self.device = network, recipe, distributed.get_device()
        network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.forward: nn.Module = _TrainingNetwork(network)
        if distributed.get_world_size() > 1:
            has_optional_outputs = bool(network.frame_output or network.teacher_output)
            self.forward = DistributedDataParallel(self.forward, find_unused_parameters=has_optional_outputs)
        self.optimizers = build_optimizers(network, recipe)
        is_float16 = distributed.get_half_dtype() == torch.float16
        self.scaler = torch.GradScaler(self.device.type, enabled=is_float16)
        self.stateful_objects: list[Any] = [self.scaler, *self.optimizers]

    def get_state_dicts(self, is_finished: bool) -> list[dict[str, Any]]:
        """A finished run keeps only its weights, which are sufficient to export it again."""
        weights = self.network.get_stored_tensors()
        return [weights, *({} if is_finished else item.state_dict() for item in self.stateful_objects)]

    def load_state_dicts(self, state_dicts: list[dict[str, Any]]) -> None:
        self.network.load_stored_tensors(state_dicts[0])
        for stateful, state_dict in zip(self.stateful_objects, state_dicts[1:], strict=True):
            if state_dict:  # The scaler's is also empty if the run started on hardware without float16.
                stateful.load_state_dict(state_dict)

    def train_epoch(self, source: ExampleSource, order: IndexArray, epoch: int, seed: Seed) -> float:
        """Train on this process's shard of the example indices in `order`, and return the mean loss."""
        _seed_torch(seed)
        self.network.train()
        for tower in self.network.tower_list:
            tower.trunk.train(not self.recipe.freeze_norms)
        shards = list(map(distributed.shard_batch, split_into_batches(order, self.recipe.batch_size)))
        batches = iter_batches(source, shards, seed, self.device)
        if (console := Console(stderr=True)).is_terminal and distributed.is_main_process():
            batches = iter(track(batches, f"Epoch {epoch + 1}", len(shards), console=console, transient=True))
        total_loss = torch.zeros((), device=self.device)
        for step, batch in enumerate(batches):
            factor = compute_learning_rate_factor(self.recipe, epoch, step, len(shards))
            total_loss += self._train_step(self._augment_batch(batch), factor)
        distributed.broadcast_tensors(self.network.buffers())  # Batch norm statistics differ per process.
        loss = float(np.mean(distributed.gather_objects(total_loss.item()))) / len(shards)
        if not math.isfinite(loss):
            raise SensordError(f"training diverged in epoch {epoch + 1}: lower learning_rate")
        return loss

    def _augment_batch(self, batch: Batch) -> Batch:
        recipe = self.recipe
        batch = apply_mixup(batch, recipe.mixup) if recipe.mixup else batch
        features = apply_mix_style(batch.features, recipe.mix_styles) if recipe.mix_styles else batch.features
        features = apply_spec_augment(features) if recipe.spec_augment else features
        context = drop_context(batch.context, self.network.neutral_context, recipe.context_dropout)
        return batch._replace(features=features, context=context)

    def _train_step(self, batch: Batch, learning_rate_factor: float) -> Tensor:
        with distributed.enable_autocast():
            outputs = self.forward(batch.features, batch.context)
        loss = compute_training_loss(self.network, outputs, batch)
        self.network.zero_grad()
        self.scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * learning_rate_factor
            # The scaler rejects an optimizer without gradients, such as Muon with all convolutions frozen.
            if any(weight.grad is not None for weight in optimizer.param_groups[0]["params"]):
                self.scaler.step(optimizer)
        self.scaler.update()
        return loss.detach()


def _run_loss_monitor(
    network: Network, recipe: Recipe, source: ExampleSource, epoch: int, state: TrainingState
) -> list[int]:
    """Record and return the indices to exclude from this epoch. Every epoch evaluates all examples again."""
    is_enabled = recipe.loss_monitor and epoch >= recipe.monitor_warmup * recipe.epochs
    if not (is_enabled and isinstance(source, WindowSource)):
        return []
    targets, mask = source.get_labels()
    logits = compute_logits_distributed(network, source, recipe.batch_size)
    losses = compute_tag_losses(network, logits, torch.tensor(targets)).numpy()
    indices = select_high_loss_examples(losses, targets, mask, recipe.monitor_share)
    state.excluded_indices.append(indices.tolist())
    return state.excluded_indices[-1]


def _sample_indices(recipe: Recipe, source: ExampleSource, excluded: list[int], seed: Seed) -> IndexArray:
    indices, rng = np.delete(np.arange(len(source)), excluded), np.random.default_rng(seed)
    if recipe.balanced and isinstance(source, WindowSource):
        probabilities = source.compute_balanced_probabilities()[indices]
        return rng.choice(indices, len(indices), p=probabilities / probabilities.sum())
    return rng.permutation(indices)


def _compute_validation_metrics(network: Network, recipe: Recipe, task: Task) -> dict[str, float]:
    if not task.validation:
        return {}
    source = task.build_validation_source()
    logits = compute_logits_distributed(network, source, recipe.batch_size)
    targets, mask = map(torch.tensor, source.get_labels())
    loss = compute_batch_loss(network, logits, targets, mask, torch.ones(len(logits))).item()
    probabilities = compute_clip_probabilities(network, logits, recipe, task)
    return {"validation_loss": loss, "score": compute_primary_metric(task.validation.dataset, probabilities)}


def _seed_torch(seed: Seed) -> None:
    torch.manual_seed(int(np.random.SeedSequence([len(seed), *seed]).generate_state(1)[0]))


def _format_epoch_summary(recipe: Recipe, task: Task, metrics: dict[str, float], excluded_count: int) -> str:
    fold = f" fold {metrics['fold'] + 1}/{recipe.folds}" if recipe.folds > 1 else ""
    text = f"{recipe.name}{fold} epoch {metrics['epoch']}/{recipe.epochs}: loss {metrics['train_loss']:.4f}"
    if task.validation:
        text += f", validation {get_primary_metric_name(task.validation.dataset)} {metrics['score']:.3f}"
        text += " (ungrouped split)" if describe_leakage(task.validation.dataset) else ""
    if excluded_count:
        text += f", {excluded_count} excluded"
    return f"{text}, {metrics['examples'] / metrics['seconds']:.0f} examples/s"
