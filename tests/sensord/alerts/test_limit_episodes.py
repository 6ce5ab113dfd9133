"""Limit rules, through the real writer, the stored sums and the evaluator."""

from dataclasses import replace
from itertools import count

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from sensord.alerts import evaluator as evaluator_module
from sensord.alerts import inactivity, limit_episodes
from sensord.domain.timezones import DAY_MS, HOUR_MS
from tests.support.entries import get_now_ms, make_entry

RULE = {"name": "Night limit", "above_db": 55, "period_s": 900, "during": "23:00-07:00"}
START_MS = (get_now_ms() // DAY_MS - 2) * DAY_MS + 23 * HOUR_MS
SEGMENT_MS, PERIOD_MS = 300_000, 900_000
LEVELS_DB = {".": 45, "m": 56, "L": 70}  # Three segments of "m" exceed the limit, and so does one "L".


@pytest.fixture(autouse=True)
def disable_delays(monkeypatch):
    monkeypatch.setattr(evaluator_module, "LIMIT_INTERVAL_MS", 0)
    monkeypatch.setattr(inactivity, "GRACE_PERIOD_S", 0)
    monkeypatch.setattr(limit_episodes, "GAP_TIMEOUT_MS", 10**9)


def make_segments(pattern, start_ms=START_MS, **changes):
    """Return one 5-minute entry per symbol, and none for "_". Spaces separate the periods."""
    return [
        make_entry(
            start_ms + SEGMENT_MS * index,
            duration=300.0,
            level=LEVELS_DB[symbol] - 120.0,
            calibration_db=120,
            **changes,
        )
        for index, symbol in enumerate(pattern.replace(" ", ""))
        if symbol != "_"
    ]


def deliver_entries(harness, evaluator, entries):
    for entry in entries:
        harness.writer.write_outcomes([entry])
        evaluator.evaluate_batch()


def summarize_alerts(harness, sensor_id="41"):
    """Return each record's reason or state, its first and end period, and its level."""
    return [
        (
            a.reason or a.state,
            (a.started_at - START_MS) / PERIOD_MS,
            a.ended_at and (a.ended_at - START_MS) / PERIOD_MS,
            a.level,
        )
        for a in reversed(harness.reader.alerts(sensor_id=sensor_id))
    ]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("mm. .mm m..", []),
        ("mmm LLL mmm ...", [("open", 0, None, 56), ("ended", 0, 3, 70)]),
        ("... L", [("open", 1, None, 65.23)]),  # Already certain, so it opens at the lower bound.
        ("... mm", []),
    ],
)
def test_consecutive_periods_over_limit_open_and_close_once(harness, pattern, expected):
    deliver_entries(
        harness, harness.create_evaluator(RULE), make_segments("... " + pattern, START_MS - PERIOD_MS)
    )
    assert summarize_alerts(harness) == expected


def test_episode_is_bounded_by_schedule(harness):
    rule = RULE | {"during": "23:00-23:30"}
    deliver_entries(
        harness, harness.create_evaluator(rule), make_segments("LLL mmm mmm LLL", START_MS - PERIOD_MS)
    )
    assert summarize_alerts(harness) == [("open", 0, None, 56), ("ended", 0, 2, 56)]
    assert harness.reader.alerts()[0].message.endswith(
        "for 30 min, LAeq,15min up to 56.0 dB (limit 55 dB); ended"
    )


@pytest.mark.parametrize(
    ("pattern", "rule", "expected"),
    [
        ("m_m ___ ...", {}, [("open", 0, None, 56), ("no_data", 0, 1, 56)]),
        ("m__ ...", {}, []),
        ("m__ ...", {"min_coverage": 0.3}, [("open", 0, None, 56), ("ended", 0, 1, 56)]),
    ],
)
def test_period_with_gap_is_decided_after_timeout(harness, monkeypatch, pattern, rule, expected):
    evaluator = harness.create_evaluator(RULE | rule)
    deliver_entries(harness, evaluator, make_segments(pattern))
    assert summarize_alerts(harness) == []
    monkeypatch.setattr(limit_episodes, "GAP_TIMEOUT_MS", 0)
    harness.evaluate_rules(evaluator, evaluator)
    assert summarize_alerts(harness) == expected


@pytest.mark.parametrize("flag", ["imported", "time_unknown", "silent"])
def test_flagged_audio_opens_no_episode(harness, flag):
    deliver_entries(harness, harness.create_evaluator(RULE), make_segments("LLL", flags=(flag,)))
    assert summarize_alerts(harness) == []


def test_episode_survives_restart_and_closes_when_rule_is_removed(harness):
    for entry in make_segments("LLL LL"):
        evaluator = harness.create_evaluator(RULE)
        evaluator.evaluate_batch()
        deliver_entries(harness, evaluator, [entry])
    assert harness.evaluate_rules(harness.create_evaluator()) == ["open", "removed"]
    assert harness.reader.alerts()[0].duration_s == 1500


def test_shuffled_and_repeated_deliveries_give_same_alerts(harness):
    sensor_ids = map(str, count())

    def collect_records(entries):
        sensor_id = next(sensor_ids)
        deliver_entries(harness, evaluator, [replace(entry, sensor_id=sensor_id) for entry in entries])
        with harness.reader.connection.use_client() as client:
            client.zrem("sensord:sensors", sensor_id)  # Keeps the following examples fast.
        alerts = sorted(harness.reader.alerts(sensor_id=sensor_id), key=lambda a: (a.started_at, a.state))
        closings = [replace(a, episode="", sensor_id="", message="") for a in alerts if a.state == "closed"]
        return [(alert.started_at, alert.state) for alert in alerts], closings

    @settings(max_examples=15, phases=[Phase.generate])
    @given(
        st.lists(st.sampled_from(["...", "mmm", "L..", ".mL", "mm."]), min_size=2, max_size=5),
        st.randoms(use_true_random=True),
    )
    def check_pattern(periods, rng):
        entries = make_segments("".join(periods) + "...")
        # A repeat has the same identity, or a new one, as when a sensor resends under another id.
        repeats = [*rng.choices(entries, k=2), replace(rng.choice(entries), identity="resent")]
        records, closings = collect_records(entries)
        assert collect_records(rng.sample(entries + repeats, len(entries) + 3)) == (records, closings)
        exceeded_count = sum(period not in ("...", "mm.") for period in periods)
        assert sum(alert.duration_s for alert in closings) == 900 * exceeded_count

    evaluator = harness.create_evaluator(RULE)
    check_pattern()
