"""Joins each sensor's chunks into segments, exactly once.

A chunk is acknowledged when its segment is stored, or when it is in the spool. The journal gives the chunks
of a segment one nonce and marks the last, so after a crash the redelivered chunks form the same segment.
"""

import logging
import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field, replace
from pathlib import Path
from secrets import randbits

from sensord.subscriber.chunk_spool import ChunkSpool, SpooledChunk
from sensord.subscriber.chunks import Chunk, ChunkParser, ChunkSequence, convert_to_chunk
from sensord.subscriber.delivery_journal import DeliveryJournal, JournalRecord
from sensord.subscriber.work_queue import Delivery, DeliveryState, WorkQueue, find_crash_cause

log = logging.getLogger(__name__)

PAUSE_S = 5.0
MAX_CLOCK_STEP_S = 1.5
CHUNK_OVERHEAD_BYTES, SENSOR_OVERHEAD_BYTES = 640, 8192
MAX_UNSYNCED_COUNT = 256
# Times `join_s`. Acknowledgements are sent in order, so a sparse stream must not delay them for long.
MAX_SEGMENT_AGE_FACTOR = 2

StreamKey = tuple[str, str]  # Sensor id and topic.


@dataclass(slots=True, eq=False)
class PendingSegment:
    """A segment from its first chunk until it is stored."""

    chunks: ChunkSequence
    nonce: bytes
    last_delivery: Delivery
    spool_key: int = 0  # 0 unless a chunk is in the spool.
    size_bytes: int = 0
    last_record: JournalRecord | None = None
    held_states: dict[int, DeliveryState] = field(default_factory=dict)  # By journal sequence.


@dataclass(slots=True)
class SensorStream:
    """A sensor that has sent a chunk within PAUSE_S."""

    segment: PendingSegment | None = None
    active_at_s: float = 0
    deadline_s: float = 0  # When `segment` is closed even if it is not full.
    is_replaying: bool = False  # Whether its last chunk was a redelivery.
    last_start_s: float | None = None  # The timestamp of its last appended chunk.
    # The identities of the chunks in the current and the previous segment, to drop those that it sends again.
    identities: set[int] = field(default_factory=set)
    previous_identities: set[int] = field(default_factory=set)


class ChunkJoiner:
    """Only the network thread calls it. Joined segments enter `queue` even if that exceeds its limit."""

    def __init__(
        self, queue: WorkQueue, journal: DeliveryJournal, spool_path: Path, limit_bytes: int
    ) -> None:
        self.size_bytes = self.chunk_count = self.evicted_count = 0
        self._queue, self._journal, self._limit_bytes = queue, journal, limit_bytes
        self._spool = ChunkSpool(spool_path)
        self._streams: OrderedDict[StreamKey, SensorStream] = OrderedDict()  # Least recently active first.
        self._segments_by_nonce: dict[bytes, PendingSegment] = {}
        self._queued: deque[tuple[DeliveryState, PendingSegment]] = deque()
        self._unsynced: list[tuple[SpooledChunk, DeliveryState]] = []
        self._clock_s, self._polled_at_s = 0.0, time.monotonic()

    @property
    def is_spool_failing(self) -> bool:
        return self._spool.is_failing

    def close(self) -> None:
        self.release_stored()
        self._spool.close()

    def recover_spool(self, parser: ChunkParser) -> None:
        """Enqueue the segments that an earlier process left in the spool, however short they are."""
        segments: dict[int, PendingSegment] = {}
        records = []
        for key, sequence, message in list(self._spool.iter_chunks()):
            if (record := self._journal.find_open_record(sequence)) and record.nonce == message.nonce:
                records.append(record)
            if not (parsed := parser.parse_pcm_message(message)) or not (chunk := convert_to_chunk(parsed)):
                log.error("discarding a spooled chunk on %r, which no input joins", message.topic)
                self._spool.delete_segments([key])
                continue
            delivery = Delivery(message, DeliveryState(0, 0))
            if key not in segments:
                segments[key] = PendingSegment(ChunkSequence(chunk), message.nonce, delivery, key)
            segments[key].chunks.append_chunk(chunk)
            segments[key].last_delivery = delivery
        self._journal.mark_spooled(records)
        for key, segment in segments.items():
            segment.last_record = self._journal.claim_spool_record(key)
            self._enqueue_segment(segment)

    def add_chunk(self, chunk: Chunk, delivery: Delivery, *, is_redelivery: bool) -> None:
        """Append a chunk to its sensor's segment, and save its journal record."""
        state, record = delivery.state, delivery.state.record
        self.chunk_count += 1
        if record and is_redelivery and self._skip_redelivery(record, state):
            return
        stream = self._touch_stream((chunk.segment.sensor_id, delivery.message.topic))
        stream.is_replaying, identity = is_redelivery, hash(chunk.segment.identity)
        is_duplicate = identity in stream.identities or identity in stream.previous_identities
        if is_duplicate and not is_redelivery and not chunk.is_silence_within_second(stream.last_start_s):
            self._journal.mark_spooled([record] if record else [])
            state.stored = True
            return
        if segment := stream.segment:
            has_same_nonce = delivery.message.nonce == segment.nonce
            if not (has_same_nonce if is_redelivery else segment.chunks.is_continued_by(chunk)):
                self._close_segment(stream)
        if not stream.segment:
            stream.segment = PendingSegment(ChunkSequence(chunk), delivery.message.nonce, delivery)
            self._segments_by_nonce[stream.segment.nonce] = stream.segment
            stream.deadline_s = self._clock_s + MAX_SEGMENT_AGE_FACTOR * chunk.segment.input_settings.join_s
        stream.last_start_s = chunk.start_s
        if chunk.segment.metadata.seq is not None or stream.last_start_s is not None:
            stream.identities.add(identity)
        self._append_chunk(stream.segment, chunk, delivery)
        is_overdue = self._clock_s > stream.deadline_s and not is_redelivery
        if stream.segment.chunks.is_full or is_overdue or (record and record.is_last_chunk):
            self._close_segment(stream)
        while self.size_bytes > self._limit_bytes and self._streams:
            if not self.evicted_count:
                log.warning("chunks exceed join_mb, so segments are closed before join_s: raise join_mb")
            self.evicted_count += 1
            self._remove_stream(next(iter(self._streams)))

    def close_paused(self, *, is_reading: bool = True) -> None:
        """Close the segments of sensors that have paused. Time without reading does not count."""
        previous_s, self._polled_at_s = self._polled_at_s, time.monotonic()
        self._clock_s += min(self._polled_at_s - previous_s, MAX_CLOCK_STEP_S) * is_reading
        while self._streams:
            key, stream = next(iter(self._streams.items()))
            if self._clock_s - stream.active_at_s < PAUSE_S or self._awaits_redelivery(stream):
                return
            self._remove_stream(key)

    def close_all(self) -> None:
        """Close the open segments, at shutdown."""
        for key, stream in list(self._streams.items()):
            if not self._awaits_redelivery(stream):
                self._remove_stream(key)

    def sync_spool(self) -> None:
        """Write the new chunks of inputs with `join_on_disk`, and allow their acknowledgement."""
        if unsynced := self._unsynced:
            self._unsynced = []
            if self._spool.write_chunks([chunk for chunk, _ in unsynced]):
                self._journal.mark_spooled([state.record for _, state in unsynced if state.record])
                for _, state in unsynced:
                    state.stored = True

    def release_stored(self) -> None:
        """Allow the acknowledgement of the chunks whose segments have been stored."""
        spool_keys = []
        while self._queued and self._queued[0][0].stored:
            segment = self._queued.popleft()[1]
            if segment.last_record:
                self._journal.mark_segment_stored(segment.last_record)
            if self._segments_by_nonce.get(segment.nonce) is segment:
                del self._segments_by_nonce[segment.nonce]
            for state in segment.held_states.values():
                state.stored = True
            spool_keys += [segment.spool_key] if segment.spool_key else []
        if spool_keys:
            self._spool.delete_segments(spool_keys)

    def _skip_redelivery(self, record: JournalRecord, state: DeliveryState) -> bool:
        """Return whether the chunk's audio is already durable or in memory."""
        segment = self._segments_by_nonce.get(record.nonce)
        if record.is_spooled or self._journal.is_segment_stored(record):
            state.stored = True
        elif segment and record.sequence in segment.held_states:
            state.stored, state.is_held = segment.held_states[record.sequence].stored, True
            segment.held_states[record.sequence] = state
        else:
            return False
        self._journal.save_records([record])
        return True

    def _touch_stream(self, key: StreamKey) -> SensorStream:
        self.close_paused()
        if not (stream := self._streams.get(key)):
            stream = self._streams[key] = SensorStream()
            self.size_bytes += SENSOR_OVERHEAD_BYTES
        self._streams.move_to_end(key)
        stream.active_at_s = self._clock_s
        return stream

    def _append_chunk(self, segment: PendingSegment, chunk: Chunk, delivery: Delivery) -> None:
        segment.chunks.append_chunk(chunk)
        segment.last_delivery, state = delivery, delivery.state
        segment.size_bytes += (size_bytes := len(chunk.segment.audio) + CHUNK_OVERHEAD_BYTES)
        self.size_bytes += size_bytes
        if record := state.record:
            record.nonce, segment.last_record = segment.nonce, record
            self._journal.save_records([record])
            segment.held_states[record.sequence], state.is_held = state, True
        if chunk.segment.input_settings.join_on_disk:
            segment.spool_key = segment.spool_key or randbits(62) + 1
            message = replace(delivery.message, nonce=segment.nonce)
            sequence = record.sequence if record else 0
            self._unsynced.append((SpooledChunk(segment.spool_key, sequence, message), state))
            if len(self._unsynced) >= MAX_UNSYNCED_COUNT:
                self.sync_spool()

    def _awaits_redelivery(self, stream: SensorStream) -> bool:
        """A segment that is closed before the rest of it is redelivered would differ from the original."""
        return bool(stream.segment) and stream.is_replaying and self._journal.expects_redelivery

    def _remove_stream(self, key: StreamKey) -> None:
        self._close_segment(self._streams.pop(key))
        self.size_bytes -= SENSOR_OVERHEAD_BYTES

    def _close_segment(self, stream: SensorStream) -> None:
        if not (segment := stream.segment):
            return
        stream.segment, stream.previous_identities, stream.identities = None, stream.identities, set()
        self.size_bytes -= segment.size_bytes
        self.sync_spool()
        if segment.last_record:
            segment.last_record.is_last_chunk = True
            self._journal.save_records([segment.last_record])
        self._enqueue_segment(segment)

    def _enqueue_segment(self, segment: PendingSegment) -> None:
        chunks, last, record = segment.chunks, segment.last_delivery, segment.last_record
        joined, crash_count = chunks.build_segment(segment.nonce), record.crash_count if record else 0
        message = replace(last.message, payload=b"", nonce=segment.nonce)
        state, cause = DeliveryState(0, len(joined.audio), record), find_crash_cause(crash_count)
        delivery = Delivery(message, state, cause, crash_count, last.outage, joined, chunks.chunk_count)
        self._queue.put_delivery(delivery)
        self._queued.append((state, segment))
