from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from sensord.audio.recorder_time import read_recorder_time, read_recorder_times
from tests.support.recorders import build_audiomoth_chunk, build_bext_chunk, build_guano_chunk, build_wav
from tests.support.sounds import make_noise

OSLO, NAME_TIME = ZoneInfo("Europe/Oslo"), "2025-01-01T00:00:00"


def write_recording(path, chunk):
    path.write_bytes(build_wav(make_noise(2, 8000), after=chunk))
    return path


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("20260602_023000.WAV", "2026-06-02T02:30:00"),
        ("S4A01234_20260602$023000.wav", "2026-06-02T02:30:00"),
        ("20260602023000-0001.wav", "2026-06-02T02:30:00"),
        ("2026-06-02-birdnet-02:30:00.wav", "2026-06-02T02:30:00"),
        ("Memo 2026-06-02 at 02.30.m4a", "2026-06-02T02:30:00"),
        ("2026-06-02_02h30m15s.flac", "2026-06-02T02:30:15"),
        ("pole_20260602T023000Z.flac", "2026-06-02T02:30:00+00:00"),
        ("2026-06-02T02-30-00-0400.wav", "2026-06-02T02:30:00-04:00"),
        ("20260602T023000+02.wav", "2026-06-02T02:30:00+02:00"),
        ("20260602T023000-01.wav", "2026-06-02T02:30:00"),
        ("20260602_023000-UTC.wav", "2026-06-02T02:30:00+00:00"),
        ("20260602_023000_UTC+2.wav", "2026-06-02T02:30:00+02:00"),
        ("20260602_023000 (GMT-3:30).wav", "2026-06-02T02:30:00-03:30"),
        ("20260602_023000_UTC+530.wav", "2026-06-02T02:30:00+05:30"),
        ("20260602_023000Z-2.wav", "2026-06-02T02:30:00+00:00"),
        ("WhatsApp Audio 2026-06-02 at 10.30.15 PM.ogg", "2026-06-02T22:30:15"),
        ("Recording 2026-06-02 at 2.30.15\u202fpm.m4a", "2026-06-02T14:30:15"),
        ("2026-06-02 12.30 AM.m4a", "2026-06-02T00:30:00"),
        ("2026-06-02 12.30PM.m4a", "2026-06-02T12:30:00"),
        ("20260602_123000_AM.wav", "2026-06-02T12:30:00"),
        ("2026-06-02_1_23.wav", None),
        ("20260602_0001.wav", None),
        ("20261302_023000.wav", None),
        ("20000101_000130.wav", None),
        ("1-100032-A-0.ogg", None),
    ],
)
def test_read_recorder_time_from_name(name, expected):
    time = read_recorder_time(Path(name))
    assert (time and time.isoformat()) == expected


@pytest.mark.parametrize(
    ("chunk", "expected"),
    [
        (build_audiomoth_chunk("02:30:00 02/06/2026 (UTC)"), "2026-06-02T02:30:00+00:00"),
        (build_audiomoth_chunk("02:30:00 02/06/2026 (UTC-3:30)"), "2026-06-02T02:30:00-03:30"),
        (build_audiomoth_chunk("00:01:30 01/01/1970 (UTC)"), NAME_TIME),
        (build_guano_chunk("2026-06-02 02:30:00-4:00"), "2026-06-02T02:30:00-04:00"),
        (build_guano_chunk("2026-06-02T02:30:00.25"), "2026-06-02T02:30:00.250000"),
        (build_guano_chunk("2026-06"), NAME_TIME),
        (build_bext_chunk("2026:06:02", "02.30.00"), "2026-06-02T02:30:00"),
        (build_bext_chunk("2026-06-02", "02:30:00", 9000 * 8000 + 4000), "2026-06-02T02:30:00.500000"),
        (build_bext_chunk("", ""), NAME_TIME),
        (
            build_guano_chunk("2026-06-02T04:00") + build_audiomoth_chunk("02:30:00 02/06/2026 (UTC+2)"),
            "2026-06-02T02:30:00+02:00",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_recorder_time_prefers_valid_header_to_name(tmp_path, chunk, expected):
    assert (
        read_recorder_time(write_recording(tmp_path / "20250101_000000.wav", chunk)).isoformat() == expected
    )


def test_read_recorder_times_orders_repeated_hour(tmp_path):
    paths = [
        write_recording(tmp_path / f"{index}.wav", build_bext_chunk("2025-10-26", f"{time}:00"))
        for index, time in enumerate(["01:50", "02:10", "02:50", "02:10", "02:50", "03:10"])
    ]
    times = [f"{time.astimezone(UTC):%H:%M}" for time in read_recorder_times(paths, lambda: OSLO)]
    assert times == ["23:50", "00:10", "00:50", "01:10", "01:50", "02:10"]


def test_real_recorder_files_agree(shared):
    names = "audiomoth.wav", "guano.wav", "broadcast-wave.wav", "20260602_023000.WAV"
    times = read_recorder_times([shared / "inputs" / name for name in names], lambda: OSLO)
    assert times == [datetime(2026, 6, 2, 0, 30, tzinfo=UTC)] * 4
