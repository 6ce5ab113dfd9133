import csv
import io
import json
from contextlib import chdir

import numpy as np
import pytest
from typer.testing import CliRunner

from sensord import synth
from sensord.cli import app
from sensord.domain.taxonomy import SONYC
from tests.support.sounds import encode_audio, make_noise


def invoke_tag(*arguments):
    return CliRunner().invoke(app, ["tag", *map(str, arguments)])


def test_tag_directory_prints_one_json_line_per_segment_in_order(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "a.WAV").write_bytes(encode_audio(make_noise()))
    (tmp_path / "deep/long.flac").write_bytes(encode_audio(make_noise(125, 8_000), 8_000, "FLAC"))
    (tmp_path / "._a.wav").write_bytes(b"a resource fork")
    (tmp_path / "notes.txt").write_text("not audio")
    result = invoke_tag(tmp_path, "--json")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.exit_code == 0
    assert [line["start"] for line in lines] == [0, *range(0, 125, 10)]
    assert (lines[0]["file"], lines[-1]["duration"], lines[-1]["flags"]) == (
        str(tmp_path / "a.WAV"),
        5,
        "narrowband",
    )
    assert list(lines[0]["coarse"]) == [*SONYC.coarse.values(), "wind", "rain", "bird", "aircraft", "bell"]
    assert {"jackhammer", "chainsaw", "car-horn", "siren"} <= lines[0]["fine"].keys()


def test_tag_seconds_splits_short_file_with_clock_times(tmp_path):
    (tmp_path / "=20251026_025958.wav").write_bytes(encode_audio(make_noise(5)))
    arguments = "--seconds", 2, "--timezone", "Europe/Oslo"
    with chdir(tmp_path):
        rows = list(csv.DictReader(io.StringIO(invoke_tag(".", *arguments, "--format", "csv").stdout)))
    assert [(row["start"], row["duration"], row["time"][11:]) for row in rows] == [
        ("0.0", "2.0", "02:59:58.000+02:00"),
        ("2.0", "2.0", "02:00:00.000+01:00"),
        ("4.0", "1.0", "02:00:02.000+01:00"),
    ]
    assert rows[0]["file"] == "'=20251026_025958.wav"
    assert 0 <= float(rows[0]["coarse.engine"]) <= 1
    assert "2025-10-26T02:59:58 " in invoke_tag(tmp_path).stdout


@pytest.fixture
def alarm_directory(tmp_path):
    """Two files of 20 s, each with a car alarm from 7 to 13 s, across the edge of two segments."""
    rng = np.random.default_rng(3)
    samples = synth.GENERATORS["street_bed"](rng, 20, 16_000) / 20
    samples[7 * 16_000 : 13 * 16_000] += synth.GENERATORS["car_alarm"](rng, 6, 16_000) / 5
    for name in ("a.wav", "b.wav"):
        (tmp_path / name).write_bytes(encode_audio(samples, 16_000))
    return tmp_path


def test_tag_raven_and_audacity_join_events_across_segments(alarm_directory):
    table = invoke_tag(alarm_directory, "--seconds", 10, "--format", "raven").stdout
    rows = list(csv.DictReader(io.StringIO(table), delimiter="\t"))
    assert [int(row["Selection"]) for row in rows] == list(range(1, len(rows) + 1))
    first, second = (row for row in rows if row["Tag"] == "coarse.alert-signal")
    assert float(first["Begin Time (s)"]) <= 8 < 12 <= float(first["End Time (s)"])
    assert float(second["Begin Time (s)"]) == 20 + float(second["File Offset (s)"])
    assert (second["Begin Path"], second["High Freq (Hz)"]) == (str(alarm_directory / "b.wav"), "8000")
    labels = invoke_tag(alarm_directory, "--seconds", 10, "--format", "audacity").stdout.splitlines()
    assert [(float(start), float(end), tag) for start, end, tag, _ in map(str.split, labels)] == [
        (float(row["Begin Time (s)"]), float(row["End Time (s)"]), row["Tag"]) for row in rows
    ]


def test_tag_reports_invalid_file_and_continues(tmp_path):
    (tmp_path / "bad.wav").write_bytes(b"")
    (tmp_path / "[red]quiet.wav").write_bytes(encode_audio(0 * make_noise()))
    result = invoke_tag(tmp_path)
    assert result.exit_code == 1
    assert "bad.wav: there is no audio" in result.stderr
    assert "[red]quiet.wav" in result.stdout
    assert "(silent)" in result.stdout


def test_tag_rejects_missing_path_and_directory_without_audio(tmp_path):
    assert "does not exist" in invoke_tag(tmp_path / "nowhere").stderr
    assert "contains no audio files" in invoke_tag(tmp_path).stderr
