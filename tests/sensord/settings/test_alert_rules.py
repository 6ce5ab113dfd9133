from datetime import datetime

import pytest

from sensord.settings import load_settings
from sensord.settings.alert_rules import Rule, parse_schedule
from sensord.util.errors import SettingsError


def load_toml_settings(tmp_path, text):
    (tmp_path / "sensord.toml").write_text(text)
    return load_settings(tmp_path / "sensord.toml")


@pytest.mark.parametrize(
    "text",
    ["Mon - Fri 7:00 - 18:00", "weekdays 07:00 to 18:00", "monday-friday, 7-18", "mon,tue, wed-fri 7-18"],
)
def test_parse_schedule_accepts_spelling_variants(text):
    assert parse_schedule(text) == parse_schedule("mon-fri 07:00-18:00")


@pytest.mark.parametrize(
    ("schedules", "local_time", "expected"),
    [
        ({"outside": "mon-fri 07:00-18:00"}, "2026-06-01T06:59", True),
        ({"outside": "mon-fri 07:00-18:00"}, "2026-06-01T07:00", False),
        ({"outside": "mon-fri 07:00-18:00"}, "2026-06-05T18:00", True),
        ({"outside": "mon-fri 07:00-18:00"}, "2026-06-06T12:00", True),
        ({"during": "sun 22:00-06:00"}, "2026-06-01T05:59", True),
        ({"during": "sun 22:00-06:00"}, "2026-06-07T05:59", False),
        ({"during": "sat-mon"}, "2026-06-01T23:59", True),
        ({"during": ["00:00-24:00"], "outside": ["weekends"]}, "2026-06-07T12:00", False),
    ],
)
def test_is_active_at_follows_schedule(schedules, local_time, expected):
    assert Rule(name="r", tag="dog", **schedules).is_active_at(datetime.fromisoformat(local_time)) == expected


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("", "requires a tag"),
        ('tag = "dog"\ncount = 4\nof = 3', "`count` cannot exceed"),
        ('tag = "dog"\nthreshold = 70', "threshold"),
        ("above_db = 70\nthreshold = 0.5", "requires a tag"),
        ('tag = "dog"\nquiet_s = 60', "cannot also have tag"),
        ('tag = "dog"\nabove = 70', "unknown"),
        ('tag = "dog"\nduring = "mon-fry"', "expected days"),
        ('tag = "dog"\nduring = "7am-6pm"', "expected days"),
        ('tag = "dog"\nduring = "07:00-25:00"', "expected days"),
        ('tag = "dog"\nduring = "22:00-06:00"', "set timezone"),
        ('tag = "dog"\n[[alerts.rules]]\nname = "r"\ntag = "dog"', "duplicate rule name"),
    ],
)
def test_invalid_rule_raises_settings_error(tmp_path, rule, message):
    with pytest.raises(SettingsError, match=message):
        load_toml_settings(tmp_path, f'[[alerts.rules]]\nname = "r"\n{rule}')


def test_rule_accepts_numeric_sensor_ids(tmp_path):
    [rule] = load_toml_settings(
        tmp_path, '[[alerts.rules]]\nname = "r"\nquiet_s = 60\nsensors = [41, "b"]'
    ).alerts.rules
    assert (rule.is_applicable_to("41"), rule.is_applicable_to("4")) == (True, False)


def test_webhook_url_is_redacted(tmp_path):
    assert "s3cret" not in repr(
        load_toml_settings(tmp_path, '[alerts]\nwebhook_url = "http://127.0.0.1/s3cret"')
    )
    with pytest.raises(SettingsError, match="expected http") as error:
        load_toml_settings(tmp_path, '[alerts]\nwebhook_url = "127.0.0.1/s3cret"')
    assert "s3cret" not in str(error.value)
