"""A parallel map over a thread pool."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rich.console import Console
from rich.progress import track
from threadpoolctl import threadpool_limits

from sensord.util.cpu import count_usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_parallel(function: Callable[[Item], Result], items: Sequence[Item], title: str) -> list[Result]:
    """Return the results in order, with a progress bar on a terminal. An exception cancels pending items."""
    console = Console(stderr=True)
    # Threads suffice: decoding, resampling, the FFT and ONNX Runtime all release the GIL.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(count_usable_cores()) as pool:
        results, quiet = pool.map(function, items), not console.is_terminal
        try:
            return list(track(results, title, len(items), console=console, transient=True, disable=quiet))
        finally:
            pool.shutdown(cancel_futures=True)
