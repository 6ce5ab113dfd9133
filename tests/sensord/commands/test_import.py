import csv
import io
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from typer.testing import CliRunner

from sensord.cli import app
from sensord.settings import Settings
from sensord.store.reader import Reader
from sensord.store.retention import get_configured_periods, read_site_periods, store_site_periods
from tests.support.recorders import build_audiomoth_chunk, build_wav
from tests.support.sounds import make_noise
from tests.support.web import run_web_server

RATE = 8000
START = datetime.now(UTC).replace(hour=0, minute=30, second=0, microsecond=0) - timedelta(days=30)
START_MS = round(START.timestamp() * 1000)


@pytest.fixture
def invoke(redis_server):
    def invoke_command(name, *arguments):
        return CliRunner().invoke(
            app, [name, "--redis-url", redis_server.url, "--sensor", "moth", *map(str, arguments)]
        )

    return invoke_command


@pytest.fixture
def reader(redis_server):
    with Reader(Settings(redis_url=redis_server.url)) as reader:
        yield reader


def write_recording(path, start, samples):
    chunk = build_audiomoth_chunk(f"{start:%H:%M:%S %d/%m/%Y} (UTC)")
    path.write_bytes(build_wav(samples, RATE, before=chunk))
    return path


def test_import_files_duty_cycled_week_at_its_own_times(invoke, redis_server, tmp_path):
    starts = [START + timedelta(hours=6 * index) for index in range(28)]
    for index, start in enumerate(starts):
        write_recording(tmp_path / f"{99 - index}.WAV", start, make_noise(2, RATE, seed=index))
    assert "Imported 28 segments" in invoke("import", tmp_path, "--set", "timezone=Europe/Oslo").output
    expected_ms = [round(start.timestamp() * 1000) for start in starts]
    rows = list(csv.DictReader(io.StringIO(invoke("export", "--out", "-", "--local-time").stdout)))
    assert [int(row["recorded_at"]) for row in rows] == expected_ms
    assert rows[0]["local_time"][:16] == START.astimezone(ZoneInfo("Europe/Oslo")).isoformat()[:16]
    assert {row["flags"] for row in rows} == {"narrowband,imported"}
    with run_web_server(redis_url=redis_server.url) as client:
        query = {"sensor_id": "moth", "from": START_MS - 3_600_000, "to": expected_ms[-1] + 3_600_000}
        hours = client.get("/api/v1/hourly", params=query).json()
    assert [(hour["start"], hour["covered_s"]) for hour in hours] == [
        (ms - 1_800_000, 2) for ms in expected_ms
    ]


def test_import_again_or_under_another_name_adds_nothing(invoke, reader, tmp_path):
    samples = np.r_[make_noise(10, RATE), np.zeros(11 * RATE), make_noise(4, RATE)]  # Silence and a dropout.
    path = write_recording(tmp_path / "a.wav", START, samples)
    assert "Imported 3 segments" in invoke("import", path).output
    expected = list(reader.hourly("moth"))
    for options in ([], ["--seconds", 7]):
        result = invoke("import", path := path.rename(path.with_stem(path.stem + "b")), *options)
        assert (result.exit_code, "Imported 0 segments" in result.output) == (0, True)
    assert (len(list(reader.entries("moth"))), list(reader.hourly("moth"))) == (3, expected)


def test_import_replace_redoes_only_the_times_of_the_files(invoke, reader, tmp_path):
    paths = [
        write_recording(tmp_path / f"{i}.wav", START + timedelta(minutes=i), make_noise(2, RATE))
        for i in range(3)
    ]
    invoke("import", tmp_path, "--set", "sensors.moth.calibration_db=100")
    paths[1].write_bytes(paths[1].read_bytes()[:460])  # An unreadable file must not delete its data.
    result = invoke("import", tmp_path, "--replace", "--set", "sensors.moth.calibration_db=110")
    assert (result.exit_code, "1.wav" in result.output) == (1, True)
    assert [entry.calibration_db for entry in reader.entries("moth")] == [110, 100, 110]
    assert [hour.covered_s for hour in reader.hourly("moth")] == [6]


def test_import_needs_timezone_for_local_times(invoke, reader, tmp_path):
    name = f"{START.astimezone(ZoneInfo('Asia/Kathmandu')):%Y%m%d_%H%M%S}.WAV"
    (tmp_path / name).write_bytes(build_wav(make_noise(1, RATE)))
    assert "pass --timezone" in invoke("import", tmp_path).output
    assert invoke("import", tmp_path, "--timezone", "Asia/Kathmandu").exit_code == 0
    assert [entry.recorded_at for entry in reader.entries("moth")] == [START_MS]


def test_import_reports_files_without_usable_time_and_imports_the_rest(invoke, reader, tmp_path):
    samples = make_noise(1, RATE)
    for name, days in {"good": 0, "future": 60, "old": -500}.items():
        write_recording(tmp_path / f"{name}.wav", START + timedelta(days=days), samples)
    (tmp_path / "memo.wav").write_bytes(build_wav(samples))
    result = invoke("import", tmp_path)
    assert result.exit_code == 1
    assert all(cause in result.output for cause in ("in the future", "raise summary_days", "have no time"))
    assert invoke("import", tmp_path / "memo.wav", "--recorded-at", START_MS + 5000).exit_code == 0
    assert [entry.recorded_at - START_MS for entry in reader.entries("moth")] == [0, 5000]


def test_import_beyond_max_sensors_fails(invoke, reader, tmp_path):
    path = write_recording(tmp_path / "a.wav", START, make_noise(1, RATE))
    assert invoke("import", path, "--set", "max_sensors=1").exit_code == 0
    result = invoke("import", path, "--set", "max_sensors=1", "--sensor", "other")
    assert (result.exit_code, "max_sensors = 1" in result.output) == (1, True)
    assert not list(reader.entries("other"))


def test_import_with_default_settings_uses_site_retention(invoke, reader, tmp_path):
    periods_ms = get_configured_periods(Settings(entry_days=0.5, summary_days=1000, event_days=2))
    store_site_periods(reader.connection, periods_ms)
    path = write_recording(tmp_path / "a.wav", START - timedelta(days=500), make_noise(1, RATE))
    assert "Imported 1 segment" in invoke("import", path).output
    assert read_site_periods(reader.connection) == periods_ms
