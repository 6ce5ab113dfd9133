import errno
import os
import time
from pathlib import Path

import pytest

from sensord.ingest.metadata import Metadata, resolve_time_and_position
from sensord.publisher import clock_history, stream_clock
from sensord.publisher import spool as spool_module
from sensord.publisher.client import OutgoingMessage
from sensord.publisher.spool import open_spool
from sensord.settings import Settings
from sensord.util.errors import SensordError

DAY_S, NOW_S = 86400, 1_790_000_000


def make_message(seq):
    return OutgoingMessage(b"audio\n" * 100, {"seq": str(seq), "sensor_id": "café\n"})


def fill_spool(directory, count, max_bytes=1e6):
    with open_spool(directory, max_bytes, DAY_S) as spool:
        for seq in range(count):
            spool.put_message(make_message(seq))
    return spool


def drain_spool(directory):
    messages = []
    with open_spool(directory, 1e6, DAY_S) as spool:
        while oldest := spool.get_oldest():
            messages.append(oldest[1])
            spool.remove_message(oldest[0])
    return messages


def list_segment_files(directory):
    return sorted(directory.glob("*.segment"))


def test_spool_preserves_order_across_restart(tmp_path):
    fill_spool(tmp_path, 12)
    assert drain_spool(tmp_path) == [make_message(seq) for seq in range(12)]
    assert list_segment_files(tmp_path) == []


def test_spool_writes_no_file_without_backlog(tmp_path):
    with open_spool(tmp_path, 1e6, DAY_S) as spool:
        for seq in range(3):
            spool.put_message(make_message(seq))
            assert list_segment_files(tmp_path) == []
            spool.remove_message(spool.get_oldest()[0])


def test_spool_evicts_oldest_at_size_limit(tmp_path):
    assert fill_spool(tmp_path, 10, max_bytes=2000).dropped_count == 7
    assert drain_spool(tmp_path) == [make_message(7), make_message(8), make_message(9)]


def test_spool_drops_expired_segments(tmp_path):
    fill_spool(tmp_path, 2)
    os.utime(list_segment_files(tmp_path)[0], (0, time.time() - 2 * DAY_S))
    assert drain_spool(tmp_path) == [make_message(1)]


def test_spool_age_ignores_wall_clock_jump(tmp_path, monkeypatch):
    with open_spool(tmp_path, 1e6, DAY_S) as spool:
        spool.put_message(make_message(0))
        spool.save_newest()
        monkeypatch.setattr(time, "time", lambda: 4e9)
        assert spool.get_oldest() == (0, make_message(0))


class FakeClock:
    """The wall clock, the modification times of new files, and the kernel's boot id."""

    def __init__(self, monkeypatch, directory):
        self.time_s, self.uptime_s, self.boot_id, self._directory = 0, 0, "first", directory
        monkeypatch.setattr(time, "time", lambda: self.time_s)
        monkeypatch.setattr(stream_clock, "get_uptime_s", lambda: self.uptime_s)
        for module in (clock_history, spool_module):
            monkeypatch.setattr(module, "get_kernel_boot_id", lambda: self.boot_id)

    def spool_live_segment(self, spool):
        self.time_s, self.uptime_s = self.time_s + 10, self.uptime_s + 10
        spool.put_message(OutgoingMessage(b"audio", {"boot_id": "b", "recorded_at": str(self.time_s - 10)}))
        spool.save_newest()
        os.utime(list_segment_files(self._directory)[-1], (0, self.time_s))


@pytest.mark.parametrize("wrong_time_s", [100, NOW_S - 30 * DAY_S], ids=["unset", "last shutdown"])
@pytest.mark.parametrize("reboots", [False, True])
def test_spool_corrects_times_from_before_clock_step(tmp_path, monkeypatch, wrong_time_s, reboots):
    clock = FakeClock(monkeypatch, tmp_path)
    clock.time_s = wrong_time_s
    with open_spool(tmp_path, 1e6, DAY_S) as spool:
        clock.spool_live_segment(spool)
        clock.spool_live_segment(spool)
    clock.time_s = NOW_S
    with open_spool(tmp_path, 1e6, DAY_S) as spool:
        clock.spool_live_segment(spool)
    if reboots:
        clock.boot_id, clock.uptime_s = "second", 0
    assert [float(message.metadata["recorded_at"]) - NOW_S for message in drain_spool(tmp_path)] == [
        -20,
        -10,
        0,
    ]


@pytest.mark.parametrize(("reboots", "flags"), [(False, ("clock",)), (True, ("clock", "time_unknown"))])
def test_spool_lets_daemon_date_segments_of_unset_clock(tmp_path, monkeypatch, reboots, flags):
    clock = FakeClock(monkeypatch, tmp_path)
    with open_spool(tmp_path, 1e6, DAY_S) as spool:
        clock.spool_live_segment(spool)
    clock.time_s, clock.uptime_s, clock.boot_id = 7200, 7200, "second" if reboots else "first"
    (message,) = drain_spool(tmp_path)
    resolved = resolve_time_and_position(Metadata(**message.metadata), "41", NOW_S * 1000, 10, Settings())
    assert (resolved.flags, NOW_S - resolved.recorded_at / 1000) == (flags, 10 if reboots else 7200)


@pytest.mark.parametrize("ages_s", [(NOW_S, NOW_S), (NOW_S, 0), (30 * DAY_S, 30 * DAY_S)])
def test_spool_without_clock_history_keeps_segments_from_before_clock_was_set(tmp_path, ages_s):
    fill_spool(tmp_path, 2)
    (tmp_path / "clock.json").unlink()
    for path, age_s in zip(list_segment_files(tmp_path), ages_s, strict=True):
        os.utime(path, (0, NOW_S - age_s))
    assert drain_spool(tmp_path) == [make_message(0), make_message(1)]


def test_remove_message_ignores_evicted_index(tmp_path):
    with open_spool(tmp_path, 700, DAY_S) as spool:
        spool.put_message(make_message(0))
        index, _ = spool.get_oldest()
        spool.put_message(make_message(1))
        spool.save_newest()
        spool.remove_message(index)
        assert spool.get_oldest()[1] == make_message(1)


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"[1]\naudio"])
def test_spool_skips_corrupt_file(tmp_path, content):
    fill_spool(tmp_path, 2)
    list_segment_files(tmp_path)[0].write_bytes(content)
    assert drain_spool(tmp_path) == [make_message(1)]


def test_spool_evicts_oldest_when_disk_is_full(tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def write_with_two_file_limit(path, data):
        if len(list_segment_files(tmp_path)) >= 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_with_two_file_limit)
    fill_spool(tmp_path, 5)
    assert drain_spool(tmp_path) == [make_message(3), make_message(4)]


def test_open_spool_rejects_second_publisher(tmp_path):
    with (
        open_spool(tmp_path, 1e6, DAY_S),
        pytest.raises(SensordError, match="another publisher"),
        open_spool(tmp_path, 1e6, DAY_S),
    ):
        pass


def test_open_spool_rejects_newer_version_and_keeps_files(tmp_path):
    fill_spool(tmp_path, 1)
    (tmp_path / "version").write_text("2")
    with pytest.raises(SensordError, match="version '2'"), open_spool(tmp_path, 0, 0):
        pass
    assert len(list_segment_files(tmp_path)) == 1
