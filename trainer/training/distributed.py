"""Data-parallel training under torchrun. Every function also works in a single process."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
from torch import cuda, distributed

from sensord.util.errors import SensordError
from trainer.examples.sources import IndexArray

T = TypeVar("T")
# The other processes block in a collective while the main process extracts features or exports.
COLLECTIVE_TIMEOUT = timedelta(hours=12)


@contextmanager
def join_process_group() -> Iterator[None]:
    """Join torchrun's process group for the duration of the block, if WORLD_SIZE is above 1."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if cuda.is_available():
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > cuda.device_count():
            raise SensordError(f"each process needs its own GPU, and this host has {cuda.device_count()}")
        cuda.set_device(get_device())
    distributed.init_process_group("nccl" if cuda.is_available() else "gloo", timeout=COLLECTIVE_TIMEOUT)
    if not is_main_process():
        logging.getLogger("trainer").setLevel(logging.ERROR)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def get_device() -> torch.device:
    """Return this process's GPU, or the CPU if there is none."""
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if cuda.is_available() else "cpu")


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def is_main_process() -> bool:
    """Return whether this is rank 0, the only process that logs and writes files."""
    return get_rank() == 0


def gather_objects(value: T) -> list[T]:
    """Return the `value` of every process, ordered by rank."""
    values = [value] * get_world_size()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def run_on_main_process(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 and broadcast its result, so that hosts need no shared file system."""
    result = [function() if is_main_process() else None]
    if get_world_size() > 1:
        distributed.broadcast_object_list(result)
    return result[0]  # type: ignore[return-value]


def shard_batch(indices: IndexArray) -> IndexArray:
    """Return this process's shard. Indices are repeated as needed to make all shards the same size."""
    return np.resize(indices, (-(-len(indices) // get_world_size()), get_world_size()))[:, get_rank()]


def broadcast_tensors(tensors: Iterable[torch.Tensor]) -> None:
    if get_world_size() > 1:
        for tensor in tensors:
            distributed.broadcast(tensor, 0)


def enable_autocast() -> torch.autocast:
    """Return a context that uses mixed precision if the hardware supports it."""
    return torch.autocast(get_device().type, get_half_dtype(), enabled=get_half_dtype() is not None)


def get_half_dtype() -> torch.dtype | None:
    """Return the hardware's native 16-bit type, if any. An emulated type is slower than float32."""
    if cuda.is_available():
        return torch.bfloat16 if cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else None
