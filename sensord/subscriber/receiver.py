"""Reads each message from a connection, and passes it to the work queue or to the chunk joiner."""

import logging
import os
import time
from dataclasses import replace

import xxhash

from sensord.domain.pcm import find_sample_format
from sensord.ingest.message import MAX_METADATA_BYTES, MAX_PAYLOAD_BYTES, Message
from sensord.mqtt import wire
from sensord.settings import Settings
from sensord.subscriber.backlog import BacklogTracker
from sensord.subscriber.chunks import Chunk, ChunkParser, convert_to_chunk
from sensord.subscriber.connection import CHUNK_RECEIVE_MAXIMUM, RECEIVE_MAXIMUM, SubscriberConnection
from sensord.subscriber.delivery_journal import DeliveryJournal
from sensord.subscriber.joiner import ChunkJoiner
from sensord.subscriber.window import WindowEstimator
from sensord.subscriber.work_queue import Delivery, DeliveryState, WorkQueue, find_crash_cause
from sensord.util.errors import SegmentRejectedError, SettingsError

log = logging.getLogger(__name__)

SPOOL_FILE = "chunks.sqlite"
MAX_REJECTED_TOPIC_LENGTH = 1024
MAX_LIVE_DELAY_MS = 5000
REDELIVERY_TIMEOUT_S = 5.0
CAUGHT_UP_SAVE_INTERVAL_MS = 10_000
GROUP_REMEDY = (
    "use one daemon without `group`, or set join_under_s = 0 on the input to tag each message alone"
)

TOO_LARGE = SegmentRejectedError("too_large", "the payload exceeds 64 MiB, or the properties exceed 1 MiB")
OVERLOADED = SegmentRejectedError("overloaded", "the work queue was full, and QoS 0 has no backpressure")
CHUNK_IN_GROUP = SegmentRejectedError("chunk_in_group", f"a group cannot join PCM chunks: {GROUP_REMEDY}")


def check_group_inputs(settings: Settings) -> None:
    """Raise SettingsError if a group, whose members each get some of a sensor's chunks, is to join them."""
    for source in settings.inputs if settings.group else ():
        if source.join_under_s and find_sample_format(str(source.defaults.get("encoding", ""))):
            raise SettingsError(f"a group cannot join the PCM chunks on {source.topic}: {GROUP_REMEDY}")


class MessageReceiver:
    """Only the network thread calls it. Its state outlives a connection."""

    def __init__(self, settings: Settings, queue: WorkQueue, journal: DeliveryJournal) -> None:
        self.receive_maximum = RECEIVE_MAXIMUM  # For the next connection.
        self.pending_bytes = 0  # The size of the message that is waiting for queue capacity.
        self.unprotected_chunk_count = 0  # Chunks that were acknowledged while only in memory.
        self.backlog = BacklogTracker(journal.caught_up_at_ms)
        self.joiner = ChunkJoiner(
            queue, journal, settings.state_dir / SPOOL_FILE, int(settings.join_mb * 1e6)
        )
        self._queue, self._journal, self._is_in_group = queue, journal, bool(settings.group)
        self._parser, self._window = ChunkParser(settings.inputs), WindowEstimator()
        self._connected_at_s = 0.0
        self.joiner.recover_spool(self._parser)

    def close(self) -> None:
        self._journal.save_caught_up_time(self.backlog.caught_up_at_ms)
        self.joiner.close()

    def start_connection(self, *, session_present: bool) -> None:
        self._connected_at_s = time.monotonic()
        self._journal.start_connection(session_present=session_present)
        self.backlog.start_connection(session_present=session_present)

    def receive_message(self, connection: SubscriberConnection, header: wire.PublishHeader) -> None:
        """Read the message's body once the queue has capacity, and route it."""
        cause = self._get_rejection_cause(header)
        self._wait_for_capacity(connection, None if cause else header.size_bytes)
        if cause:
            wire.skip_body(connection.stream, header)
        properties, payload = ({}, b"") if cause else wire.read_body(connection.stream, header)
        state = DeliveryState(header.packet_id, 0 if cause else header.size_bytes)
        received_at_ms, queued_since_ms = time.time_ns() // 10**6, self.backlog.caught_up_at_ms
        record, is_redelivery, outage = None, False, self.backlog.outage
        if header.qos:
            # A broker may reorder the properties of a redelivery.
            seed = xxhash.xxh3_64_intdigest(ascii((header.topic, sorted(properties.items()))).encode())
            digest = xxhash.xxh3_64_intdigest(payload, seed)
            record = self._journal.claim_redelivery(digest, header.packet_id, has_dup_flag=header.redelivered)
            is_redelivery = record is not None
            if record is None:
                record = self._journal.create_record(digest, header.packet_id, received_at_ms)
                record.is_live = received_at_ms - queued_since_ms <= MAX_LIVE_DELAY_MS
            elif record.is_live:
                received_at_ms, queued_since_ms, outage = record.received_at_ms, record.received_at_ms, None
            state.record = record
            connection.unacknowledged.append(state)

        topic = header.topic[:MAX_REJECTED_TOPIC_LENGTH] if cause else header.topic
        nonce, crash_count = (record.nonce, record.crash_count) if record else (os.urandom(8), 0)
        message = Message(topic, payload, properties, received_at_ms, nonce, queued_since_ms)
        segment = None if cause else self._parser.parse_pcm_message(message)
        if segment and (chunk := convert_to_chunk(segment)):
            if not self._is_in_group:
                self.joiner.add_chunk(
                    chunk, Delivery(message, state, outage=outage), is_redelivery=is_redelivery
                )
                return self._prevent_stall(connection, chunk)
            cause = CHUNK_IN_GROUP
        if record:
            self._journal.save_records([record])
        message = replace(message, payload=b"") if segment else message
        cause = cause or find_crash_cause(crash_count)
        return self._queue.put_delivery(Delivery(message, state, cause, crash_count, outage, segment))

    def poll_state(self, connection: SubscriberConnection | None, *, is_subscribed: bool) -> None:
        """Advance the timeouts. Call it after each packet, and whenever the thread waits."""
        self.joiner.close_paused(is_reading=not self.pending_bytes)
        self.joiner.release_stored()
        if not connection or not is_subscribed:
            self.backlog.start_interval(0)
            return
        self.backlog.record_idle_time(connection.idle_s)
        connection.idle_s = 0
        if self.backlog.check_caught_up(self._queue.in_flight_count):
            journal, caught_up_at_ms = self._journal, self.backlog.caught_up_at_ms
            if abs(caught_up_at_ms - journal.caught_up_at_ms) >= CAUGHT_UP_SAVE_INTERVAL_MS:
                journal.save_caught_up_time(caught_up_at_ms)
            if journal.expects_redelivery and time.monotonic() - self._connected_at_s > REDELIVERY_TIMEOUT_S:
                journal.retire_candidates()

    def _get_rejection_cause(self, header: wire.PublishHeader) -> SegmentRejectedError | None:
        if header.payload_size > MAX_PAYLOAD_BYTES or header.properties_size > MAX_METADATA_BYTES:
            return TOO_LARGE
        return None if header.qos or self._queue.has_capacity(header.size_bytes) else OVERLOADED

    def _wait_for_capacity(self, connection: SubscriberConnection, size_bytes: int | None) -> None:
        """Backpressure: unread messages stay at the broker. If this persists, the keepalive times out."""
        queue = self._queue
        while not (queue.has_rejection_capacity() if size_bytes is None else queue.has_capacity(size_bytes)):
            self.pending_bytes = size_bytes or 1
            self.backlog.record_throttling()
            connection.wait_for_event()
        self.pending_bytes = 0

    def _prevent_stall(self, connection: SubscriberConnection, chunk: Chunk) -> None:
        """Keep the broker's in-flight window open while chunks await their segment."""
        is_spooled = chunk.segment.input_settings.join_on_disk and not self.joiner.is_spool_failing
        if is_spooled or not connection.unacknowledged:
            return
        self.receive_maximum, count = CHUNK_RECEIVE_MAXIMUM, len(connection.unacknowledged)
        self._window.record_message(count, connection.acknowledged_at_s)
        if count < (window_size := self._window.size or CHUNK_RECEIVE_MAXIMUM):
            return
        if not self.unprotected_chunk_count:
            log.warning(
                "the broker allows only %d unacknowledged messages, so chunks are acknowledged before they "
                "are stored, and a crash loses up to join_s of each sensor's audio: raise the broker's "
                "in-flight limit, or set join_on_disk",
                window_size,
            )
        for state in connection.unacknowledged:
            if state.is_held and not state.stored:
                state.stored = True
                self.unprotected_chunk_count += 1
