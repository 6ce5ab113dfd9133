from datetime import date
from zoneinfo import ZoneInfo

import pytest

from sensord.domain.timezones import DAY_MS, HOUR_MS, to_local_time
from sensord.settings import Settings
from sensord.store.daily import Periods
from sensord.store.reader import Reader
from tests.support.entries import make_entry, parse_time_ms

STEP_MS = 600_000


def make_day_entries(day, zone, get_level, calibration_db=120):
    """Return contiguous entries from 05:00 on `day` to 09:00 on the next day."""
    start = parse_time_ms(f"{day}T05:00", zone)
    return [
        make_entry(time_ms, duration=600.0, level=level - 120, calibration_db=calibration_db, timezone=zone)
        for time_ms in range(start, start + 28 * 6 * STEP_MS, STEP_MS)
        if (level := get_level(to_local_time(time_ms, ZoneInfo(zone)))) is not None
    ]


def get_street_level(local_time):
    return 65.0 if 7 <= local_time.hour < 19 else 62.0 if 19 <= local_time.hour < 23 else 56.0


@pytest.mark.parametrize(
    ("day", "zone"),
    [
        ("2026-06-01", "Europe/Oslo"),
        ("2026-03-28", "Europe/Oslo"),
        ("2026-10-24", "Europe/Oslo"),
        ("2026-10-31", "America/New_York"),
        ("2026-06-01", "Asia/Kolkata"),
        ("2026-06-01", "Asia/Kathmandu"),
        ("2026-10-03", "Australia/Lord_Howe"),
        ("2026-04-04", "Australia/Lord_Howe"),
    ],
)
def test_daily_matches_worked_example_across_time_zones_and_dst(writer, reader, day, zone):
    writer.write_outcomes(make_day_entries(day, zone, get_street_level))
    [levels] = reader.daily("41", date.fromisoformat(day), date.fromisoformat(day))
    # 10 log10((12 * 10^6.5 + 4 * 10^6.7 + 8 * 10^6.6) / 24) = 65.73
    assert (levels.lday, levels.levening, levels.lnight, levels.lden) == (65, 62, 56, 65.73)
    assert (levels.calibrated, levels.coverage, levels.night_coverage) == (True, 1, 1)


@pytest.mark.parametrize(
    ("day", "lnight", "lden"),
    [
        ("2026-06-01", 61.26, 68.37),  # One loud hour of 8: 10 log10((10^7 + 7 * 10^5) / 8)
        ("2026-03-28", 50.0, 64.39),  # That hour is skipped.
        ("2026-10-24", 63.62, 70.03),  # That hour occurs twice, in a 9-hour night.
    ],
)
def test_daily_weights_skipped_or_repeated_dst_hour_by_actual_duration(writer, reader, day, lnight, lden):
    def get_level(local_time):
        return (
            70.0
            if local_time.hour == 2
            else 50.0
            if get_street_level(local_time) == 56
            else get_street_level(local_time)
        )

    writer.write_outcomes(make_day_entries(day, "Europe/Oslo", get_level))
    [levels] = reader.daily("41", date.fromisoformat(day), date.fromisoformat(day))
    assert (levels.lnight, levels.lden) == (lnight, pytest.approx(lden, abs=0.011))


def test_daily_gap_reduces_coverage_but_not_level(writer, reader):
    writer.write_outcomes(
        make_day_entries(
            "2026-06-01",
            "UTC",
            lambda local_time: None if 7 <= local_time.hour < 13 else get_street_level(local_time),
        )
    )
    [levels] = reader.daily("41", date(2026, 6, 1), date(2026, 6, 1))
    assert (levels.lday, levels.lden, levels.day_coverage, levels.coverage) == (65, 65.73, 0.5, 0.75)


def test_daily_has_no_lden_without_evening_data(writer, reader):
    writer.write_outcomes(
        make_day_entries(
            "2026-06-01",
            "UTC",
            lambda local_time: None if get_street_level(local_time) == 62 else get_street_level(local_time),
        )
    )
    [levels] = reader.daily("41", date(2026, 6, 1), date(2026, 6, 1))
    assert (levels.lday, levels.levening, levels.lden, levels.evening_coverage) == (65, None, None, 0)


def test_daily_excludes_uncalibrated_time_on_day_of_calibration(writer, reader):
    uncalibrated = make_day_entries("2026-06-01", "UTC", lambda local_time: 100.0, calibration_db=None)
    writer.write_outcomes(uncalibrated[:48] + make_day_entries("2026-06-01", "UTC", get_street_level)[48:])
    previous_day, levels = reader.daily("41", date(2026, 5, 31), date(2026, 6, 1))
    assert (previous_day.calibrated, previous_day.night_coverage) == (False, 0.25)
    assert (levels.calibrated, levels.lday, levels.day_coverage) == (True, 65, 0.5)


def test_daily_derives_weights_from_custom_periods(writer, reader):
    writer.write_outcomes(make_day_entries("2026-06-01", "UTC", lambda local_time: 60.0))
    [levels] = reader.daily("41", date(2026, 6, 1), date(2026, 6, 1), Periods(6, 20, 22))
    assert levels.lden == 66.21  # 60 + 10 log10((14 + 2 * 10^0.5 + 8 * 10) / 24)


@pytest.mark.parametrize(("step_hours", "expected_lden"), [(1, 66.4), (2, 66.4), (3, None), (8, None)])
def test_period_needs_audio_in_half_of_its_hours(writer, reader, step_hours, expected_lden):
    times = range(start_ms := parse_time_ms("2026-06-01T07:00"), start_ms + DAY_MS, step_hours * HOUR_MS)
    writer.write_outcomes([make_entry(time_ms, level=-60.0, calibration_db=120) for time_ms in times])
    [levels] = reader.daily("41", date(2026, 6, 1), date(2026, 6, 1))
    assert (levels.lden, levels.coverage) == (expected_lden, round(len(times) * 10 / 86_400, 4))


def test_range_levels_are_energy_means_over_all_days_with_configured_periods(writer, redis_server):
    start_ms = parse_time_ms("2026-06-01T06:00")
    levels = [60.0] * 16 + [40.0] * 8 + [60.0] * 16 + [50.0] * 8
    writer.write_outcomes(
        [
            make_entry(start_ms + i * HOUR_MS, level=db - 120, calibration_db=120)
            for i, db in enumerate(levels)
        ]
    )
    with Reader(
        Settings(redis_url=redis_server.url, periods={"day": 6, "evening": 18, "night": 22})
    ) as reader:
        totals = [
            reader.compute_period_levels("41", date(2026, 6, 1), date(2026, 6, day)) for day in (2, 4, 5)
        ]
        assert reader.compute_period_levels("41", date(2026, 7, 1), date(2026, 7, 2)) is None
    # 10 log10((12 * 10^6 + 4 * 10^6.5 + 8 * 10 * (10^4 + 10^5) / 2) / 24) = 60.83
    assert [(total.lnight, total.lden) for total in totals] == [(47.4, 60.83), (47.4, 60.83), (None, None)]
    assert (totals[1].start, totals[1].end) == (start_ms, start_ms + 4 * DAY_MS)
