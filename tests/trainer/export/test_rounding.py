import pytest
import torch
from torch import nn

from trainer.export.rounding import QUANTIZATION_STEP_COUNT, round_convolution


def test_round_convolution_rounds_to_int8_grid_and_preserves_kernel_sums():
    torch.manual_seed(0)
    layer = nn.Conv2d(4, 8, 5)
    step = layer.weight.abs().amax((1, 2, 3), keepdim=True) / QUANTIZATION_STEP_COUNT
    before = layer.weight / step
    round_convolution(layer, torch.zeros(1, 4, 5, 5), torch.zeros(1, 8, 1, 1))
    after = layer.weight / step
    assert torch.allclose(after, after.round(), atol=1e-4)
    assert after.abs().amax((1, 2, 3)).round().eq(QUANTIZATION_STEP_COUNT).all()
    assert (after - before).abs().max() < 1
    assert (
        (after - before).sum((2, 3)).abs().max() < 0.501 < (before.round() - before).sum((2, 3)).abs().max()
    )


@pytest.mark.parametrize("bias", [True, False])
def test_round_convolution_preserves_channel_means(bias):
    torch.manual_seed(0)
    layer, inputs = nn.Conv2d(16, 8, 3, padding=1, bias=bias), 10 * torch.rand(4, 16, 8, 8)
    before = layer(inputs).mean((0, 2, 3))
    round_convolution(layer, inputs, layer(inputs))
    assert torch.allclose(layer(inputs).mean((0, 2, 3)), before, atol=1e-5)
