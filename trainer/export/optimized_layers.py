"""Equivalent layers that are faster with ONNX Runtime's int8 kernels."""

import copy
import math

from torch import Tensor, nn

from trainer.nets.network import Network

# ONNX Runtime's direct int8 convolution needs a multiple of this many input channels. Its fallback
# copies every patch, which doubles the time of a stem.
CHANNEL_ALIGNMENT = 4


class FoldedStem(nn.Module):
    """An equivalent convolution of stride 1, with each block of `stride` frames and bands as its channels."""

    def __init__(self, conv: nn.Conv2d, bands: int, stride: tuple[int, int]) -> None:
        super().__init__()
        tap_padding, self.padding = [], []  # Both are (left, right, top, bottom).
        for size, step in zip(conv.kernel_size[::-1], stride[::-1], strict=True):
            before, after = -(-(size // 2) // step), (size // 2) // step
            tap_padding += [before * step - size // 2, (after + 1) * step - size // 2 - 1]
            self.padding += [before, after]
        taps = nn.functional.pad(conv.weight.detach(), tap_padding)
        blocks = taps.reshape(*taps.shape[:2], taps.shape[2] // stride[0], stride[0], -1, stride[1])
        weight = blocks.permute(0, 5, 1, 3, 2, 4).flatten(1, 3)
        self.stride, self.bands, self.channels = stride, bands, conv.in_channels
        remaining_stride = conv.stride[0] // stride[0], 1
        self.conv = nn.Conv2d(
            weight.shape[1], len(weight), (weight.shape[2], weight.shape[3]), remaining_stride
        )
        self.conv.weight, self.conv.bias = nn.Parameter(weight.contiguous()), conv.bias

    def forward(self, image: Tensor) -> Tensor:
        # ONNX Runtime is fast only at moving one axis at a time. The int8 graph is channels-last, so the
        # last permutation copies no memory.
        (time_stride, band_stride), count = self.stride, image.shape[0]
        rows = image.reshape(count, self.channels, -1, time_stride * self.bands).transpose(1, 2)
        columns = rows.reshape(count, -1, self.channels * time_stride, self.bands).transpose(2, 3)
        folded = columns.reshape(count, -1, self.bands // band_stride, self.conv.in_channels)
        feature_maps: Tensor = self.conv(nn.functional.pad(folded.permute(0, 3, 1, 2), self.padding))
        return feature_maps


def replace_slow_layers(network: Network, frame_multiple: int = 1) -> Network:
    """Return an equivalent copy, with a folded stem if its shape allows and with no average pooling.

    The copy accepts only inputs whose frame count is a multiple of `frame_multiple`.
    """
    optimized, bands = copy.deepcopy(network), len(network.band_mean)
    for tower in optimized.tower_list:
        stem = tower.trunk[0]
        assert isinstance(stem, nn.Conv2d)
        stride = math.gcd(stem.stride[0], frame_multiple), stem.stride[1]
        if stem.in_channels * math.prod(stride) % CHANNEL_ALIGNMENT == 0 and bands % stride[1] == 0:
            tower.trunk[0] = FoldedStem(stem, bands, stride)
        for index, layer in enumerate(tower.trunk):
            if isinstance(layer, nn.BatchNorm2d):
                channels = layer.num_features
            elif isinstance(layer, nn.AvgPool2d):  # In int8, a depthwise convolution is 10 times as fast.
                size = layer.kernel_size
                conv = nn.Conv2d(channels, channels, size, size, groups=channels, bias=False)
                nn.init.constant_(conv.weight, 1 / conv.weight[0].numel())
                tower.trunk[index] = conv
    return optimized
