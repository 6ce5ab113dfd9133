"""Version 1 of the state directory's files: `name`, `session.json` and `logbook`, the delivery journal.

Commit 6790f67's classes wrote the fixture, for a client named roof-1. The journal, stored here with gzip,
covers two runs: packet 2 was never processed, packet 3 was in progress at the end of both runs, and
packet 65535 completed once and was then in progress at the end of the second.

fixtures/v2 has version 2 of the journal with one chunk in progress, and version 1 of the chunk spool.
"""

import gzip
import shutil
from contextlib import closing
from dataclasses import astuple
from pathlib import Path

import pytest

from sensord.daemon.state_directory import save_client_id
from sensord.ingest.message import Message
from sensord.settings import Settings
from sensord.subscriber.chunk_spool import ChunkSpool
from sensord.subscriber.delivery_journal import RECEIVED, DeliveryJournal
from sensord.subscriber.session import SessionTracker
from tests.support.daemon import run_daemon

FIXTURE = Path(__file__).parent / "fixtures/v1/state"
FILTERS = ["$share/city/sensors/+/audio"]
EXPECTED_DELIVERIES = {2: ("f3bc5e4c26c7eab7", 0), 3: ("6bbaad1e51d9fcb1", 2), 65535: ("1bb81c0cb672747a", 1)}


@pytest.fixture
def state_dir(tmp_path):
    directory = shutil.copytree(FIXTURE, tmp_path / "state")
    (directory / "logbook").write_bytes(gzip.decompress((FIXTURE / "logbook.gz").read_bytes()))
    return directory


def test_session_reads_v1_record(state_dir):
    record = SessionTracker(Settings(state_dir=state_dir).client_id, state_dir).record
    assert (record.name, record.filters, record.dropped_total) == ("roof-1", FILTERS, 7)


def test_name_and_session_are_written_as_v1_bytes(tmp_path):
    save_client_id(Settings(name="roof-1", state_dir=tmp_path))
    session = SessionTracker("roof-1", tmp_path)
    session.set_filters(FILTERS)
    session.record_dropped_total(7)
    for name in ("name", "session.json"):
        assert (tmp_path / name).read_bytes() == (FIXTURE / name).read_bytes()


def test_journal_reads_v1_nonces_and_crash_counts(state_dir):
    with closing(DeliveryJournal(state_dir / "logbook")) as journal:
        journal.start_connection(session_present=True)
        for packet_id, (nonce, crash_count) in EXPECTED_DELIVERIES.items():
            record = journal.claim_redelivery(1234, packet_id, has_dup_flag=True)
            assert (record.nonce, record.crash_count) == (bytes.fromhex(nonce), crash_count)


def test_daemon_finds_v1_files_by_name(state_dir, broker, redis_server):
    with run_daemon(mqtt_url=broker.url, redis_url=redis_server.url, state_dir=state_dir, group="city"):
        pass
    assert (state_dir / "logbook").read_bytes().startswith(b"sensord logbook 2")
    assert (state_dir / "name").read_text() == "roof-1\n"


def test_journal_and_chunk_spool_read_current_formats(tmp_path):
    for path in (FIXTURE.parents[1] / "v2/state").iterdir():
        (tmp_path / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    with closing(DeliveryJournal(tmp_path / "logbook")) as journal:
        expected = (1, 1234, b"segment1", 1750000001000, 7, 1, RECEIVED, False, True, True, False, True)
        assert (astuple(journal.find_open_record(1)), journal.caught_up_at_ms) == (expected, 1750000000000)
    with closing(ChunkSpool(tmp_path / "chunks.sqlite")) as spool:
        message = Message(
            "sensors/41/audio", b"\1\2", {"seq": "3"}, 1750000001000, b"segment1", 1750000000000
        )
        assert list(spool.iter_chunks()) == [(5, 1, message)]
