"""Batch augmentation. All randomness comes from torch's global generator, which the loop seeds."""

import torch
from torch import Tensor

from sensord.domain.context import CONTEXT_SIZE, FIELD_SLICES
from trainer.examples.batch import Batch

# Context fields that are missing together at inference time.
CONTEXT_FIELD_GROUPS = (("year",), ("week", "day", "hour"), ("latitude", "longitude"))
MASK_COUNT = 2
MAX_TIME_MASK_FRACTION, MAX_FREQUENCY_MASK_FRACTION = 0.1, 0.125


def apply_mixup(batch: Batch, alpha: float) -> Batch:
    """Interpolate each example with the previous one, in a ratio drawn per pair from Beta(alpha, alpha)."""
    ratio = torch.distributions.Beta(alpha, alpha).sample((len(batch.weight),)).to(batch.weight.device)

    def mix_pairs(values: Tensor) -> Tensor:
        return values.roll(1, 0).lerp(values, ratio.view(-1, *[1] * (values.ndim - 1)))

    # A label that only one example of a pair has is kept, and weighted by that example's ratio.
    mask = mix_pairs(batch.mask)
    target = (mix_pairs(batch.target * batch.mask) / mask.clamp(min=1e-12)).clamp(0, 1)
    return Batch(mix_pairs(batch.features), mix_pairs(batch.context), target, mask, mix_pairs(batch.weight))


def apply_spec_augment(features: Tensor) -> Tensor:
    """Fill random time and frequency masks of (n, frames, bands) with each example's mean."""
    example_count, frames, bands = features.shape
    time_mask = _sample_masks(example_count, frames, MAX_TIME_MASK_FRACTION).to(features.device)
    frequency_mask = _sample_masks(example_count, bands, MAX_FREQUENCY_MASK_FRACTION).to(features.device)
    mask = time_mask[:, :, None] | frequency_mask[:, None]
    return torch.where(mask, features.mean((1, 2), keepdim=True), features)


def _sample_masks(example_count: int, length: int, max_fraction: float) -> Tensor:
    width = torch.rand(example_count, MASK_COUNT, 1) * max_fraction * length
    start = torch.rand(example_count, MASK_COUNT, 1) * (length - width)
    indices = torch.arange(length)
    return ((indices >= start) & (indices < start + width)).any(1)


def drop_context(context: Tensor, neutral_context: Tensor, probability: float) -> Tensor:
    """Neutralize the whole context with `probability`, and each field group with half of it."""
    is_dropped = (torch.rand(len(context), 1) < probability).repeat(1, CONTEXT_SIZE)
    for fields in CONTEXT_FIELD_GROUPS:
        is_group_dropped = torch.rand(len(context), 1) < probability / 2
        for field in fields:
            is_dropped[:, FIELD_SLICES[field]] |= is_group_dropped
    return torch.where(is_dropped.to(context.device), neutral_context, context)


def apply_mix_style(features: Tensor, probability: float, alpha: float = 0.3) -> Tensor:
    """Freq-MixStyle: mix each band's mean and std with the previous example's, to vary the microphone."""
    ratio = torch.distributions.Beta(alpha, alpha).sample((len(features), 1, 1))
    ratio = (ratio * (torch.rand(len(features), 1, 1) < probability)).to(features.device)
    std, mean = torch.std_mean(features, 1, keepdim=True)
    std = std.clamp(min=0.1)
    return (features - mean) * (std.lerp(std.roll(1, 0), ratio) / std) + mean.lerp(mean.roll(1, 0), ratio)
