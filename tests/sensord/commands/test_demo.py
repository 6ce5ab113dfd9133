import io
import os
import re
import shlex
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from rich.console import Console
from typer.testing import CliRunner

from sensord.cli import app
from sensord.demo.display import format_result, open_display
from sensord.demo.simulation import SENSORS
from sensord.settings import load_settings
from sensord.store.reader import Reader
from tests.support.daemon import SENSORD_COMMAND, make_wav
from tests.support.servers import wait_until


@contextmanager
def start_demo(tmp_path, *arguments):
    (temporary_directory := tmp_path / "scratch").mkdir()
    # The demo's daemon must not read the user's settings.
    env = os.environ | {"TMPDIR": str(temporary_directory), "SENSORD_CONFIG": str(tmp_path / "missing.toml")}
    command = [*SENSORD_COMMAND, "demo", *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env
    ) as demo:
        try:
            yield demo
        finally:
            demo.kill()


def read_until(demo, pattern):
    lines = []
    for line in demo.stdout:
        if match := re.search(pattern, line):
            return match
        lines.append(line)
    pytest.fail(f"no {pattern} in {''.join(lines)}")


def have_exited(processes):
    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_exited, processes))


def test_demo_serves_results_and_dashboard_and_cleans_up(tmp_path):
    with start_demo(tmp_path, "--seconds", 600) as demo:
        address = read_until(demo, r"http://\S+")[0]
        report_arguments = shlex.split(read_until(demo, r"sensord (report .*)")[1])
        result = CliRunner().invoke(app, [*report_arguments, "--out", "-"])
        assert re.search(r"Night limit was exceeded.*estimated to be <b>music", result.stdout, re.DOTALL)
        assert "Simulated data" in result.stdout
        read_until(demo, r"building-site +\d+ dB\(A\) +synthetic jackhammer")
        with build_opener(ProxyHandler({})).open(address, timeout=60) as page:
            assert b"<html" in page.read()
        with Reader(load_settings(Path(report_arguments[2]))) as reader:
            wait_until(lambda: any(alert.rule == "Night limit" for alert in reader.episodes("park")))
            assert reader.list_sensor_ids() == sorted(sensor.id for sensor in SENSORS)
            hours = [hour for hour in reader.hourly("building-site") if hour.simulated]
        assert sum(hour.covered_s for hour in hours) == pytest.approx(7 * 86400, abs=3600)
        assert any("fine.jackhammer" in hour.tags for hour in hours)
        children = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(signal.SIGINT)
        read_until(demo, "Stopped")
        assert demo.wait() == 0
    assert len(children) >= 3
    assert wait_until(lambda: have_exited(children))
    assert not list((tmp_path / "scratch").glob("sensord-*"))


def test_demo_plays_audio_files_and_exits_after_duration(tmp_path):
    (tmp_path / "bad.wav").write_text("not audio")
    (tmp_path / "mine.wav").write_bytes(make_wav(2))
    with start_demo(tmp_path, tmp_path / "bad.wav", tmp_path / "mine.wav", "--seconds", 0.5) as demo:
        output = demo.communicate()[0]
    assert demo.returncode == 0, output
    assert output.count("Skipping bad.wav") == 1
    assert output.count("dBFS  mine.wav") == int(re.search(r"Tagged all (\d+)", output)[1]) > 0


def test_demo_exits_with_model_load_error(tmp_path):
    (tmp_path / "model.zip").write_text("not a model")
    with start_demo(tmp_path, "--model", tmp_path / "model.zip") as demo:
        assert "is not a model file" in demo.communicate()[0]
    assert demo.returncode == 1


def test_display_shows_latest_result_without_interpreting_markup():
    result = {
        "sensor_id": "[bold]41",
        "segment_id": "[/]",
        "recorded_at": 0,
        "laeq": 71.2,
        "coarse": {"dog": 0.3, "engine": 0.4},
        "fine": {"siren": 0.9},
    }
    console = Console(file=io.StringIO(), force_terminal=True, width=120, _environ={})
    with open_display(console) as display_row:
        display_row(format_result(result, {"coarse.dog": 0.2}))
    assert re.search(r"\[bold\]41.*71 dB\(A\).*\[/\].*siren 0.90, dog 0.30 ", console.file.getvalue())


def test_format_result_escapes_control_characters():
    row = format_result({"sensor_id": "a\x1b[2J", "segment_id": "\x07", "recorded_at": 0, "laeq": 50}, {})
    assert "".join(row).isprintable()
