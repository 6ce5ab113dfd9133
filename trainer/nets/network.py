"""The VGG that every recipe configures: Liu's towers, Iqbal's four variants and `edge`."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sensord.domain.context import CONTEXT_SIZE
from sensord.domain.taxonomy import Taxonomy
from trainer.nets.hierarchy import HierarchyFusion
from trainer.recipe import Architecture, to_pair

CLIP_SCALE_DB, BAND_SCALE_DB = 15.0, 5.0

Pair = tuple[int, int]  # (time, frequency)


class NetworkOutputs(NamedTuple):
    logits: Tensor  # (n, keys)
    frame_logits: Tensor | None  # (n, time steps, keys)
    teacher_logits: Tensor | None  # (n, teacher classes), the auxiliary output for distillation


class Network(nn.Module):
    """Maps log-mel windows and their context to one logit per taxonomy key."""

    def __init__(
        self,
        architecture: Architecture,
        bands: int,
        taxonomy: Taxonomy,
        trained_tags: Collection[str],
        single_label: bool = False,
        teacher_class_count: int = 0,
    ) -> None:
        super().__init__()
        self.architecture, self.taxonomy, self.single_label = architecture, taxonomy, single_label
        self.level_sizes = [len(level) for level in (taxonomy.coarse, taxonomy.fine) if level]
        has_fine_tower = architecture.towers == 2 and any(key.startswith("fine.") for key in trained_tags)
        output_counts = self.level_sizes if has_fine_tower else [sum(self.level_sizes)]
        self.towers = nn.ModuleList(Tower(architecture, bands, count) for count in output_counts)
        step_size = self.tower_list[0].step_size
        self.frame_output = nn.Linear(step_size, len(taxonomy.keys)) if architecture.frame_output else None
        self.teacher_output = nn.Linear(step_size, teacher_class_count) if teacher_class_count else None
        fusion = "bound" if architecture.fusion == "auto" else architecture.fusion
        self.hierarchy = HierarchyFusion(taxonomy, trained_tags, fusion)
        self.band_mean, self.band_std = nn.Buffer(torch.zeros(bands)), nn.Buffer(torch.ones(bands))
        self.neutral_context = nn.Buffer(torch.zeros(CONTEXT_SIZE))

    @property
    def device(self) -> torch.device:
        return self.band_mean.device

    @property
    def tower_list(self) -> list["Tower"]:
        return [tower for tower in self.towers if isinstance(tower, Tower)]

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        """(n, frames, bands) in dB and (n, 16) -> logits (n, keys)"""
        return self.compute_outputs(features, context).logits

    def compute_outputs(self, features: Tensor, context: Tensor) -> NetworkOutputs:
        """Return all outputs. The optional ones are linear in the first tower's time steps."""
        image = self.normalize_features(features)
        # Centering only shifts the next layer's bias, but a raw year of 2019 would dominate early training.
        context = context - self.neutral_context
        logits, (steps, *_) = zip(*(tower(image, context) for tower in self.towers), strict=True)
        with torch.autocast(image.device.type, enabled=False):
            return NetworkOutputs(
                torch.cat(logits, 1),
                self.frame_output(steps) if self.frame_output else None,
                _pool_odds(self.teacher_output(steps)) if self.teacher_output else None,
            )

    def normalize_features(self, features: Tensor) -> Tensor:
        """(n, frames, bands) in dB -> (n, 1 or 2, frames, bands)"""
        if self.architecture.input == "standardised":
            return ((features - self.band_mean) / self.band_std)[:, None]
        # Both channels are invariant to the microphone's gain, and the second to its frequency response.
        features = features[:, None]
        if torch.onnx.is_in_onnx_export():  # ONNX Runtime's ReduceMean is five times slower on this axis.
            weights = torch.ones_like(features[..., :1]).transpose(2, 3)
            band_means = weights @ features / weights.sum(3, keepdim=True)
        else:
            band_means = features.mean(2, keepdim=True)
        clip_mean = band_means.mean(3, keepdim=True)
        return torch.cat([(features - clip_mean) / CLIP_SCALE_DB, (features - band_means) / BAND_SCALE_DB], 1)

    def to_probabilities(self, logits: Tensor) -> Tensor:
        """Apply the activation and the hierarchy fusion to (n, keys)."""
        probabilities: Tensor = self.hierarchy(logits.softmax(1) if self.single_label else logits.sigmoid())
        return probabilities

    @torch.no_grad()
    def shift_logits(self, shift: Tensor) -> None:
        """Add (keys,) to the output biases."""
        biases = [tower.output.bias for tower in self.tower_list]
        for bias, tower_shift in zip(biases, torch.split(shift, list(map(len, biases))), strict=True):
            bias.add_(tower_shift.to(bias))

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Return views of the weights by their keys in safetensors files and checkpoints."""
        tensors: dict[str, Tensor] = {"band_mean": self.band_mean, "band_deviation": self.band_std}
        tensors["neutral"] = self.neutral_context
        for index, tower in enumerate(self.tower_list):
            tensors |= tower.get_stored_tensors(f"towers.{index}.")
        for name, layer in (("frame_output", self.frame_output), ("teacher_output", self.teacher_output)):
            tensors |= layer.state_dict(prefix=f"{name}.") if layer else {}
        return tensors

    def load_stored_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for key, destination in self.get_stored_tensors().items():
            destination.copy_(tensors[key])


class Tower(nn.Module):
    """A convolutional trunk, pooling over time, and dense layers that also take the context."""

    def __init__(self, architecture: Architecture, bands: int, output_count: int) -> None:
        super().__init__()
        self.time_pool = architecture.time_pool
        self.trunk = nn.Sequential(*_build_trunk_layers(architecture, bands))
        size, units = architecture.embedding or architecture.channels[-1], architecture.recurrent
        self.gru = nn.GRU(size, units, batch_first=True, bidirectional=True) if units else None
        self.step_size = 2 * units or size
        size = self.step_size + CONTEXT_SIZE
        self.dropout = nn.Dropout(architecture.dropout)
        self.hidden = nn.Linear(size, size) if architecture.hidden else None
        self.output = nn.Linear(size, output_count)
        with torch.no_grad():  # The context has no effect until training gives it weight.
            (self.hidden or self.output).weight[:, -CONTEXT_SIZE:] = 0

    def get_stored_tensors(self, prefix: str = "") -> dict[str, Tensor]:
        """Return views of the weights by their stored keys, which must not change."""
        layers = {"trunk": self.trunk, "recurrent": self.gru, "hidden": self.hidden, "output": self.output}
        state_dicts = (layer.state_dict(prefix=f"{prefix}{name}.") for name, layer in layers.items() if layer)
        return {key: tensor for state_dict in state_dicts for key, tensor in state_dict.items()}

    def forward(self, image: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """(n, channels, frames, bands) and (n, 16) -> logits (n, outputs) and (n, time steps, step_size)"""
        steps = self.trunk(image).mean(3).transpose(1, 2)
        # Only the trunk uses half precision, which would round a latitude to kilometers.
        with torch.autocast(image.device.type, enabled=False):
            steps = self.gru(steps.float())[0] if self.gru else steps.float()
            return self._classify_steps(steps, context), steps

    def _classify_steps(self, steps: Tensor, context: Tensor) -> Tensor:
        match self.time_pool:
            case "mean":
                return self._apply_dense_layers(steps.mean(1), context)
            case "max":
                return self._apply_dense_layers(steps.amax(1), context)
            case "mean+max":
                return self._apply_dense_layers(steps.mean(1) + steps.amax(1), context)
            case "odds":
                step_context = context[:, None].expand(-1, steps.shape[1], -1)
                return _pool_odds(self._apply_dense_layers(steps, step_context))

    def _apply_dense_layers(self, embedding: Tensor, context: Tensor) -> Tensor:
        hidden = torch.cat([self.dropout(embedding), context], -1)
        logits: Tensor = self.output(self.dropout(self.hidden(hidden).relu()) if self.hidden else hidden)
        return logits


def _pool_odds(logits: Tensor) -> Tensor:
    """Return the log of the mean odds over axis 1, which is invariant to repeating the input."""
    return logits.logsumexp(1) - torch.ones_like(logits).sum(1).log()


def _build_trunk_layers(architecture: Architecture, bands: int) -> Iterator[nn.Module]:
    kind, in_channels = architecture.layer, 2 if architecture.input == "centred" else 1
    kernel, stride = to_pair(architecture.stem_kernel), to_pair(architecture.stem)
    blocks = zip(architecture.channels, architecture.depths, architecture.pool_sizes, strict=True)
    for out_channels, depth, pool_size in blocks:
        for _ in range(depth):
            padding = kernel[0] // 2, kernel[1] // 2
            yield from _build_conv_layer(kind, in_channels, out_channels, kernel, stride, padding)
            in_channels, kernel, stride = out_channels, (3, 3), (1, 1)
        if pool_size != (1, 1):
            yield nn.AvgPool2d(pool_size) if architecture.pool == "avg" else nn.MaxPool2d(pool_size)
    if architecture.embedding:
        kernel = 1, architecture.compute_output_size(1, bands)[1]
        yield from _build_conv_layer(kind, in_channels, architecture.embedding, kernel, (1, 1), (0, 0))


def _build_conv_layer(
    kind: str, in_channels: int, out_channels: int, kernel: Pair, stride: Pair, padding: Pair
) -> list[nn.Module]:
    conv_channels = 2 * out_channels if kind == "gated" else out_channels
    conv = nn.Conv2d(in_channels, conv_channels, kernel, stride, padding, bias=kind != "conv-bn-relu")
    activation, norm = nn.GLU(1) if kind == "gated" else nn.ReLU(inplace=True), nn.BatchNorm2d(out_channels)
    return [conv, norm, activation] if kind == "conv-bn-relu" else [conv, activation, norm]
