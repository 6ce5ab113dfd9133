"""Validating a model on a backend, and choosing between the CPU and a GPU."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from sensord.audio.decode import Audio
from sensord.model.archive import ModelFile
from sensord.model.backend import Backend
from sensord.model.cuda import load_cuda
from sensord.model.cuda_preflight import run_preflight
from sensord.model.cuda_validation import compare_with_cpu
from sensord.model.runtime import CudaUnavailableError
from sensord.util.cpu import count_usable_cores
from sensord.util.errors import SensordError

PROBE_RATE_HZ, PROBE_BATCH_SIZE = 48_000, 8
MAX_CPU_PROBE_COUNT, MAX_CPU_PROBE_S = 4, 0.2

# Tags that many copies of the audio on the backend, and raises an error if an output is invalid.
Probe = Callable[[Backend, Audio, int], None]


def validate_backend(backend: Backend, probe: Probe, model_id: str, error_type: type[SensordError]) -> None:
    """Tag noise once, which also checks the graphs against the manifest."""
    try:
        probe(backend, _make_noise(2), 1)
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        raise error_type(f"the model {model_id} does not run: {error}") from None


def load_cuda_backend(model: ModelFile, probe: Probe, cpu_backend: Backend | None) -> tuple[Backend, str]:
    """Return the warmed-up backend, and the reason for using it.

    Raises `CudaUnavailableError` if it does not work, or is slower than `cpu_backend` would be on every core.
    """
    try:
        return _load_and_validate(model, probe, cpu_backend)
    except CudaUnavailableError:
        raise
    except Exception as error:  # The errors of ctypes, onnx and ONNX Runtime share no narrower base class.
        raise CudaUnavailableError(f"the model does not load on CUDA: {error!r}") from None


def _load_and_validate(model: ModelFile, probe: Probe, cpu_backend: Backend | None) -> tuple[Backend, str]:
    gpu = load_cuda()
    if cpu_backend:
        run_preflight(model)
    from sensord.model.cuda_backend import CudaBackend  # It needs onnx, from the `cuda` extra.

    backend = CudaBackend(model)
    validate_backend(backend, probe, model.id, CudaUnavailableError)
    compare_with_cpu(backend, model)
    if cpu_backend is None:
        return backend, gpu.name
    noise, core_count = _make_noise(10), count_usable_cores()
    cpu_rate = core_count / _measure_cpu_time_s(partial(probe, cpu_backend, noise, 1))
    try:
        cuda_rate = measure_throughput(partial(probe, backend, noise), PROBE_BATCH_SIZE, core_count)
    except Exception as error:  # For example, the GPU's memory does not suffice for one call per core.
        raise CudaUnavailableError(f"{gpu.name} fails under load: {error}") from None
    rates = f"{cuda_rate:.0f} segments/s, against at most {cpu_rate:.0f} on {core_count} cores"
    if cuda_rate < cpu_rate:
        raise CudaUnavailableError(f"{gpu.name} is slower for this model: {rates}")
    return backend, f"{gpu.name}: {rates}"


def measure_throughput(tag_segments: Callable[[int], object], batch_size: int, thread_count: int) -> float:
    """Return segments per second, with one call of `tag_segments(batch_size)` on each thread."""
    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(tag_segments, [1] * thread_count))  # CUDA creates handles on a thread's first call.
        start_s = time.perf_counter()
        list(executor.map(tag_segments, [batch_size] * thread_count))
        return thread_count * batch_size / (time.perf_counter() - start_s)


def _measure_cpu_time_s(function: Callable[[], None]) -> float:
    """Return the shortest of a few calls. CPU time does not depend on the load during a hot reload."""
    times_s: list[float] = []
    while len(times_s) < MAX_CPU_PROBE_COUNT and sum(times_s) < MAX_CPU_PROBE_S:
        start_s = time.thread_time()
        function()
        times_s.append(time.thread_time() - start_s)
    return max(min(times_s), 1e-6)


def _make_noise(duration_s: int) -> Audio:
    samples = np.random.default_rng(0).random(duration_s * PROBE_RATE_HZ, np.float32) - 0.5
    return Audio(samples, PROBE_RATE_HZ)
