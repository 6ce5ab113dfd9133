import csv
import gzip
import io
import itertools
import tracemalloc

import pytest
from redis import Redis
from typer.testing import CliRunner

from sensord.alerts.state_store import AlertStateStore
from sensord.cli import app
from sensord.domain.alert import Alert
from sensord.domain.measurement import ExtendedLevels
from sensord.domain.timezones import DAY_MS, HOUR_MS
from sensord.settings import Settings
from sensord.store import streams
from sensord.store.connection import RedisConnection
from sensord.store.writer import Writer
from tests.support.entries import get_now_ms, make_entry, make_measured_entry, parse_time_ms

MIDNIGHT_MS = parse_time_ms("2026-06-01T00:00", "Europe/Oslo")


@pytest.fixture
def write_outcomes(redis_server):
    with Writer(Settings(redis_url=redis_server.url)) as writer:
        yield writer.write_outcomes


@pytest.fixture
def invoke_export(redis_server):
    return lambda *arguments: CliRunner().invoke(
        app, ["export", "--redis-url", redis_server.url, *map(str, arguments)]
    )


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_export_writes_stream_fields_as_columns(write_outcomes, invoke_export, tmp_path):
    write_outcomes(
        entries := [
            make_entry(calibration_db=120, flags=("clipped", "narrowband")),
            make_entry(sensor_id="é"),
        ]
    )
    assert invoke_export("--out", tmp_path / "a.csv").exit_code == 0
    assert parse_csv((tmp_path / "a.csv").read_text("utf-8")) == [
        entry.to_redis_fields() for entry in entries
    ]


def test_export_leaves_cells_empty_for_tags_of_other_models(write_outcomes, invoke_export):
    write_outcomes(
        [
            make_entry(MIDNIGHT_MS),
            make_entry(MIDNIGHT_MS + HOUR_MS, model="birds@1", tags={"coarse.owl": 0.9}),
        ]
    )
    entries, hours = (
        parse_csv(invoke_export("--out", "-", *options).stdout) for options in ([], ["--hourly"])
    )
    assert [(row["coarse.owl"], row["coarse.engine"]) for row in entries] == [("", "0.100"), ("0.900", "")]
    present = [(row["coarse.owl.present_s"], row["coarse.engine.present_s"]) for row in hours]
    assert present == [("", "0.0"), ("10.0", "")]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-2+3", "-north", "@SUM(A1)", "\t=1", "'=1"])
def test_export_escapes_formulas_in_text_columns_only(write_outcomes, invoke_export, text):
    write_outcomes([make_entry(sensor_id=text, segment_id=text, model=text)])
    for options in ([], ["--hourly"], ["--daily"]):
        assert parse_csv(invoke_export("--out", "-", *options).stdout)[0]["sensor_id"] == f"'{text}"
    [row] = parse_csv(invoke_export("--out", "-").stdout)
    assert (row["segment_id"], row["model"], row["laeq_dbfs"]) == (f"'{text}", f"'{text}", "-50.0")


@pytest.mark.parametrize(
    ("start", "end", "hours"),
    [
        ("2026-06-01", "2026-06-01", list(range(24))),
        ("20260601", "20260601", list(range(24))),
        ("2026-06-01 22:00", "2026-06-02T01:00", [22, 23, 24]),
        ("2026-06-01T00:00Z", "2026-06-01T04:00+02:00", [2, 3]),
        (MIDNIGHT_MS // 1000, MIDNIGHT_MS + HOUR_MS, [0]),
    ],
)
def test_export_range_filters_by_recording_time_and_defaults_to_local(
    write_outcomes, invoke_export, start, end, hours
):
    times = range(MIDNIGHT_MS - 3 * HOUR_MS, MIDNIGHT_MS + 27 * HOUR_MS, HOUR_MS)
    write_outcomes(
        [
            make_entry(time_ms, sensor_id=sensor_id, timezone="Europe/Oslo")
            for time_ms in times
            for sensor_id in "ab"
        ]
    )
    for options, column in (("--local-time", "recorded_at"), ("--hourly", "start")):
        rows = parse_csv(
            invoke_export("--out", "-", "--sensor", "a", "--from", start, "--to", end, options).stdout
        )
        assert [(int(row[column]) - MIDNIGHT_MS) // HOUR_MS for row in rows] == hours
        assert rows[0]["local_time"] == f"2026-06-01T{hours[0]:02}:00:00+02:00"


def test_export_daily_includes_whole_night(write_outcomes, invoke_export):
    times = range(MIDNIGHT_MS, MIDNIGHT_MS + 3 * DAY_MS, HOUR_MS)
    write_outcomes(
        [
            make_entry(time_ms, duration=3600.0, calibration_db=110, timezone="Europe/Oslo")
            for time_ms in times
        ]
    )
    [day] = parse_csv(
        invoke_export("--out", "-", "--daily", "--from", "2026-06-01", "--to", "2026-06-01").stdout
    )
    assert (day["date"], day["timezone"], day["lden"], day["coverage"]) == (
        "2026-06-01",
        "Europe/Oslo",
        "66.4",
        "1.0",
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--from", "01/02/2026"], "is not a time"),
        (["--from", "2026"], "is not a time"),
        (["--from", "2026-06-03", "--to", "2026-06-01"], "must be before"),
        (["--sensor", "nobody"], "no sensor 'nobody'"),
        (["--hourly", "--daily"], "not both"),
        (["--archive", "directory"], "takes no --out"),
    ],
)
def test_export_reports_invalid_options_without_modifying_output(invoke_export, tmp_path, arguments, cause):
    (tmp_path / "a.csv").write_text("earlier")
    result = invoke_export("--out", tmp_path / "a.csv", *arguments)
    assert (result.exit_code, cause in result.stderr, (tmp_path / "a.csv").read_text()) == (
        1,
        True,
        "earlier",
    )


def test_export_memory_is_independent_of_entry_count(write_outcomes, invoke_export, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "ROWS_PER_PAGE", 50)
    peaks = []
    for entry_count in (100, 100, 2000):
        write_outcomes([make_entry(MIDNIGHT_MS) for _ in range(entry_count)])
        tracemalloc.start()
        assert invoke_export("--out", tmp_path / "a.csv", "--from", "2026-06-01").exit_code == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 500_000


def test_archive_writes_missing_days_partitioned_by_day_of_writing(
    write_outcomes, invoke_export, redis_server, tmp_path
):
    write_outcomes([make_entry(sensor_id="today")])
    today = get_now_ms() // DAY_MS
    with Redis.from_url(redis_server.url) as client:
        client.zadd("sensord:sensors", {"41": get_now_ms()})
        for day, offset_ms, name in (
            (today - 2, 0, "first"),
            (today - 2, DAY_MS - 1, "last"),
            (today - 1, 0, "late"),
        ):
            entry = make_entry((today - 2) * DAY_MS, segment_id=name)
            client.xadd("sensord:{41}:tags", entry.to_redis_fields(), id=f"{day * DAY_MS + offset_ms}-5")
    assert invoke_export("--archive", tmp_path / "days").exit_code == 0
    files = sorted((tmp_path / "days").iterdir())
    segment_ids = [
        [row["segment_id"] for row in parse_csv(gzip.decompress(file.read_bytes()).decode())]
        for file in files
    ]
    assert segment_ids == [["first", "last"], ["late"]]
    assert invoke_export("--archive", tmp_path / "days").output == ""


def test_export_events_quarters_and_totals(write_outcomes, invoke_export):
    write_outcomes(
        [
            make_measured_entry(MIDNIGHT_MS, [-60.0] * 8 + [-40.0] * 12, [(4, 10)], timezone="Europe/Oslo"),
            make_measured_entry(
                MIDNIGHT_MS + HOUR_MS, [-20.0] * 20, [(0, 1)], tag="coarse.wind", timezone="Europe/Oslo"
            ),
        ]
    )

    def export_columns(options, *columns):
        rows = parse_csv(invoke_export("--out", "-", *options.split()).stdout)
        return [" ".join(row[column] for column in columns) for row in rows]

    assert export_columns("--events --local-time", "tag", "local_time", "laeq", "sel", "conditions") == [
        "fine.jackhammer 2026-06-01T00:00:04+02:00 80.0 87.78 ",
        "coarse.wind 2026-06-01T01:00:00+02:00 100.0 100.0 wind",
    ]
    for options in ("--tag fine.jackhammer", "--exclude wind", "--to 2026-06-01T01:00"):
        assert export_columns(f"--events {options}", "started_at") == [str(MIDNIGHT_MS + 4000)]
    assert export_columns("--interval 15min --exclude wind,rain", "local_time", "laeq", "excluded_s") == [
        "2026-06-01T00:00:00+02:00 77.81 0.0",
        "2026-06-01T01:00:00+02:00  10.0",
    ]
    assert export_columns("--hourly --total", "covered_s", "wind_s", "lamax") == ["20.0 10.0 101.0"]
    options = "--daily --total --from 2026-05-30 --to 2026-06-02 --exclude wind"
    assert export_columns(options, "date", "end", "lden", "excluded_s") == [
        f"2026-05-30 {MIDNIGHT_MS + 2 * DAY_MS + 7 * HOUR_MS}  10.0"
    ]


def test_export_keeps_each_hours_offset_after_sensor_changes_it(write_outcomes, invoke_export):
    start_ms = parse_time_ms("2026-10-10T22:00", "America/New_York")
    write_outcomes(
        [make_entry(start_ms, timezone="-04:00"), make_entry(start_ms + 30 * DAY_MS, timezone="-05:00")]
    )
    for options in (["--local-time"], ["--hourly"], ["--interval", "15min"]):
        result = invoke_export(
            "--out", "-", "--from", "2026-10-10T22:00", "--to", "2026-10-10T23:00", *options
        )
        assert [row["local_time"] for row in parse_csv(result.stdout)] == ["2026-10-10T22:00:00-04:00"]
    assert [row["timezone"] for row in parse_csv(invoke_export("--out", "-", "--daily").stdout)] == [
        "UTC-04:00",
        "UTC-05:00",
    ]


def test_export_adds_extended_columns_only_for_sensors_that_have_them(write_outcomes, invoke_export):
    extended = ExtendedLevels(-40.0, -25.5, (-60.0, -50.0))
    write_outcomes(
        [make_entry(MIDNIGHT_MS, calibration_db=120, extended=extended), make_entry(sensor_id="42")]
    )
    entry, hour = (
        parse_csv(invoke_export("--out", "-", *options).stdout)[0] for options in ([], ["--hourly"])
    )
    assert (entry["lceq"], entry["lcpeak"], entry["third_octaves"]) == ("80.0", "94.5", "60.0,70.0")
    assert (hour["lcpeak"], hour["lzeq_31_5hz"], hour["lzeq_25hz_dbfs"], hour["lzeq_40hz"]) == (
        "94.5",
        "70.0",
        "-60.0",
        "",
    )
    assert "lceq" not in invoke_export("--out", "-", "--sensor", "42").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--events --alerts", "not both"),
        ("--interval 5min", "15min"),
        ("--exclude wind", "--exclude requires"),
        ("--hourly --exclude snow", "cannot exclude 'snow'"),
        ("--events --tag dog", "no stored model has the tag 'dog'"),
        ("--events --total", "--total requires"),
    ],
)
def test_export_rejects_invalid_combination(invoke_export, options, message):
    result = invoke_export("--out", "-", *options.split())
    assert result.exit_code != 0
    assert message in result.stderr


def test_archive_includes_retired_sensor_and_marks_partly_expired_day(
    write_outcomes, invoke_export, redis_server, tmp_path
):
    today_ms = get_now_ms() // DAY_MS * DAY_MS
    write_outcomes([make_entry(sensor_id="models")])
    with Redis.from_url(redis_server.url) as client:
        for age_days, key in itertools.product((2, 0), ("sensord:{41}:tags", "sensord:{%7Bretired}:tags")):
            client.xadd(key, make_entry().to_redis_fields(), f"{today_ms - age_days * DAY_MS - 1}-0")
    assert "may have expired" in invoke_export("--archive", tmp_path).stderr
    files = sorted(tmp_path.glob("entries-*"))
    assert [file.suffixes for file in files] == [[".partial", ".csv", ".gz"], [".csv", ".gz"]]
    assert [len(parse_csv(gzip.decompress(file.read_bytes()).decode())) for file in files] == [2, 2]
    assert invoke_export("--archive", tmp_path).stderr == ""


def test_export_alerts_writes_episodes_in_range_with_text_escaped(
    write_outcomes, invoke_export, redis_server
):
    write_outcomes([make_entry(MIDNIGHT_MS, timezone="Europe/Oslo")])
    values = {"state": "closed", "rule": "=1+1", "sensor_id": "41", "message": "@cmd"}
    with RedisConnection(Settings(redis_url=redis_server.url)) as connection:
        store = AlertStateStore(connection)
        store.initialize_history()
        store.append_alerts(
            [Alert(episode=str(i), started_at=MIDNIGHT_MS + i * DAY_MS, **values) for i in (2, 1, 0)]
        )
    rows = parse_csv(invoke_export("--out", "-", "--alerts", "--local-time", "--to", "2026-06-02").stdout)
    assert [(row["local_time"], row["rule"], row["message"]) for row in rows] == [
        (f"2026-06-0{day}T00:00:00+02:00", "'=1+1", "'@cmd") for day in (1, 2)
    ]
