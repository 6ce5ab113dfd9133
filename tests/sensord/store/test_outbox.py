import errno
import gzip
import io
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

from sensord.store import outbox as outbox_module
from sensord.store.outbox import Outbox, OutboxFullError
from sensord.util.errors import SensordError
from tests.support.entries import make_entry, make_rejection
from tests.support.outbox_damage import OUTBOX_KINDS, create_outbox_image


def drain_outbox(outbox):
    outcomes = []
    for _ in range(1000):
        outbox.replay_batch(outcomes.extend, 7)
    assert len(outbox) == 0
    return outcomes


def fill_outbox(outbox, stored):
    for _ in range(1000):
        outbox.put_outcomes(batch := [make_entry() for _ in range(10)])
        stored += batch


@contextmanager
def limit_file_size(max_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_outbox_replays_outcomes_in_order_after_reopening(tmp_path):
    outcomes = [make_entry(seq=n, flags=("clipped",), segment_id="é\ud800") for n in range(20)]
    Outbox(tmp_path, 10**6).put_outcomes(outcomes)
    Outbox(tmp_path, 10**6).put_outcomes([rejection := make_rejection(detail=str(list(range(9000))))])
    assert len(outbox := Outbox(tmp_path, 10**6)) == 21
    assert drain_outbox(outbox) == [*outcomes, rejection]
    assert not list((tmp_path / "outbox").iterdir())


def test_outbox_file_is_gzipped_json_lines(tmp_path):
    Outbox(tmp_path, 10**6).put_outcomes([make_entry(), make_rejection()])
    [path] = (tmp_path / "outbox").iterdir()
    assert (path.name, gzip.decompress(path.read_bytes()).count(b"\n")) == ("000000000001-2.v2.jsonl.gz", 2)


def test_outbox_retains_batch_if_write_raises(tmp_path):
    outbox, entries = Outbox(tmp_path, 10**6), [make_entry() for _ in range(12)]
    outbox.put_outcomes(entries[:11])
    with pytest.raises(ZeroDivisionError):
        outbox.replay_batch(lambda _: 1 / 0, 10)
    outbox.put_outcomes(entries[11:])
    assert drain_outbox(outbox) == entries


def test_outbox_rejects_whole_batch_when_full_and_accepts_after_replay(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox_module, "MAX_FILE_BYTES", 1)
    outbox, stored = Outbox(tmp_path, 50_000), []
    with pytest.raises(OutboxFullError, match=r"0.05 MB \(outbox_mb\)"):
        fill_outbox(outbox, stored)
    outbox.replay_batch(list, 10)
    outbox.put_outcomes(extra_batch := [make_entry()])
    assert drain_outbox(outbox) == stored[10:] + extra_batch


def test_outbox_reports_disk_write_error_and_still_drains(tmp_path):
    outbox, stored = Outbox(tmp_path, 10**9), []
    with limit_file_size(50_000):
        with pytest.raises(OutboxFullError, match="cannot be written"):
            fill_outbox(outbox, stored)
        replayed = drain_outbox(outbox)
    assert replayed == stored


@pytest.mark.parametrize("kind", OUTBOX_KINDS)
def test_outbox_opens_and_replays_when_nothing_can_be_written(tmp_path, tmp_path_factory, kind):
    image = create_outbox_image(kind, tmp_path_factory.mktemp("image"))
    (tmp_path / "outbox").mkdir()
    for path, content in image.files.items():
        if not path.name.endswith("-shm"):
            (tmp_path / path).write_bytes(content)
    with limit_file_size(0):
        replayed = drain_outbox(outbox := Outbox(tmp_path, 10**6))
    assert sorted(entry.segment_id for entry in replayed) == sorted(image.rows)
    assert outbox.lost_row_count == 0


@pytest.mark.parametrize("kind", OUTBOX_KINDS)
def test_outbox_replays_every_intact_row_after_seeded_damage(tmp_path, kind):
    image = create_outbox_image(kind, tmp_path)
    for seed in range(40):
        intact_ids = image.write_damaged_copy(state_dir := tmp_path / str(seed), seed)
        outbox = Outbox(state_dir, 10**6)
        replayed_ids = [entry.segment_id for entry in drain_outbox(outbox)]
        assert intact_ids <= set(replayed_ids) <= set(image.rows), seed
        lost_count = len(image.rows) - len(replayed_ids)
        if kind == "v2":
            assert outbox.lost_row_count == lost_count, seed
        elif kind == "v1":  # A database with a damaged structure has no reliable row count.
            assert outbox.lost_row_count or not lost_count, seed


def test_outbox_skips_block_that_disk_cannot_read(tmp_path, monkeypatch):
    class FaultyFile(io.FileIO):
        def read(self, size):
            if self.tell() == 4096:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    Outbox(tmp_path, 10**6).put_outcomes(entries := [make_entry() for _ in range(100)])
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, *_, **__: FaultyFile(path))
        replayed = drain_outbox(outbox := Outbox(tmp_path, 10**6))
    assert (replayed[0], replayed[-1]) == (entries[0], entries[-1])
    assert 0 < outbox.lost_row_count == 100 - len(replayed) < 20


def test_outbox_rejects_newer_format_version(tmp_path):
    (tmp_path / "outbox").mkdir()
    (path := tmp_path / "outbox/000000000001-1.v3.jsonl.gz").touch()
    with pytest.raises(SensordError, match="has version 3"):
        Outbox(tmp_path, 10**6)
    assert path.exists()
