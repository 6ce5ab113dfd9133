from dataclasses import replace
from operator import attrgetter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensord.alerts import episodes
from sensord.alerts.episodes import RuleState, match_rule, process_segment, replay_late_segments
from sensord.domain.alert import finalize_alert
from sensord.domain.timezones import DAY_MS
from sensord.settings.alert_rules import Rule
from tests.support.entries import make_entry, parse_time_ms

START_MS = parse_time_ms("2026-06-06T12:00")
RULE = Rule(name="works", tag="jackhammer", above_db=70, count=3, of=6)


def make_segments(pattern):
    """Return one entry per symbol: "J" is a jackhammer at 80 dB, "." another sound, and " " silence."""
    return [
        make_entry(
            START_MS + 10_000 * index,
            level=-40.0,
            calibration_db=120,
            jackhammer=0.9 * (symbol == "J"),
            flags=("silent",) * (symbol == " "),
        )
        for index, symbol in enumerate(pattern)
    ]


def process_entries(entries, rule=RULE, state=None):
    state = state or RuleState()
    alerts = [alert for entry in entries for alert in process_segment(state, rule, entry, START_MS)]
    if state.late_span:
        alerts += replay_late_segments(state, rule, sorted(entries, key=attrgetter("recorded_at")), START_MS)
    return alerts


def summarize_alerts(alerts):
    return [
        (a.state, (a.started_at - START_MS) // 10_000, a.ended_at and (a.ended_at - START_MS) // 10_000)
        for a in alerts
    ]


@pytest.mark.parametrize(
    ("rule", "entry", "expected"),
    [
        ({"tag": "jackhammer"}, {"jackhammer": 0.3}, True),
        ({"tag": "fine.jackhammer"}, {"jackhammer": 0.29}, False),
        ({"tag": "jackhammer", "threshold": 0.8}, {"jackhammer": 0.7}, False),
        ({"tag": "owl"}, {"jackhammer": 1}, False),
        ({"above_db": 70}, {"level": -49.0, "calibration_db": 120}, True),
        ({"above_db": 70}, {"level": -52.0, "calibration_db": 120}, False),
        ({"above_db": 70, "level": "lamax"}, {"level": -52.0, "calibration_db": 120}, True),
        ({"above_db": 0}, {"level": 3.0}, False),
        ({"above_dbfs": -30}, {"level": -20.0}, True),
        ({"above_dbfs": -90, "during": "21:00-22:00"}, {"timezone": "Asia/Tokyo"}, True),
        ({"above_dbfs": -90, "during": "21:00-22:00"}, {"timezone": "UTC"}, False),
    ],
)
def test_match_rule_requires_every_condition(rule, entry, expected):
    assert bool(match_rule(Rule(name="r", **rule), make_entry(START_MS, **entry))) == expected


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("J..J...J..J", []),
        (".J.J.J", [("open", 1, None)]),
        ("JJJ.....J.....J......", [("open", 0, None), ("closed", 0, 15)]),
        ("JJJ......JJJ", [("open", 0, None), ("closed", 0, 3), ("open", 9, None)]),
        ("JJJ          ", [("open", 0, None)]),
    ],
)
def test_episode_opens_at_three_of_six_matches_and_closes_at_zero(pattern, expected):
    assert summarize_alerts(process_entries(make_segments(pattern))) == expected


def test_closed_alert_has_episode_id_and_maxima():
    entries = make_segments("JJJJ......")
    entries[3] = replace(entries[3], laeq=91.0)
    opened, closed = process_entries(entries)
    assert (opened.episode, opened.laeq, closed.laeq, closed.probability) == (closed.episode, 80, 91, 0.9)
    assert opened.message == (
        "works: jackhammer at sensor 41 since Sat 2026-06-06 12:00 UTC for 30 s, "
        "LAeq up to 80.0 dB (limit 70 dB)"
    )


def test_gap_over_max_gap_resets_window():
    first, second, third = make_segments("JJJ")
    assert process_entries([first, second, replace(third, recorded_at=START_MS + 7_200_000)]) == []


def test_late_segments_do_not_reopen_closed_episode():
    entries = make_segments("JJJJJJ............")
    assert summarize_alerts(process_entries(entries[:3] + entries[6:] + entries[3:6])) == [
        ("open", 0, None),
        ("closed", 0, 3),
    ]


def test_episode_within_backlog_is_reported_once():
    entries = make_segments("..JJJJ..................")
    assert summarize_alerts(process_entries(entries[14:] + entries[:14])) == [
        ("open", 2, None),
        ("closed", 2, 6),
    ]


def test_backlog_episode_is_not_merged_into_later_open_episode():
    entries, rule = make_segments("JJJJ..JJ"), Rule(name="r", tag="jackhammer", of=2)
    assert summarize_alerts(process_entries(entries[7:] + entries[:7], rule)) == [
        ("open", 7, None),
        ("open", 0, None),
        ("closed", 0, 4),
    ]


def test_late_matches_are_evaluated_with_adjacent_segments():
    entries = make_segments("J.....J.....J" + "." * 10)
    assert process_entries(sorted(entries, key=lambda entry: entry.tags["fine.jackhammer"])) == []


def test_late_match_opens_ongoing_episode():
    entries, state = make_segments("J...JJ."), RuleState()
    assert summarize_alerts(process_entries(entries[1:] + entries[:1], state=state)) == [("open", 0, None)]
    assert state.open_alert


def test_closed_spans_are_bounded_without_duplicate_alerts(monkeypatch):
    monkeypatch.setattr(episodes, "MAX_CLOSED_SPAN_COUNT", 3)
    rule, state, entries = Rule(name="r", tag="jackhammer"), RuleState(), make_segments("J." * 10)
    assert len(process_entries(entries, rule, state)) == 20
    assert (process_entries(entries, rule, state), len(state.closed_spans)) == ([], 3)


@given(st.text("J.", min_size=8, max_size=50), st.randoms(use_true_random=False), st.integers(1, 3))
def test_each_episode_opens_and_closes_once_in_any_segment_order(pattern, rng, count):
    rule = Rule(name="r", tag="jackhammer", count=count, of=2 * count)
    entries, trailing_entries, state = (
        make_segments(pattern),
        make_segments(pattern + "." * 6)[-6:],
        RuleState(),
    )
    alerts = process_entries(rng.sample(entries, len(entries)) + trailing_entries, rule, state)
    for episode in {alert.episode for alert in alerts}:
        assert [alert.state for alert in alerts if alert.episode == episode] == ["open", "closed"]
    starts = [alert.started_at for alert in alerts if alert.state == "open"]
    assert len(set(starts)) == len(starts)
    in_order_state = RuleState()
    process_entries(entries + trailing_entries, rule, in_order_state)
    assert all(
        any(a < end and start < b for a, b in state.closed_spans)
        for start, end in in_order_state.closed_spans
    )


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"above_db": 70}, ("LAeq", 100, 90, "dB", 70)),
        ({"above_db": 70, "level": "lamax"}, ("LAmax", 105, 95, "dB", 70)),
        ({"above_dbfs": -50}, ("LAeq", -20, -30, "dBFS", -50)),
        ({"tag": "jackhammer"}, ("LAeq", 100, 90, "dB", None)),
    ],
)
def test_open_alert_tracks_rule_quantity_and_duration(rule, expected):
    state = RuleState()
    entries = [
        make_entry(START_MS + 2000 * index, duration=2.0, level=level, calibration_db=120, jackhammer=1)
        for index, level in enumerate([-40.0, -20.0, -30.0])
    ]
    process_entries(entries, Rule(name="r", **rule), state)
    alert = finalize_alert(state.open_alert)
    assert (alert.quantity_name, alert.level, alert.current_level, alert.unit, alert.limit) == expected
    assert (alert.laeq, alert.lamax, alert.duration_s, alert.ended_at) == (100, 105, 6, None)


@pytest.mark.parametrize(
    ("flag", "rule", "expected"),
    [
        ("time_unknown", {"above_db": 70}, False),
        ("time_unknown", {"tag": "jackhammer", "during": "mon-sun"}, False),
        ("time_unknown", {"tag": "jackhammer"}, True),
        ("silent", {"above_dbfs": -200}, False),
        ("imported", {"tag": "jackhammer"}, False),
    ],
)
def test_flagged_entry_opens_only_rules_that_it_is_evidence_for(flag, rule, expected):
    entries = [replace(entry, flags=(flag,)) for entry in make_segments("J")]
    assert bool(process_entries(entries, Rule(name="r", **rule))) == expected


def shift_clock(entries, step_ms, arrival_interval_ms=10_000):
    """Return the entries as received at a fixed interval, from a clock that is `step_ms` behind."""
    return [
        replace(entry, recorded_at=entry.recorded_at - step_ms, received_at=index * arrival_interval_ms)
        for index, entry in enumerate(entries)
    ]


@pytest.mark.parametrize(
    ("step_ms", "interval_ms"), [(365 * DAY_MS, 10_000), (365 * DAY_MS, 1), (7_200_000, 10_000)]
)
def test_clock_step_back_closes_episode_and_rule_keeps_working(step_ms, interval_ms):
    entries = make_segments("JJJJJJ....JJJ......")
    alerts = process_entries(entries[:6] + shift_clock(entries[6:], step_ms, interval_ms))
    assert [alert.reason or alert.state for alert in alerts] == ["open", "clock", "open", "ended"]
    assert alerts[2].started_at == entries[10].recorded_at - step_ms


def test_fast_backlog_is_not_a_clock_step():
    backlog = shift_clock(make_segments("." * 100), DAY_MS, arrival_interval_ms=500)
    assert summarize_alerts(process_entries(make_segments("JJJJJJ") + backlog)) == [("open", 0, None)]
