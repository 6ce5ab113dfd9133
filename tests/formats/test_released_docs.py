"""The Python examples in the documentation of commit 6790f67 run unchanged.

In fixtures/v1/docs/, tagger.py.txt is a verbatim copy of the `python` code block on that commit's
model file page, and reader.py.txt of the one on its Redis page. It has no other Python code blocks.
"""

import os
import runpy
from contextlib import closing
from datetime import UTC, date, datetime
from pathlib import Path

import pytest

from sensord.settings import Settings, load_settings
from sensord.store.connection import StoreUnavailable
from sensord.store.daily import Periods
from sensord.store.reader import Reader
from sensord.store.writer import Writer
from tests.support.entries import get_now_ms, make_entry
from tests.support.sounds import encode_audio, make_noise

EXAMPLE_DIRECTORY = Path(__file__).parent / "fixtures/v1/docs"
DOCUMENTED_REDIS_URL = "redis://127.0.0.1:6379/0"
DAY_MS = 86_400_000


@pytest.fixture
def recent_entry(redis_server, monkeypatch):
    """Store one recent and one older entry, export SENSORD_REDIS_URL, and return the recent entry."""
    entry = make_entry(level=-50.0, calibration_db=120.0, jackhammer=0.9)
    with Writer(Settings(redis_url=redis_server.url)) as writer:
        writer.write_outcomes([make_entry(get_now_ms() - 2 * DAY_MS), entry])
    monkeypatch.setenv("SENSORD_REDIS_URL", redis_server.url)
    return entry


def test_tagger_example_prints_probability_and_present_tags(tmp_path, monkeypatch, capsys):
    (tmp_path / "clip.wav").write_bytes(encode_audio(make_noise(seconds=2)))
    monkeypatch.chdir(tmp_path)

    variables = runpy.run_path(str(EXAMPLE_DIRECTORY / "tagger.py.txt"))

    tags = variables["tags"]
    assert 0 <= tags["coarse.engine"] <= 1
    assert set(variables["tagger"].present(tags)) <= tags.keys()
    assert capsys.readouterr().out.startswith(f"{tags['coarse.engine']} ")


def test_reader_example_prints_entries_and_daily_levels(recent_entry, monkeypatch, capsys):
    initialize_reader = Reader.__init__

    # The example hard-codes the default port, where an unrelated Redis may be listening.
    def initialize_with_test_url(reader, source):
        assert source == DOCUMENTED_REDIS_URL
        initialize_reader(reader, os.environ["SENSORD_REDIS_URL"])

    monkeypatch.setattr(Reader, "__init__", initialize_with_test_url)

    variables = runpy.run_path(str(EXAMPLE_DIRECTORY / "reader.py.txt"))

    entry_line, *day_lines = capsys.readouterr().out.splitlines()
    assert entry_line.startswith(f"{recent_entry.recorded_at} 70.0 ")
    assert "fine.jackhammer" in entry_line
    assert day_lines
    assert variables["day"].coverage > 0


def test_reader_supports_documented_methods(recent_entry, redis_server, tmp_path):
    (tmp_path / "sensord.toml").write_text('timezone = "UTC"\n')
    settings = load_settings(tmp_path / "sensord.toml")
    assert settings.redis_url == redis_server.url
    start, end = get_now_ms() - DAY_MS, get_now_ms()

    with Reader(settings) as reader:
        assert [state.sensor_id for state in reader.overview()] == ["41"]
        assert reader.sensor("41").latest.recorded_at == recent_entry.recorded_at
        assert reader.latest("41").laeq == 70.0
        assert len(list(reader.entries("41", start=start, end=end))) == 1
        assert next(reader.hourly("41", start=start, end=end)).segments == 1
        assert reader.ledger("41", start=start, end=end).sources()
        assert reader.series("41", start=start, end=end, step_s=3600)
        first, last = date(2026, 1, 1), datetime.now(UTC).date()
        assert len(reader.daily("41", first, last, Periods(day=6, evening=18, night=22))) >= 2
        assert reader.alerts() == reader.open_alerts() == reader.rejections() == []
        with closing(reader.live()) as live_entries:
            assert next(live_entries) is None


def test_reader_raises_store_unavailable_while_redis_is_down(redis_server):
    redis_server.stop()
    with Reader(redis_server.url) as reader, pytest.raises(StoreUnavailable):
        reader.latest("41")
