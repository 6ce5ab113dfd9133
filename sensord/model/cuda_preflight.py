"""Loads a model on the GPU in a child process first, because NVIDIA's libraries can abort or hang.

For example, cuDNN calls `abort` if one of its own libraries is missing or has another version.
"""

import os
import pickle
import signal
import subprocess
import sys

from sensord.model.archive import ModelFile
from sensord.model.cuda import load_cuda
from sensord.model.runtime import CudaUnavailableError

PREFLIGHT_COMMAND = (sys.executable, "-P", "-m", "sensord.model.cuda_preflight")
PREFLIGHT_TIMEOUT_S = 100  # Loading twice must fit in the daemon's startup and hang timeouts of 300 s.


def run_preflight(model: ModelFile) -> None:
    """Raise `CudaUnavailableError` unless a child process loads and warms up `model` on the GPU."""
    try:
        result = subprocess.run(
            PREFLIGHT_COMMAND,
            input=pickle.dumps(model),
            capture_output=True,
            timeout=PREFLIGHT_TIMEOUT_S,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
    except subprocess.TimeoutExpired:
        raise CudaUnavailableError(f"the CUDA preflight timed out after {PREFLIGHT_TIMEOUT_S} s") from None
    if status := result.returncode:
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CudaUnavailableError(f"the CUDA preflight failed ({cause}): {last_line or 'no error output'}")


def main() -> None:
    """Warm up the pickled `ModelFile` on standard input."""
    model = pickle.load(sys.stdin.buffer)
    load_cuda()
    from sensord.model.cuda_backend import CudaBackend  # It needs onnx, from the `cuda` extra.

    CudaBackend(model)
    os._exit(0)  # ONNX Runtime can abort at interpreter exit, after the driver has shut down.


if __name__ == "__main__":
    main()
