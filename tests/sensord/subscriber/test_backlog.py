from types import SimpleNamespace

import pytest

from sensord.subscriber import backlog, window
from sensord.subscriber.backlog import BacklogTracker
from sensord.subscriber.window import WindowEstimator


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=1000, monotonic=lambda: clock.now_s, time_ns=lambda: clock.now_s * 10**9)
    for module in (backlog, window):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("peak_counts", "idle_s", "expected"),
    [
        ([0], 1, [True]),
        ([128, 128, 110, 40], 0.5, [False, False, False, True]),  # Mosquitto's backlog, then live load.
        ([10, 10, 9, 2], 0.9, [False, False, False, True]),  # RabbitMQ's window.
        ([1, 1], 0, [False, False]),  # A saturated link.
    ],
)
def test_tracker_is_caught_up_only_when_idle_with_free_window(clock, peak_counts, idle_s, expected):
    tracker, results = BacklogTracker(1), []
    tracker.start_connection(session_present=True)
    for peak_count in peak_counts:
        tracker.check_caught_up(peak_count)
        tracker.record_idle_time(idle_s)
        clock.now_s += 1
        results.append(tracker.check_caught_up(0))
    assert results == expected
    assert tracker.caught_up_at_ms == (1000 * (clock.now_s - 1) if expected[-1] else 1)


@pytest.mark.parametrize(("resume_delay_s", "expected_size"), [(0, 10), (2, None)])
def test_estimator_tells_full_window_from_pausing_sensor(clock, resume_delay_s, expected_size):
    estimator = WindowEstimator()
    for _ in range(3):
        for count in range(1, 11):
            estimator.record_message(count, clock.now_s - resume_delay_s)
        clock.now_s += 5 + resume_delay_s
    assert estimator.size == expected_size
