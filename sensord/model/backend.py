"""The interface through which the tagger runs its front end and networks, and its CPU implementation."""

from collections.abc import Mapping
from typing import Protocol

from sensord.audio.decode import Audio
from sensord.audio.spectrum import MelConfig, Spectrogram, compute_spectrogram
from sensord.model.archive import ModelFile
from sensord.model.runtime import CpuGraph, Tensor

# Graphs up to this size stay in the CPU cache between the segments of a batch.
SMALL_MODEL_MAX_BYTES, SMALL_MODEL_BATCH_SIZE = 2**21, 8


class Backend(Protocol):
    device: str
    batch_size: int

    def compute_spectrogram(self, audio: Audio, mel: MelConfig) -> Spectrogram: ...

    def run_member(self, index: int, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Return a member's probabilities, followed by its frame probabilities if it has them."""


class CpuBackend:
    device = "cpu"

    def __init__(self, model: ModelFile) -> None:
        graphs = [model.files[member.cpu_graph] for member in model.manifest.members]
        self._graphs = [CpuGraph(graph) for graph in graphs]
        self.batch_size = SMALL_MODEL_BATCH_SIZE if sum(map(len, graphs)) <= SMALL_MODEL_MAX_BYTES else 1

    def compute_spectrogram(self, audio: Audio, mel: MelConfig) -> Spectrogram:
        return compute_spectrogram(audio, mel)

    def run_member(self, index: int, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return self._graphs[index].compute_outputs(inputs)
