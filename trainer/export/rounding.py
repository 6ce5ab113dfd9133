"""Rounding convolution weights to the int8 grid, with less output error than round-to-nearest."""

import copy

import torch
from torch import Tensor, nn

from trainer.examples.sources import FloatArray
from trainer.nets.network import Network

QUANTIZATION_STEP_COUNT = 64  # On each side of zero, in ONNX Runtime's reduced range.


@torch.no_grad()
def round_weights(network: Network, features: FloatArray) -> Network:
    """Return a copy whose convolutions quantize exactly and keep their mean output for `features`."""
    rounded = copy.deepcopy(network.eval())
    for tower, rounded_tower in zip(network.tower_list, rounded.tower_list, strict=True):
        expected = actual = network.normalize_features(torch.tensor(features))
        for layer, rounded_layer in zip(tower.trunk, rounded_tower.trunk, strict=True):
            expected = layer(expected)
            if isinstance(rounded_layer, nn.Conv2d):
                round_convolution(rounded_layer, actual, expected)
            actual = rounded_layer(actual)
    return rounded


@torch.no_grad()
def round_convolution(layer: nn.Conv2d, inputs: Tensor, expected: Tensor) -> None:
    """Round the weights, and correct the bias so that each channel's mean output is that of `expected`."""
    step = layer.weight.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12) / QUANTIZATION_STEP_COUNT
    layer.weight.copy_(_round_preserving_sums((layer.weight / step).flatten(2)).view_as(layer.weight) * step)
    correction = (expected.mean(0) - layer(inputs.mean(0))).mean((1, 2))
    layer.bias = nn.Parameter(correction if layer.bias is None else layer.bias + correction)


def _round_preserving_sums(kernels: Tensor) -> Tensor:
    """Round (outputs, inputs, taps). Adjacent inputs correlate, so a kernel's sum dominates its error."""
    remainders = kernels - kernels.floor()
    ranks = remainders.argsort(descending=True).argsort()
    return kernels.floor() + (ranks < remainders.sum(-1, keepdim=True).round())
