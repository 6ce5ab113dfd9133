"""Records each QoS 1 message until the broker has processed its PUBACK, to recognize a redelivery.

A redelivery is matched by content, because some brokers preserve neither the packet id nor the DUP flag.
It then keeps its nonce, for deduplication, and its crash count, which identifies a poison message.
Writes are not fsynced: they survive a process crash, but may not survive a power failure.
"""

import os
import struct
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import numpy as np

# Format version 2: this signature, `caught_up_at_ms`, and a ring of records at `sequence % SLOT_COUNT`.
SIGNATURE, V1_SIGNATURE = b"sensord logbook 2", b"sensord logbook 1"
HEADER_FORMAT, RECORD_FORMAT = struct.Struct("<17sq"), struct.Struct("<QQ8sqHBB5?")
SLOT_DTYPE = np.dtype({
    "names": ["sequence", "digest", "nonce", "state", "is_stored"],
    "formats": ["<u8", "<u8", "<u8", "u1", "?"],
    "offsets": [0, 8, 16, 35, 39],
    "itemsize": RECORD_FORMAT.size,
})  # fmt: skip
SLOT_COUNT, MAX_SEQUENCE = 2**16, 2**48
V1_SLOT_FORMAT = struct.Struct("8sBB")  # Nonce, crash count and in-progress flag, for each packet id.
V1_DIGEST = 0  # Version 1 stored no digest, so its records match by packet id and DUP alone.

# A record's states. CONFIRMED means that the broker has processed the PUBACK, or that the slot is unused.
CONFIRMED, RECEIVED, ACKNOWLEDGED = range(3)


@dataclass(slots=True, eq=False)
class JournalRecord:
    """One message. Pass it to `save_records` after a change."""

    sequence: int
    digest: int
    nonce: bytes  # The chunks of one joined segment share it.
    received_at_ms: int
    packet_id: int
    crash_count: int = 0
    state: int = RECEIVED
    in_progress: bool = False
    is_live: bool = False  # Whether `received_at_ms` is close to the publication time.
    is_last_chunk: bool = False
    is_stored: bool = False  # Whether every chunk with this nonce is durable.
    is_spooled: bool = False  # Whether this chunk is on disk, or a duplicate: it needs only its PUBACK.

    def count_crash(self) -> None:
        """At startup, increment `crash_count` if the previous process left `in_progress` set."""
        self.crash_count, self.in_progress = min(self.crash_count + self.in_progress, 255), False


class DeliveryJournal:
    """A ring of records, written through to a file. If the disk is full, only persistence is lost.

    Workers call only `set_in_progress`. The network thread calls the other methods.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._lock = threading.Lock()
        self._ring = bytearray(SLOT_COUNT * RECORD_FORMAT.size)
        self._slots = np.frombuffer(self._ring, SLOT_DTYPE)
        self.caught_up_at_ms = 0
        data = os.read(self._descriptor, file_size := HEADER_FORMAT.size + len(self._ring))
        if data.startswith(SIGNATURE) and len(data) == file_size:
            self.caught_up_at_ms = HEADER_FORMAT.unpack_from(data)[1]
            self._ring[:] = data[HEADER_FORMAT.size :]
            sequences = self._slots["sequence"]
            is_corrupt = (sequences % SLOT_COUNT != np.arange(SLOT_COUNT)) | (sequences > MAX_SEQUENCE)
            self._slots[is_corrupt] = 0
            open_indices = np.flatnonzero(self._slots["state"]).tolist()
            records = sorted(map(self._read_record, open_indices), key=attrgetter("sequence"))
        else:
            records = list(_read_v1_records(data))
        self._open_records = {record.sequence: record for record in records}  # Those not CONFIRMED.
        self._last_sequence = max([int(self._slots["sequence"].max()), *self._open_records])
        for record in records:
            record.count_crash()
            self._pack_record(record)
        self._write_bytes(HEADER_FORMAT.pack(SIGNATURE, self.caught_up_at_ms) + self._ring, 0)

        # The candidates are the open records of earlier connections, which the broker may deliver again.
        self._candidates: set[JournalRecord] = set()
        self._candidates_by_digest: dict[int, deque[JournalRecord]] = {}
        self._candidates_by_packet_id: dict[tuple[int, int], JournalRecord] = {}
        self._stored_nonces: set[int] = set()
        self._connection_sequence = self._last_sequence

    def close(self) -> None:
        os.close(self._descriptor)

    @property
    def expects_redelivery(self) -> bool:
        """Whether the broker may still deliver a message of an earlier connection."""
        return bool(self._candidates)

    def start_connection(self, *, session_present: bool) -> None:
        """Make every open record a candidate for redelivery."""
        self._candidates, self._connection_sequence = set(self._open_records.values()), self._last_sequence
        self._candidates_by_digest, self._candidates_by_packet_id = defaultdict(deque), {}
        digests, counts = np.unique(self._slots["digest"], return_counts=True)
        repeated_digests = set(digests[counts > 1].tolist())
        for record in self._open_records.values():
            self._candidates_by_packet_id[record.digest, record.packet_id] = record
            # After a PUBACK, equal bytes from a sensor that repeats itself are more probably a new message.
            if record.state != ACKNOWLEDGED or record.digest not in repeated_digests:
                self._candidates_by_digest[record.digest].append(record)
        self._stored_nonces = set(self._slots["nonce"][self._slots["is_stored"]].tolist())
        if not session_present:
            self.retire_candidates()

    def retire_candidates(self) -> None:
        """Stop expecting redeliveries, so that the same bytes count as a new message from now on."""
        self.set_state(self._candidates, CONFIRMED)
        self._candidates, self._candidates_by_digest, self._candidates_by_packet_id = set(), {}, {}

    def claim_redelivery(self, digest: int, packet_id: int, *, has_dup_flag: bool) -> JournalRecord | None:
        """Return the record of the message's earlier delivery, if it had one."""
        record = None
        if has_dup_flag:  # Where a broker preserves them, the flag and id tell equal payloads apart.
            by_packet_id = self._candidates_by_packet_id
            record = by_packet_id.get((digest, packet_id)) or by_packet_id.get((V1_DIGEST, packet_id))
        candidates = self._candidates_by_digest.get(digest)
        while record not in self._candidates and candidates:
            record = candidates.popleft()
        if record in self._candidates:
            self._candidates.remove(record)
        elif not (has_dup_flag and (record := self._find_confirmed_record(digest))):
            return None
        assert record
        record.digest, record.packet_id, record.state = digest, packet_id, RECEIVED
        self._open_records[record.sequence] = record
        return record

    def create_record(self, digest: int, packet_id: int, received_at_ms: int) -> JournalRecord:
        """Return an unsaved record with a new nonce."""
        self._last_sequence = sequence = self._last_sequence + 1
        self._open_records[sequence] = JournalRecord(
            sequence, digest, os.urandom(8), received_at_ms, packet_id
        )
        return self._open_records[sequence]

    def claim_spool_record(self, segment_key: int) -> JournalRecord:
        """Return the record that counts the crashes of a segment recovered from the spool. Call at startup.

        Its digest is `segment_key`. It is CONFIRMED, because the broker does not redeliver it.
        """
        indices = np.flatnonzero(self._slots["digest"] == segment_key)
        record = self._read_record(indices[0]) if len(indices) else self.create_record(segment_key, 0, 0)
        record.count_crash()
        self.set_state([record], CONFIRMED)
        return record

    def save_records(self, records: Iterable[JournalRecord]) -> None:
        """Write the records with one system call."""
        with self._lock:
            min_sequence = self._last_sequence - SLOT_COUNT
            if offsets := [self._pack_record(record) for record in records if record.sequence > min_sequence]:
                start, end = min(offsets), max(offsets) + RECORD_FORMAT.size
                self._write_bytes(self._ring[start:end], HEADER_FORMAT.size + start)

    def set_state(self, records: Collection[JournalRecord], state: int) -> None:
        """Save the records with a new state."""
        for record in records:
            record.state = state
            if state == CONFIRMED:
                self._open_records.pop(record.sequence, None)
        self.save_records(records)

    def set_in_progress(self, records: Collection[JournalRecord], in_progress: bool) -> None:
        """Record that processing starts or ends. A flag that is still set at startup counts as a crash."""
        for record in records:
            record.in_progress, record.crash_count = in_progress, record.crash_count if in_progress else 0
        self.save_records(records)

    def mark_spooled(self, records: Collection[JournalRecord]) -> None:
        """Record that a redelivery of these chunks is not to be joined."""
        for record in records:
            record.is_spooled = True
        self.save_records(records)

    def mark_segment_stored(self, last_chunk: JournalRecord) -> None:
        """Record that the joined segment that ends with `last_chunk` is durable."""
        last_chunk.is_stored = True
        self.save_records([last_chunk])
        if self._candidates:
            self._stored_nonces.add(int.from_bytes(last_chunk.nonce, "little"))

    def is_segment_stored(self, chunk: JournalRecord) -> bool:
        """Return whether a redelivered chunk belongs to a joined segment that is durable."""
        return int.from_bytes(chunk.nonce, "little") in self._stored_nonces

    def find_open_record(self, sequence: int) -> JournalRecord | None:
        return self._open_records.get(sequence)

    def save_caught_up_time(self, time_ms: int) -> None:
        """Persist the last time at which the broker had no backlog."""
        self.caught_up_at_ms = time_ms
        self._write_bytes(HEADER_FORMAT.pack(SIGNATURE, time_ms), 0)

    def _find_confirmed_record(self, digest: int) -> JournalRecord | None:
        """A broker that crashes restores an earlier state, and redelivers acknowledged messages."""
        if len(indices := np.flatnonzero(self._slots["digest"] == digest)) != 1:
            return None
        record = self._read_record(indices[0])
        return record if record.state == CONFIRMED and record.sequence <= self._connection_sequence else None

    def _read_record(self, index: int) -> JournalRecord:
        return JournalRecord(*RECORD_FORMAT.unpack_from(self._ring, index * RECORD_FORMAT.size))

    def _pack_record(self, record: JournalRecord) -> int:
        offset = record.sequence % SLOT_COUNT * RECORD_FORMAT.size
        RECORD_FORMAT.pack_into(
            self._ring, offset, record.sequence, record.digest, record.nonce, record.received_at_ms,
            record.packet_id, record.crash_count, record.state,
            record.in_progress, record.is_live, record.is_last_chunk, record.is_stored, record.is_spooled,
        )  # fmt: skip
        return offset

    def _write_bytes(self, data: bytes | bytearray, offset: int) -> None:
        with suppress(OSError):
            os.pwrite(self._descriptor, data, offset)


def _read_v1_records(data: bytes) -> Iterable[JournalRecord]:
    slots = data.removeprefix(V1_SIGNATURE)
    if data.startswith(V1_SIGNATURE) and len(slots) == SLOT_COUNT * V1_SLOT_FORMAT.size:
        for packet_id, (nonce, crashes, in_progress) in enumerate(V1_SLOT_FORMAT.iter_unpack(slots)):
            if any(nonce):
                yield JournalRecord(
                    packet_id, V1_DIGEST, nonce, 0, packet_id, crashes, ACKNOWLEDGED, in_progress
                )
