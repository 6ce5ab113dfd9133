from datetime import date, datetime
from importlib.resources import files
from zoneinfo import ZoneInfo

import pytest

from sensord.domain.context import Context
from sensord.ingest.metadata import Metadata, resolve_time_and_position
from sensord.settings import Settings

NEW_YORK = Settings(timezone="America/New_York")


def parse_time_ms(time: str) -> int:
    return round(datetime.fromisoformat(time).timestamp() * 1000)


def resolve_fields(arrival="2026-06-10T12:00:00Z", settings=NEW_YORK, **fields):
    return resolve_time_and_position(Metadata(**fields), "41", parse_time_ms(arrival), 10.0, settings)


@pytest.mark.parametrize(
    "timestamp",
    [
        "2026-06-10T11:30:00Z",
        "2026-06-10t11:30:00.000000123z",
        "2026-06-10 07:30:00-04:00",
        1781091000,
        1781091000.0,
        "1781091000",
        1781091000000,
        " 1781091000000 ",
    ],
)
def test_timestamp_formats_resolve_to_same_time_and_context(timestamp):
    resolved = resolve_fields(recorded_at=timestamp)
    assert resolved.recorded_at == parse_time_ms("2026-06-10T11:30:00Z")
    assert resolved.context == Context(2026, 24, 2, 7)
    assert (resolved.timezone, resolved.flags) == ("America/New_York", ())


@pytest.mark.parametrize(
    ("fields", "delay_s", "flags"),
    [
        ({}, 3 * 3600, ("time_estimated", "time_unknown")),
        ({}, 60, ("time_estimated",)),
        ({"recorded_at": 100}, 3 * 3600, ("clock", "time_unknown")),
        ({"recorded_at": 100, "sent_at": 110}, 3 * 3600, ("clock", "time_unknown")),
        ({"recorded_at": 1781091000}, 3 * 3600, ()),
        ({"year": 2026, "week": 24, "day": 2, "hour": 5}, 3 * 3600, ("minute_unknown",)),
    ],
)
def test_queued_message_without_usable_time_has_unknown_hour(fields, delay_s, flags):
    arrival_ms = parse_time_ms("2026-06-10T12:00:00Z")
    resolved = resolve_time_and_position(
        Metadata(**fields), "41", arrival_ms, 10, NEW_YORK, arrival_ms - 1000 * delay_s
    )
    assert resolved.flags == flags


@pytest.mark.parametrize(
    ("time", "calibration_db", "latitude"),
    [("2026-02-28T23:59:59", 120, 1), ("2026-03-01T00:00:00", 121.5, 1), ("2026-05-01T08:00:00", 121.5, 2)],
)
def test_dated_changes_apply_from_their_local_time(time, calibration_db, latitude):
    changes = [
        {"since": "2026-05-01T12:00:00Z", "latitude": 2, "longitude": 2},
        {"since": date(2026, 3, 1), "calibration_db": 121.5},
    ]
    sensor = {"calibration_db": 120, "latitude": 1, "longitude": 1, "changes": changes}
    resolved = resolve_fields(
        settings=Settings(timezone="America/New_York", sensors={"41": sensor}), recorded_at=time
    )
    assert (resolved.calibration_db, resolved.context.latitude) == (calibration_db, latitude)


def test_naive_timestamp_uses_sensor_timezone():
    settings = Settings(timezone="America/New_York", sensors={"41": {"timezone": "Asia/Tokyo"}})
    assert resolve_fields(recorded_at="2026-06-10T07:30:00").recorded_at == parse_time_ms(
        "2026-06-10T11:30:00Z"
    )
    assert resolve_fields(settings=settings, recorded_at="2026-06-10T07:30:00").recorded_at == parse_time_ms(
        "2026-06-09T22:30:00Z"
    )


def test_timezone_precedence_is_sensor_then_offset_then_site():
    settings = Settings(timezone="America/New_York", sensors={"41": {"timezone": "Asia/Tokyo"}})
    from_sensor = resolve_fields(settings=settings, recorded_at="2026-06-10T15:30:00+05:30")
    from_offset = resolve_fields(recorded_at="2026-06-10T15:30:00+05:30")
    from_site = resolve_fields(recorded_at="2026-06-10T10:00:00+00:00")
    assert [(p.timezone, p.context.hour) for p in (from_sensor, from_offset, from_site)] == [
        ("Asia/Tokyo", 19),
        ("+05:30", 15),
        ("America/New_York", 6),
    ]


@pytest.mark.parametrize(
    "fields", [{"recorded_at": "2026-11-01T01:30:00"}, {"year": 2026, "week": 44, "day": 6, "hour": 1}]
)
@pytest.mark.parametrize("hour_utc", ["05", "06"])
def test_arrival_time_disambiguates_repeated_dst_hour(fields, hour_utc):
    resolved = resolve_fields(f"2026-11-01T{hour_utc}:30:10Z", **fields)
    assert resolved.recorded_at == parse_time_ms(f"2026-11-01T{hour_utc}:30:00Z")
    assert (resolved.context, resolved.flags) == (Context(2026, 44, 6, 1), ())


def test_late_naive_timestamp_in_repeated_dst_hour_is_flagged():
    naive = resolve_fields("2026-11-02T12:00:00Z", recorded_at="2026-11-01T01:30:00")
    aware = resolve_fields("2026-11-02T12:00:00Z", recorded_at="2026-11-01T01:30:00-05:00")
    assert (naive.recorded_at, naive.flags) == (parse_time_ms("2026-11-01T05:30:00Z"), ("time_estimated",))
    assert (aware.recorded_at, aware.flags) == (parse_time_ms("2026-11-01T06:30:00Z"), ())


@pytest.mark.parametrize(
    ("local", "context"),
    [("2021-01-01T09:00:00", Context(2020, 53, 4, 9)), ("2024-12-31T09:00:00", Context(2025, 1, 1, 9))],
)
def test_timestamp_and_hour_fields_use_iso_week_around_new_year(local, context):
    from_hour_fields = resolve_fields(
        year=context.year, week=context.week, day=context.day, hour=context.hour
    )
    assert resolve_fields(recorded_at=local).context == from_hour_fields.context == context
    assert from_hour_fields.recorded_at == parse_time_ms(f"{local}-05:00")


def test_hour_fields_accept_calendar_year():
    assert resolve_fields(year=2021, week=53, day=4, hour=9).recorded_at == parse_time_ms(
        "2021-01-01T09:00:00-05:00"
    )
    live = resolve_fields("2024-12-31T18:00:00Z", year=2024, week=1, day=1, hour=9)
    assert live.recorded_at == parse_time_ms("2024-12-31T09:00:00-05:00")


def test_timezone_without_iana_name_resolves_to_offset():
    with files("tzdata.zoneinfo").joinpath("Asia/Kolkata").open("rb") as file:
        settings = Settings(timezone=ZoneInfo.from_file(file, key="myzone"))
    assert resolve_fields(settings=settings).timezone == "+05:30"


def test_timestamp_accepts_leap_second():
    assert resolve_fields(recorded_at="2016-12-31T23:59:60Z").recorded_at == parse_time_ms(
        "2016-12-31T23:59:59Z"
    )


@pytest.mark.parametrize(
    "timestamp",
    [
        0,
        4711,
        -5,
        "1970-01-01T00:03:00Z",
        "2000-01-01T00:00:09",
        "0001-01-01T00:00:00",
        "2026-06-10T13:00:00Z",
        1e300,
        "nan",
    ],
)
def test_unset_or_future_timestamp_falls_back_to_arrival_with_clock_flag(timestamp):
    resolved = resolve_fields(recorded_at=timestamp)
    assert resolved.recorded_at == parse_time_ms("2026-06-10T11:59:50Z")
    assert (resolved.context, resolved.flags) == (Context(), ("clock",))


def test_late_message_keeps_its_timestamp():
    resolved = resolve_fields(recorded_at="2026-06-09T12:00:00Z")
    assert (resolved.recorded_at, resolved.flags) == (parse_time_ms("2026-06-09T12:00:00Z"), ())


def test_missing_timestamp_resolves_to_arrival_minus_duration():
    resolved = resolve_fields()
    assert resolved.recorded_at == parse_time_ms("2026-06-10T11:59:50Z")
    assert (resolved.context, resolved.flags) == (Context(), ("time_estimated",))


@pytest.mark.parametrize(
    ("latitude", "longitude"), [(0, 0), (91, 10), (40, -181), ("nan", 3), ("n/a", "n/a"), (40, None)]
)
def test_invalid_position_falls_back_to_sensor_settings(latitude, longitude):
    settings = Settings(sensors={"41": {"latitude": 40.7, "longitude": -74.0}})
    assert resolve_fields(latitude=latitude, longitude=longitude).context == Context()
    assert resolve_fields(settings=settings, latitude=latitude, longitude=longitude).context == Context(
        latitude=40.7, longitude=-74.0
    )


def test_metadata_position_on_equator_overrides_sensor_settings():
    settings = Settings(sensors={"41": {"latitude": 40.7, "longitude": -74.0}})
    assert resolve_fields(settings=settings, latitude=0, longitude="32.5").context == Context(
        latitude=0, longitude=32.5
    )
