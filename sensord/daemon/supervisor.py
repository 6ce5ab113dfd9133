"""Starts, monitors and joins threads, so that a crashed or hung thread terminates the process."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

log = logging.getLogger(__name__)

DEFAULT_HANG_TIMEOUT_S = 300.0
MAX_CLOCK_STEP_S = 2.0

# A blocking loop, called as `target(stop_event, record_heartbeat)`. It may return early, but not raise.
ThreadTarget = Callable[[threading.Event, Callable[[], None]], None]


class ThreadSupervisor:
    """Timeouts advance only in `check_threads`, which one thread should call at least once a second."""

    def __init__(self, hang_timeout_s: float = DEFAULT_HANG_TIMEOUT_S) -> None:
        self.failure: str | None = None
        self._hang_timeout_s = hang_timeout_s
        self._deadlines_s: dict[str, float] = {}  # By thread name, on `_clock_s`. Idle threads have none.
        self._clock_s, self._checked_at_s = 0.0, time.monotonic()

    @contextmanager
    def run_threads(
        self,
        targets: Mapping[str, ThreadTarget],
        join_timeout_s: float,
        on_stop: Callable[[], None] | None = None,
        hang_timeout_s: float | None = None,
    ) -> Iterator[None]:
        """Run each target in a named thread. On exit, set `stop_event`, call `on_stop` and join them."""
        stop_event, timeout_s = threading.Event(), hang_timeout_s or self._hang_timeout_s

        def run_target(name: str) -> None:
            def record_heartbeat() -> None:
                self._deadlines_s[name] = self._clock_s + timeout_s

            try:
                record_heartbeat()
                targets[name](stop_event, record_heartbeat)
            except BaseException as error:
                log.exception("thread %s crashed", name)
                self.failure = self.failure or f"thread {name} crashed with {error!r}"
            self.mark_idle()

        threads = [threading.Thread(None, run_target, name, [name], daemon=True) for name in targets]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop_event.set()
            if on_stop:
                on_stop()
            deadline_s = time.monotonic() + join_timeout_s
            for thread in threads:
                thread.join(max(0, deadline_s - time.monotonic()))

    def mark_idle(self) -> None:
        """Suspend hang detection for the calling thread until its next heartbeat."""
        self._deadlines_s.pop(threading.current_thread().name, None)

    def check_threads(self) -> str | None:
        """Return a description of the first crash or hang, or None if there has been none."""
        # The step is clamped, so that a process that was suspended does not report its threads as hung.
        previous_s, self._checked_at_s = self._checked_at_s, time.monotonic()
        self._clock_s += min(self._checked_at_s - previous_s, MAX_CLOCK_STEP_S)
        for name, deadline_s in self._deadlines_s.copy().items():
            if self._clock_s > deadline_s:
                self.failure = self.failure or f"thread {name} is hung: its heartbeat timed out"
        return self.failure
