from zoneinfo import ZoneInfo

import pytest

from sensord.analytics.limits import PeriodLevel, assess_period, iter_periods, list_limit_spans
from sensord.settings.alert_rules import Rule
from tests.support.entries import parse_time_ms


def list_period_minutes(start, end, zone="Europe/Oslo", **fields):
    bounds = parse_time_ms(start, zone), parse_time_ms(end, zone)
    periods = iter_periods(Rule(name="r", above_db=55, **fields), *bounds, ZoneInfo(zone))
    return [((first - bounds[0]) // 60_000, (last - first) // 60_000) for first, last in periods]


@pytest.mark.parametrize(
    ("start", "end", "fields", "expected"),
    [
        ("2026-06-01T22:00", "2026-06-02T12:00", {"period_s": 28_800, "during": "23-07"}, [(60, 480)]),
        ("2026-10-24T22:00", "2026-10-25T12:00", {"period_s": 28_800, "during": "23-07"}, [(60, 540)]),
        ("2026-03-28T22:00", "2026-03-29T12:00", {"period_s": 28_800, "during": "23-07"}, [(60, 420)]),
        ("2026-10-25T01:00", "2026-10-25T03:00", {"period_s": 3600}, [(0, 60), (60, 60), (120, 60)]),
        (
            "2026-06-07T22:00",
            "2026-06-08T02:00",
            {"period_s": 3600, "during": "22:30-00:15"},
            [(30, 60), (90, 45)],
        ),
        (
            "2026-06-01T00:00",
            "2026-06-01T00:10",
            {"period_s": 300, "zone": "Asia/Kathmandu"},
            [(0, 5), (5, 5)],
        ),
    ],
)
def test_periods_follow_local_schedule(start, end, fields, expected):
    assert list_period_minutes(start, end, **fields) == expected


@pytest.mark.parametrize(
    ("covered_s", "laeq", "expected"),
    [
        (900, 55.04, (55.04, False, False)),
        (450, 56, (56, True, False)),
        (90, 64, (None, False, False)),
        (90, 70, (60, True, True)),
    ],
)
def test_assess_period_requires_coverage_or_certainty(covered_s, laeq, expected):
    rule = Rule(name="r", above_db=55, period_s=900)
    assert assess_period(rule, PeriodLevel(0, 900_000, covered_s, laeq)) == expected


def test_list_limit_spans_clips_schedule_and_skips_other_rules():
    rules = [
        Rule(name="night", above_db=55, during="23:10-07:00"),
        Rule(name="tagged", above_db=55, tag="dog"),
        Rule(name="elsewhere", above_db=55, sensors=["42"]),
    ]
    times = [parse_time_ms(f"2026-06-01T{time}") for time in ("01:00", "07:00", "23:10", "23:40")]
    spans = list_limit_spans(rules, "41", times[0], times[-1], ZoneInfo("UTC"))
    assert [span[:3] for span in spans] == [("night", *times[:2]), ("night", *times[2:])]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"period_s": 600}, "multiple of 900"),
        ({"period_s": 900, "tag": "dog"}, "cannot also have tag"),
        ({"period_s": 900, "level": "lamax"}, "limits LAeq"),
        ({"period_s": 900, "during": "23:10-07:00"}, "multiples of 15 minutes"),
        ({"min_coverage": 0.1}, "requires period_s"),
    ],
)
def test_invalid_limit_rule_is_rejected(fields, message):
    with pytest.raises(ValueError, match=message):
        Rule(name="r", above_db=55, **fields)
