import numpy as np
import pytest
import torch

from sensord.domain.taxonomy import SONYC
from trainer.examples.sources import WindowSource
from trainer.nets.network import Network
from trainer.recipe import Architecture
from trainer.training.augment import apply_mix_style, apply_mixup, apply_spec_augment, drop_context
from trainer.training.batches import Batch
from trainer.training.loss import compute_batch_loss, compute_tag_losses


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def test_mixup_uses_one_ratio_per_pair_for_all_fields():
    values = (torch.arange(64) % 2).float()
    column = values[:, None]
    mixed = apply_mixup(
        Batch(column[:, None].repeat(1, 3, 4), column, column, torch.ones(64, 1), values), 1.0
    )
    for field in (mixed.features[:, 2, 3], mixed.context[:, 0], mixed.target[:, 0]):
        assert torch.allclose(field, mixed.weight)
    assert mixed.weight.unique().numel() == 64


def test_mixup_ignores_unknown_labels():
    known = torch.tensor([[1.0], [0.0]])
    mixed = apply_mixup(Batch(known[:, None], known, known, known, torch.ones(2)), 1.0)
    assert torch.allclose(mixed.target, torch.ones(2, 1))
    assert torch.allclose(mixed.mask, mixed.features[:, 0])


def test_batch_loss_applies_mask_and_weight_to_gradient():
    network, logits = (
        Network(Architecture(channels=[4]), 64, SONYC, []),
        torch.zeros(2, 37, requires_grad=True),
    )
    mask = torch.ones(2, 37).index_fill(1, torch.tensor([9]), 0)
    compute_batch_loss(network, logits, torch.ones(2, 37), mask, torch.tensor([1, 0.7])).backward()
    assert logits.grad[0].ne(0).equal(mask[0].bool())
    assert torch.allclose(logits.grad[1], 0.7 * logits.grad[0])
    assert logits.grad[0, 0] * 8 == pytest.approx(logits.grad[0, 8] * 29)


def test_tag_losses_are_zero_for_matched_soft_target():
    network, votes = Network(Architecture(channels=[4]), 64, SONYC, []), torch.tensor([[1 / 3, 2 / 3]])
    assert compute_tag_losses(network, votes.logit(), votes).abs().max() < 1e-6


def test_spec_augment_masks_whole_frames_and_bands():
    features = torch.randn(16, 640, 64)
    is_masked = apply_spec_augment(features) != features
    assert is_masked.equal(is_masked.all(2, keepdim=True) | is_masked.all(1, keepdim=True))
    assert 0.1 < is_masked.float().mean() < 0.35


def test_mix_style_preserves_temporal_pattern_of_bands():
    features = torch.randn(4, 50, 8) + torch.randn(4, 1, 8) * 10
    mixed = apply_mix_style(features, 1)
    assert not torch.allclose(mixed.mean(1), features.mean(1), atol=0.1)
    assert mixed.argmax(1).equal(features.argmax(1))


def test_drop_context_drops_whole_context_or_field_groups():
    dropped = drop_context(torch.ones(2000, 16), torch.zeros(16), 0.2) == 0
    assert dropped.all(1).float().mean() == pytest.approx(0.2, abs=0.03)
    assert dropped[:, 14].equal(dropped[:, 15])
    assert not dropped[:, 0].equal(dropped[:, 14])


def test_balanced_probabilities_equalize_class_frequencies():
    class StubFeatures(list):
        window_counts = (5, 1, 2)

    targets = np.array([[1, 0], [1, 0], [0, 1]], np.float32)
    windows = WindowSource(StubFeatures("abc"), None, targets, np.ones((3, 2), bool), None)
    assert windows.compute_balanced_probabilities() @ targets[windows.clip_indices] == pytest.approx(
        [0.5, 0.5]
    )
