import pytest
from typer.testing import CliRunner

from sensord.cli import app
from sensord.domain.timezones import HOUR_MS
from sensord.settings import Settings
from sensord.store.reader import Reader
from sensord.store.writer import Writer
from tests.support.entries import make_entry, parse_time_ms

NOON_MS = parse_time_ms("2026-06-01T12:00", "Europe/Oslo")


@pytest.mark.parametrize(
    ("options", "answer", "message", "expected_hours"),
    [
        ("--sensor 41", "n", "Sensor '41': all data", [0, 1, 2]),
        ("--sensor 41", "", "Aborted", [0, 1, 2]),
        ("--sensor 41", "y", "Deleted 3 segments", []),
        (
            "--sensor 41 --from 2026-06-01T13:00 --to 2026-06-01T13:30",
            "y",
            "to 2026-06-01T13:30:00+02:00",
            [0, 2],
        ),
        ("--sensor 41 --to 2026-06-01T13:00 --yes", "", "Deleted 1 segment", [1, 2]),
        ("--sensor 41 --from 2026-06-01T13:00 --to 2026-06-01T10:00Z --yes", "", "must be before", [0, 1, 2]),
        ("--sensor 41 --sensor 43 --yes", "", "no sensor '43'", [0, 1, 2]),
    ],
)
def test_delete_asks_first_and_removes_only_the_selection(
    redis_server, options, answer, message, expected_hours
):
    times = [NOON_MS + index * HOUR_MS for index in range(3)]
    with Writer(Settings(redis_url=redis_server.url)) as writer:
        writer.write_outcomes(
            [
                make_entry(time_ms, sensor_id=name, timezone="Europe/Oslo")
                for time_ms in times
                for name in ("41", "42")
            ]
        )
    result = CliRunner().invoke(
        app, ["delete", "--redis-url", redis_server.url, *options.split()], input=answer
    )
    assert message in result.output
    with Reader(redis_server.url) as reader:
        assert [hour.start for hour in reader.hourly("41")] == [times[index] for index in expected_hours]
        assert [entry.recorded_at for entry in reader.entries("41")] == [
            times[index] for index in expected_hours
        ]
        assert [hour.start for hour in reader.hourly("42")] == times
