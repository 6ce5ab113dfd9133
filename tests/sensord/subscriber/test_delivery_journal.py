from contextlib import closing, contextmanager

import pytest

from sensord.subscriber.delivery_journal import ACKNOWLEDGED, CONFIRMED, SLOT_COUNT, DeliveryJournal


@pytest.fixture
def restart(tmp_path):
    @contextmanager
    def open_journal(session_present=True):
        with closing(DeliveryJournal(tmp_path / "logbook")) as journal:
            journal.start_connection(session_present=session_present)
            yield journal

    return open_journal


def deliver_message(journal, digest, packet_id, dup=False):
    record = journal.claim_redelivery(digest, packet_id, has_dup_flag=dup)
    record = record or journal.create_record(digest, packet_id, 0)
    journal.save_records([record])
    return record


def test_journal_counts_only_in_progress_messages_as_crashes(restart):
    for crash_count in range(3):
        with restart() as journal:
            records = [deliver_message(journal, digest, digest) for digest in (1, 2, 3)]
            assert [record.crash_count for record in records] == [crash_count, 0, 0]
            journal.set_in_progress(records[:2], in_progress=True)
            journal.set_in_progress(records[1:2], in_progress=False)


@pytest.mark.parametrize("dup", [False, True])
def test_journal_matches_redelivery_without_packet_id(restart, dup):
    with restart() as journal:
        first = [deliver_message(journal, digest, 10 + index) for index, digest in enumerate((1, 2, 2, 3))]
        journal.set_state(first[:1], ACKNOWLEDGED)
    with restart() as journal:
        second = [
            deliver_message(journal, digest, index, dup) for index, digest in enumerate((1, 2, 2, 3, 2))
        ]
    assert [record.nonce for record in second[:4]] == [record.nonce for record in first]
    assert len({record.nonce for record in second}) == 5


def test_journal_treats_repeat_of_confirmed_message_as_new_unless_flagged_dup(restart):
    with restart() as journal:
        first = [deliver_message(journal, digest, digest) for digest in (1, 2)]
        journal.set_state(first, CONFIRMED)
    with restart() as journal:
        assert deliver_message(journal, 1, 1).nonce != first[0].nonce
        assert deliver_message(journal, 2, 9, dup=True).nonce == first[1].nonce


def test_journal_tells_equal_payloads_apart_by_packet_id(restart):
    with restart() as journal:
        first = [deliver_message(journal, 7, packet_id) for packet_id in (1, 2, 3)]
        journal.set_state(first[:2], ACKNOWLEDGED)
    with restart() as journal:  # The PUBACK of packet 2 was lost, and packet 4 was never read.
        second = [deliver_message(journal, 7, packet_id, dup=True) for packet_id in (2, 3, 4)]
    assert [record.sequence for record in second] == [2, 3, 4]


def test_journal_expects_no_redelivery_in_new_session(restart):
    with restart() as journal:
        nonce = deliver_message(journal, 1, 1).nonce
    with restart(session_present=False) as journal:
        assert deliver_message(journal, 1, 1).nonce != nonce


def test_journal_keeps_newest_records_when_ring_wraps(restart):
    with restart() as journal:
        journal.set_state(
            [journal.create_record(index + 1, 1, 0) for index in range(SLOT_COUNT - 2)], CONFIRMED
        )
        nonces = [deliver_message(journal, 2**40, 1).nonce for _ in range(4)]
    with restart() as journal:
        assert [deliver_message(journal, 2**40, 1).nonce for _ in range(4)] == nonces


@pytest.mark.parametrize("signature", [b"", b"sensord logbook 1", b"sensord logbook 2"])
def test_journal_resets_corrupt_file(restart, tmp_path, signature):
    (tmp_path / "logbook").write_bytes(signature + b"\xff" * 4_000_000)
    with restart() as journal:
        nonce = deliver_message(journal, 1, 1, dup=True).nonce
    with restart() as journal:
        assert deliver_message(journal, 1, 1, dup=True).nonce == nonce
