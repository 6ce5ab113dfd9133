"""Moves the workers' batches to child processes under a backlog, because the GIL limits one process.

The processes start at the first backlog, so a lightly loaded daemon pays neither their memory nor the copy.
"""

import logging
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from sensord.daemon import worker_process
from sensord.daemon.pipeline import CaptureCallback
from sensord.daemon.worker_process import open_stream, send_object
from sensord.domain.entry import Outcome
from sensord.model.archive import ModelFile
from sensord.settings import Settings
from sensord.subscriber.work_queue import Delivery, DeliveryState
from sensord.util.errors import SensordError

log = logging.getLogger(__name__)

MAX_IN_PROCESS_COUNT = 4  # The number of busy workers up to which the GIL is not the limit.
START_BACKLOG_COUNT = 24
THREADS_PER_PROCESS, MAX_PROCESS_COUNT = 2, 16
PROCESS_MEMORY_BYTES = 400 * 10**6  # Twice a process's typical size.
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


@dataclass(slots=True)
class Channel:
    """The socket to one thread of a child process, and what that thread was last sent."""

    stream: BinaryIO
    model: ModelFile | None = None
    settings: Settings | None = None


class ProcessPool:
    """`run` is a thread target that owns the processes. Any worker may call `process_batch`."""

    def __init__(self, worker_count: int, log_level: str) -> None:
        self.process_count = 0
        self._worker_count, self._log_level = worker_count, log_level
        self._idle_channels: deque[Channel] = deque()
        self._is_start_requested = False

    def run(self, stop_event: threading.Event, record_heartbeat: Callable[[], None]) -> None:
        """Start the processes when they are first needed, and end them when `stop_event` is set."""
        with ExitStack() as stack:
            has_started = False
            while self._worker_count > MAX_IN_PROCESS_COUNT and not stop_event.wait(0.1):
                record_heartbeat()
                if self._is_start_requested and not has_started:
                    has_started = True
                    self._start_processes(stack)

    def process_batch(
        self,
        batch: Sequence[Delivery],
        in_flight_count: int,
        model: ModelFile,
        settings: Settings,
        capture: CaptureCallback,
    ) -> list[Outcome] | None:
        """Like `pipeline.process_batch`, but return None if the caller is to process the batch itself."""
        self._is_start_requested |= in_flight_count >= START_BACKLOG_COUNT
        if in_flight_count <= MAX_IN_PROCESS_COUNT:
            return None
        try:
            channel = self._idle_channels.pop()
        except IndexError:
            return None
        try:
            for current, sent in ((model, channel.model), (settings, channel.settings)):
                if current is not sent:
                    send_object(channel.stream, current)
            channel.model, channel.settings = model, settings
            send_object(
                channel.stream, [replace(item, state=DeliveryState(0, 0), outage=None) for item in batch]
            )
            while isinstance(reply := pickle.load(channel.stream), tuple):
                capture(*reply)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise SensordError("a worker process has exited") from None
        self._idle_channels.append(channel)
        outcomes: list[Outcome] = reply
        return outcomes

    def _start_processes(self, stack: ExitStack) -> None:
        max_count = min(math.ceil(self._worker_count / THREADS_PER_PROCESS), MAX_PROCESS_COUNT)
        process_count = int(min(max_count, get_available_memory_bytes() / PROCESS_MEMORY_BYTES))
        try:
            streams = [s for _ in range(process_count) for s in stack.enter_context(self._run_process())]
            for stream in streams:
                pickle.load(stream)
                self._idle_channels.append(Channel(stream))
        except (EOFError, OSError) as error:
            log.warning("cannot start the worker processes, which limits throughput: %r", error)
        else:
            self.process_count = process_count
            log.info("started %d worker processes for a backlog", process_count)

    @contextmanager
    def _run_process(self) -> Iterator[list[BinaryIO]]:
        pairs = [socket.socketpair() for _ in range(THREADS_PER_PROCESS)]
        descriptors = [child_socket.fileno() for _, child_socket in pairs]
        command = [
            sys.executable,
            "-P",
            "-m",
            worker_process.__name__,
            self._log_level,
            *map(str, descriptors),
        ]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        # The child inherits the mask. A signal to the whole service must leave it to finish the last batches.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, env=environment, pass_fds=descriptors
        ) as process:
            for _, child_socket in pairs:
                child_socket.close()
            try:
                yield [open_stream(parent_socket) for parent_socket, _ in pairs]
            finally:
                process.kill()


def get_available_memory_bytes() -> float:
    """Return the memory that the host and the cgroup have left, or infinity if it is unknown."""
    limits_bytes = [math.inf]
    with suppress(OSError, ValueError, IndexError):
        limits_bytes.append(
            1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
        )
    with suppress(OSError, ValueError, IndexError):
        directory = CGROUP_DIRECTORY / Path("/proc/self/cgroup").read_text().split("0::/")[1].strip()
        used_bytes = int((directory / "memory.stat").read_text().split("anon ")[1].split()[0])
        limits_bytes.append(int((directory / "memory.max").read_text()) - used_bytes)
    return min(limits_bytes)
