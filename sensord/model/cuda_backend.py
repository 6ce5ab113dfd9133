"""The front end and the member networks on a GPU, with a bounded number of sessions."""

import math
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from sensord.audio.decode import Audio
from sensord.audio.spectrum import (
    MelConfig,
    Spectrogram,
    compute_spectrogram,
    iter_sample_blocks,
    prepare_samples,
)
from sensord.domain.context import CONTEXT_SIZE
from sensord.model.archive import ModelFile
from sensord.model.gpu_graphs import build_spectrogram_graph, pad_convolutions
from sensord.model.manifest import Member
from sensord.model.runtime import CUDA_PROVIDER, BatchedGraph, Tensor, create_session

BATCH_SIZES = (1, 8, 32)  # For the full-length windows of a single network.
SHARED_BATCH_SIZE = 8  # For shorter windows, and for every window of an ensemble's member.
BLOCK_FRAMES = 1024  # Bounds the GPU memory of one front-end call.
MAX_DFT_SIZE = 2048  # The matrix grows with the square of the window, so higher sample rates use the CPU.
MIN_DURATION_S = 1.5  # For shorter audio, a GPU call costs more than the CPU's FFT.


class CudaBackend:
    """A single network has at most four sessions, and each member of an ensemble has one."""

    device = "cuda"
    batch_size = BATCH_SIZES[-1]

    def __init__(self, model: ModelFile, provider: str = CUDA_PROVIDER) -> None:
        self._provider, members = provider, model.manifest.members
        self._networks = [
            _Network(member, model.files[member.gpu_graph], provider, is_ensemble=len(members) > 1)
            for member in members
        ]
        self._front_end_sessions: dict[tuple[MelConfig, int], Any] = {}
        self._front_end_lock = threading.Lock()

    def compute_spectrogram(self, audio: Audio, mel: MelConfig) -> Spectrogram:
        size, hop = mel.scale_framing(mel.select_stft_rate(audio.sample_rate))
        if size > MAX_DFT_SIZE or audio.duration_s < MIN_DURATION_S:
            return compute_spectrogram(audio, mel)
        samples, rate = prepare_samples(audio, mel)
        session, outputs = self._get_front_end_session(mel, rate), []
        # The window is extended to whole hops, and the graph ignores the extension.
        for _, block in iter_sample_blocks(
            samples, size, hop, BLOCK_FRAMES, math.ceil(size / hop) * hop - size
        ):
            outputs += session.run(None, {"hops": block.reshape(-1, hop)})
        power = outputs[0] if len(outputs) == 1 else np.concatenate(outputs)
        _check_finite("the front end", [power])
        return Spectrogram(power[:, :-1], power[:, -1])

    def run_member(self, index: int, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        outputs = self._networks[index].compute_outputs(inputs)
        _check_finite(f"member {index}", outputs)
        return outputs

    def _get_front_end_session(self, mel: MelConfig, rate: int) -> Any:
        with self._front_end_lock:
            if (mel, rate) not in self._front_end_sessions:
                # TF32's 10-bit mantissa would add noise about 65 dB below the loudest component.
                session = create_session(build_spectrogram_graph(mel, rate), self._provider, allow_tf32=False)
                self._front_end_sessions[mel, rate] = session
            return self._front_end_sessions[mel, rate]


class _Network:
    """One member's warmed-up sessions."""

    def __init__(self, member: Member, graph: bytes, provider: str, *, is_ensemble: bool) -> None:
        self._frame_count = member.front_end.frames
        if member.frame_step:
            padded_graph = pad_convolutions(graph, self._frame_count)
            self._short_graph = BatchedGraph(padded_graph, provider, [SHARED_BATCH_SIZE])
        if member.frame_step and is_ensemble:
            self._full_graph = self._short_graph
        else:
            self._full_graph = BatchedGraph(
                graph, provider, [SHARED_BATCH_SIZE] if is_ensemble else BATCH_SIZES
            )
        shapes = [(size, self._frame_count) for size in self._full_graph.sizes]
        for size, frame_count in shapes + ([(1, member.frame_step)] if member.frame_step else []):
            features = np.zeros((size, frame_count, member.front_end.bands), np.float32)
            self.compute_outputs(
                {"features": features, "context": np.zeros((size, CONTEXT_SIZE), np.float32)}
            )

    def compute_outputs(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        is_full_length = inputs["features"].shape[1] == self._frame_count
        return (self._full_graph if is_full_length else self._short_graph).compute_outputs(inputs)


def _check_finite(source: str, outputs: list[Tensor]) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise FloatingPointError(f"{source} returned values that are not finite")
