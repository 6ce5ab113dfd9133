"""Optimizers and learning rate schedules."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from trainer.recipe import Recipe

MOMENTUM = 0.9
# Jordan et al.'s quintic iteration, which maps every singular value to approximately 1.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEP_COUNT = 4


class Muon(torch.optim.Optimizer):
    """Orthogonalized momentum for convolutions. torch's Muon takes only matrices and needs fast bfloat16."""

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:  # A frozen layer.
                    continue
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(MOMENTUM).add_(weight.grad)
                update = _compute_orthogonal_update(weight.grad.add(velocity, alpha=MOMENTUM).flatten(1))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"])


def _compute_orthogonal_update(matrix: Tensor) -> Tensor:
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-9)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix


def build_optimizers(network: nn.Module, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Return AdamW for all parameters, or Muon for the convolution kernels and AdamW for the others."""
    use_muon = recipe.optimiser == "muon"
    kernels = [weight for weight in network.parameters() if weight.ndim == 4]
    weights = [weight for weight in network.parameters() if weight.ndim < 4 or not use_muon]
    adam = torch.optim.AdamW(weights, recipe.learning_rate, weight_decay=recipe.weight_decay, foreach=True)
    return [adam, Muon(kernels, recipe.muon_rate, recipe.weight_decay)] if use_muon else [adam]


def compute_learning_rate_factor(recipe: Recipe, epoch: int, step: int, steps_per_epoch: int) -> float:
    """Return the multiplier of the base learning rate. `epoch` and `step` are zero-based."""
    global_step = epoch * steps_per_epoch + step
    progress = global_step / (recipe.epochs * steps_per_epoch)
    warmup_factor = min(1, (global_step + 1) / (recipe.warmup_steps + 1))
    match recipe.schedule:
        case "step":
            return warmup_factor * recipe.decay ** (epoch // recipe.decay_every)
        case "cosine":
            return warmup_factor * (1 + math.cos(math.pi * progress)) / 2
        case "linear":
            return warmup_factor * min(1, 1.5 * (1 - progress))
