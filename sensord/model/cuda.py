"""Finding an NVIDIA GPU that can run ONNX Runtime's CUDA provider, and loading its libraries."""

import contextlib
import ctypes
import importlib.util
import io
from dataclasses import dataclass
from typing import Any

import onnxruntime

from sensord.model.runtime import CUDA_PROVIDER, CudaUnavailableError

MIN_DRIVER_CUDA_VERSION, MIN_DRIVER_RELEASE = (13, 0), 580
MIN_COMPUTE_CAPABILITY = (7, 5)
# From cuda.h.
COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)
CONTEXT_BLOCKING_SYNC_FLAG = 4


@dataclass(frozen=True, slots=True)
class CudaDevice:
    name: str
    compute_capability: tuple[int, int]
    driver_cuda_version: tuple[int, int]  # The newest CUDA version that the driver supports.

    def __str__(self) -> str:
        capability, version = map(_format_version, (self.compute_capability, self.driver_cuda_version))
        return f"{self.name}, compute capability {capability}, driver for CUDA {version}"

    def find_unmet_requirement(self) -> str | None:
        if self.compute_capability < MIN_COMPUTE_CAPABILITY:
            return f"compute capability {_format_version(MIN_COMPUTE_CAPABILITY)} or higher is required"
        if self.driver_cuda_version < MIN_DRIVER_CUDA_VERSION:
            version = _format_version(MIN_DRIVER_CUDA_VERSION)
            return f"driver {MIN_DRIVER_RELEASE} or newer, for CUDA {version}, is required"
        return None


def find_cuda_device() -> CudaDevice:
    """Return the first visible GPU, even an unsupported one, or raise `CudaUnavailableError`."""
    driver, name = _load_driver(), ctypes.create_string_buffer(256)

    def query_integer(function: Any, *arguments: int) -> int:
        value = ctypes.c_int()
        _check_status(function(ctypes.byref(value), *arguments))
        return value.value

    _check_status(driver.cuInit(0))
    device, version = query_integer(driver.cuDeviceGet, 0), query_integer(driver.cuDriverGetVersion)
    _check_status(driver.cuDeviceGetName(name, len(name), device))
    major, minor = (
        query_integer(driver.cuDeviceGetAttribute, attribute, device)
        for attribute in COMPUTE_CAPABILITY_ATTRIBUTES
    )
    return CudaDevice(name.value.decode(), (major, minor), (version // 1000, version % 1000 // 10))


def load_cuda() -> CudaDevice:
    """Load NVIDIA's libraries and return the GPU, or raise `CudaUnavailableError` with the cause."""
    device = find_cuda_device()
    if requirement := device.find_unmet_requirement():
        raise CudaUnavailableError(f"the GPU is unsupported ({device}): {requirement}")
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise CudaUnavailableError(
            "the installed ONNX Runtime has no CUDA support; install sensord's `cuda` extra, then run "
            "`pip install --force-reinstall --no-deps onnxruntime-gpu`"
        )
    if importlib.util.find_spec("onnx") is None:
        raise CudaUnavailableError("the onnx package is missing; install sensord's `cuda` extra")
    # By default a thread that waits for the GPU spins, and takes a core from decoding.
    _load_driver().cuDevicePrimaryCtxSetFlags_v2(0, CONTEXT_BLOCKING_SYNC_FLAG)
    with contextlib.redirect_stdout(io.StringIO()):  # It only prints errors; creating a session raises them.
        onnxruntime.preload_dlls()
    return device


def _load_driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise CudaUnavailableError("no NVIDIA driver is installed") from None


def _check_status(status: int) -> None:
    if status:
        raise CudaUnavailableError(f"the NVIDIA driver found no usable GPU (CUDA error {status})")


def _format_version(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
