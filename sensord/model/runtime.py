"""Running one ONNX graph with ONNX Runtime."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from sensord.util.errors import ModelFileError, SensordError

Device = Literal["auto", "cpu", "cuda"]
Tensor = NDArray[np.float32]

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
FRAME_OUTPUT_NAME = "frame_probabilities"


class CudaUnavailableError(SensordError):
    """CUDA cannot run the model."""


class CpuGraph:
    """Runs row by row on the calling thread: a batch is no faster, and its arena memory is never freed."""

    def __init__(self, graph: bytes) -> None:
        self._session = create_session(graph, CPU_PROVIDER)
        self._input_names, self._output_names = _get_io_names(self._session)

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the probabilities: (rows, keys)."""
        return self.compute_outputs(inputs)[0]

    def compute_outputs(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the probabilities, followed by the frame probabilities if the graph has them."""
        rows = range(len(inputs[self._input_names[0]]))
        feeds = ({name: inputs[name][row : row + 1] for name in self._input_names} for row in rows)
        return _concatenate_outputs([self._session.run(self._output_names, feed) for feed in feeds])


class BatchedGraph:
    """Pads each batch to one of `sizes`, because CUDA replans its convolutions when a shape changes.

    A session caches only its last plan, so each size has its own session.
    """

    def __init__(self, graph: bytes, provider: str, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self._sessions = {size: (create_session(graph, provider), threading.Lock()) for size in sizes}
        self._input_names, self._output_names = _get_io_names(self._sessions[sizes[0]][0])

    def compute_outputs(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the same outputs as `CpuGraph.compute_outputs`."""
        row_count, max_size, outputs = len(inputs["features"]), self.sizes[-1], []
        for start in range(0, row_count, max_size):
            size = next((size for size in self.sizes if size >= row_count - start), max_size)
            feed = {name: _pad_rows(inputs[name][start : start + size], size) for name in self._input_names}
            session, lock = self._sessions[size]
            with lock:
                outputs.append(session.run(self._output_names, feed))
        return [output[:row_count] for output in _concatenate_outputs(outputs)]


def create_session(graph: bytes, provider: str, *, allow_tf32: bool = True) -> Any:
    options = onnxruntime.SessionOptions()
    # One thread means no thread pool, and so no spin-waiting when idle.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    cuda_settings = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": str(int(allow_tf32))}
    settings = cuda_settings if provider == CUDA_PROVIDER else {}
    try:
        session = onnxruntime.InferenceSession(graph, options, [(provider, settings)], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        error_type = CudaUnavailableError if provider == CUDA_PROVIDER else ModelFileError
        raise error_type(f"ONNX Runtime cannot load the model's graph: {error}") from None
    session.disable_fallback()
    if provider not in session.get_providers():
        raise CudaUnavailableError("CUDA 13 or cuDNN 9 did not load; install sensord's `cuda` extra")
    return session


def _get_io_names(session: Any) -> tuple[list[str], list[str]]:
    first, *others = (node.name for node in session.get_outputs())
    output_names = [first, FRAME_OUTPUT_NAME] if FRAME_OUTPUT_NAME in others else [first]
    return [node.name for node in session.get_inputs()], output_names


def _pad_rows(rows: Tensor, size: int) -> Tensor:
    return rows if len(rows) == size else rows.take(np.arange(size), axis=0, mode="clip")


def _concatenate_outputs(runs: list[list[Tensor]]) -> list[Tensor]:
    return runs[0] if len(runs) == 1 else [np.concatenate(parts) for parts in zip(*runs, strict=True)]
