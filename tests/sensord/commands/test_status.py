import json

import pytest
from typer.testing import CliRunner

from sensord.cli import app
from sensord.settings import Settings
from sensord.store.writer import Writer
from tests.support.entries import get_now_ms, make_entry, make_rejection


@pytest.fixture
def invoke_status(redis_server):
    return lambda *arguments: CliRunner().invoke(app, ["status", "--redis-url", redis_server.url, *arguments])


def write_outcomes(server, *outcomes):
    with Writer(Settings(redis_url=server.url)) as writer:
        writer.write_outcomes(outcomes)


def test_status_reports_state_of_each_sensor(invoke_status, redis_server):
    now_ms = get_now_ms()
    write_outcomes(
        redis_server,
        make_entry(now_ms - 90_000, sensor_id="a", seq=1),
        make_entry(
            now_ms - 40_000, received_at=now_ms, sensor_id="a", seq=4, jackhammer=0.35, flags=("clipped",)
        ),
        make_entry(sensor_id="b", received_at=now_ms - 7_200_000),
        make_entry(sensor_id="c", flags=("silent",)),
        make_rejection(sensor_id="d"),
    )
    configured_only = ("--set", "sensors.e.calibration_db=120")
    sensors = [json.loads(line) for line in invoke_status("--json", *configured_only).stdout.splitlines()]
    assert [sensor["state"] for sensor in sensors] == [
        "clipped",
        "quiet",
        "silent",
        "rejected",
        "never heard",
    ]
    assert [sensors[0][name] for name in ("lag_s", "missing", "flags")] == [30, 2, "clipped"]
    lines = [" ".join(line.split()) for line in invoke_status(*configured_only).stdout.splitlines()]
    assert lines[1].endswith("ago 30 s 2 - -50.0 dBFS clipped jackhammer")
    assert lines[2].startswith("b quiet 2 h ago")
    assert (lines[4], lines[-1]) == ("d rejected - - - 1 (corrupt) - - -", "0 of 5 sensors ok")
    assert (invoke_status().exit_code, invoke_status("--check").exit_code) == (0, 1)


@pytest.mark.parametrize(("last_seq", "state", "exit_code"), [(2, "ok", 0), (4, "losing_segments", 1)])
def test_status_check_fails_for_sensor_that_loses_segments(
    invoke_status, redis_server, last_seq, state, exit_code
):
    write_outcomes(redis_server, *(make_entry(seq=seq, boot_id="a") for seq in (1, last_seq)))
    result = invoke_status("--check", "--json")
    assert (json.loads(result.stdout)["state"], result.exit_code) == (state, exit_code)


def test_status_escapes_markup_and_control_characters_in_ids(invoke_status, redis_server):
    write_outcomes(redis_server, make_entry(sensor_id="[bold]Café"), make_entry(sensor_id="a\x1b[2J\nb"))
    result = invoke_status("--check")
    assert (result.exit_code, "[bold]Café" in result.stdout, r"'a\x1b[2J\nb'" in result.stdout) == (
        0,
        True,
        True,
    )


def test_status_reports_empty_and_unreachable_redis(invoke_status, redis_server):
    assert "No sensor data" in invoke_status().stdout
    redis_server.stop()
    result = invoke_status()
    assert (result.exit_code, "cannot be reached" in result.stderr) == (1, True)
