from dataclasses import replace

import pytest

from sensord.analytics.health import SensorState, assess_sensor, find_faults, is_stale
from tests.support.entries import make_entry, make_rejection

NOW_MS = 1_780_315_200_000
QUIET_S = 300
HEALTHY_STATE = SensorState("41", NOW_MS, make_entry(NOW_MS - 10_000), "UTC", False, 0, 100)


@pytest.mark.parametrize(
    ("overrides", "expected_faults", "expected_stale"),
    [
        ({}, [], False),
        ({"quiet": True, "missing": 50}, ["quiet"], True),
        ({"quiet": True, "latest": make_entry(0, flags=("imported",))}, ["imported"], True),
        ({"latest": None}, ["no_entry"], True),
        ({"latest": make_entry(NOW_MS - 310_000)}, [], False),
        ({"latest": make_entry(NOW_MS - 310_001, flags=("silent",))}, ["stale"], True),
        ({"latest": make_entry(NOW_MS, flags=("narrowband", "time_estimated"))}, [], False),
        ({"latest": make_entry(NOW_MS, flags=("clock", "silent"))}, ["silent", "clock"], False),
        ({"missing": 5}, [], False),
        ({"missing": 6}, ["losing_segments"], False),
    ],
)
def test_find_faults_returns_fault_codes(overrides, expected_faults, expected_stale):
    state = replace(HEALTHY_STATE, **overrides)
    assert find_faults(state, NOW_MS, QUIET_S) == expected_faults
    assert is_stale(state, NOW_MS, QUIET_S) == expected_stale


@pytest.mark.parametrize(
    ("state", "rejection_times", "expected"),
    [
        (None, [], ["never heard"]),
        (None, [NOW_MS], ["rejected"]),
        (HEALTHY_STATE, [NOW_MS + 1], []),
        (replace(HEALTHY_STATE, quiet=True), [NOW_MS + 1], ["rejected"]),
        (replace(HEALTHY_STATE, quiet=True), [NOW_MS - 1], ["quiet"]),
    ],
)
def test_assess_sensor_reports_rejected_only_without_recent_entries(state, rejection_times, expected):
    rejections = [make_rejection(received_at=time_ms) for time_ms in rejection_times]
    assert assess_sensor("41", state, rejections, NOW_MS, QUIET_S).faults == expected
