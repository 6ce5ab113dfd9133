import threading
from types import SimpleNamespace

import pytest

from sensord.daemon.supervisor import ThreadSupervisor
from tests.support.servers import wait_until


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr("sensord.daemon.supervisor.time", clock)
    return clock


def advance_clock(supervisor, clock, seconds):
    """Check the threads once per simulated second, and return the failure, if any."""
    for _ in range(seconds):
        clock.now_s += 1
        supervisor.check_threads()
    return supervisor.failure


class BlockingTarget:
    """Calls `on_start`, exposes its heartbeat function, and blocks until stopped."""

    def __init__(self, on_start=lambda: None):
        self.record_heartbeat, self._on_start = None, on_start

    def __call__(self, stop_event, record_heartbeat):
        self._on_start()
        self.record_heartbeat = record_heartbeat
        stop_event.wait()


def test_check_threads_reports_exception():
    supervisor = ThreadSupervisor()
    with supervisor.run_threads({"outbox": lambda *_: 1 / 0}, 60):
        assert "thread outbox crashed with ZeroDivisionError" in wait_until(supervisor.check_threads)


@pytest.mark.parametrize(("default_timeout_s", "group_timeout_s"), [(10, None), (300, 10)])
def test_check_threads_reports_hang_after_last_heartbeat(clock, default_timeout_s, group_timeout_s):
    supervisor, target = ThreadSupervisor(default_timeout_s), BlockingTarget()
    with supervisor.run_threads({"http": target}, 60, hang_timeout_s=group_timeout_s):
        record_heartbeat = wait_until(lambda: target.record_heartbeat)
        assert advance_clock(supervisor, clock, 9) is None
        record_heartbeat()
        assert advance_clock(supervisor, clock, 10) is None
        assert "thread http is hung" in advance_clock(supervisor, clock, 1)


def test_check_threads_ignores_idle_and_finished_threads(clock):
    supervisor = ThreadSupervisor(10)
    with supervisor.run_threads({"network": lambda *_: None}, 60):
        pass
    target = BlockingTarget(supervisor.mark_idle)
    with supervisor.run_threads({"worker": target}, 60):
        wait_until(lambda: target.record_heartbeat)
        assert advance_clock(supervisor, clock, 100) is None


def test_check_threads_ignores_process_suspension(clock):
    supervisor, target = ThreadSupervisor(10), BlockingTarget()
    with supervisor.run_threads({"writer": target}, 60):
        wait_until(lambda: target.record_heartbeat)
        clock.now_s += 3600
        assert supervisor.check_threads() is None


def test_run_threads_sets_stop_event_before_on_stop_and_joins():
    wake_event, stop_states = threading.Event(), []

    def record_stop_state(stop_event, _record_heartbeat):
        wake_event.wait()
        stop_states.append(stop_event.is_set())

    with ThreadSupervisor().run_threads({"capture": record_stop_state}, 60, wake_event.set):
        pass
    assert stop_states == [True]


def test_run_threads_returns_after_join_timeout():
    release_event = threading.Event()
    with ThreadSupervisor().run_threads({"blocked": lambda *_: release_event.wait(60)}, 0.01):
        pass
    assert "blocked" in {thread.name for thread in threading.enumerate()}
    release_event.set()
