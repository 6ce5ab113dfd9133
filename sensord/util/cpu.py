"""CPU count, and process configuration for one worker thread per core."""

import ctypes
import math
import os
import platform
from pathlib import Path

from threadpoolctl import threadpool_limits

CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MIB, MAX_MMAP_THRESHOLD_MIB = 2**20, 32  # glibc's upper limit.


def count_usable_cores() -> int:
    """Return the number of cores that the process's CPU affinity and cgroup quota allow."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = CPU_QUOTA_PATH.read_text().split() if CPU_QUOTA_PATH.exists() else ("max", "")
    return core_count if quota == "max" else min(core_count, math.ceil(int(quota) / int(period)))


def configure_worker_process(trim_threshold_mib: int = 32) -> None:
    """Limit BLAS to one thread and tune malloc. Call once, after importing numpy and before any workers."""
    threadpool_limits(1, "blas")
    if platform.libc_ver()[0] == "glibc":
        # By default, each segment's megabyte-sized arrays are unmapped on free and page-faulted in again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, min(trim_threshold_mib // 2, MAX_MMAP_THRESHOLD_MIB) * MIB)
        mallopt(M_TRIM_THRESHOLD, trim_threshold_mib * MIB)
