"""The queue of in-flight messages, from receipt until their outcomes are stored, bounded in bytes."""

import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from sensord.domain.entry import Outcome
from sensord.ingest.message import Message, Segment
from sensord.subscriber.backlog import OutageBacklog
from sensord.subscriber.delivery_journal import JournalRecord
from sensord.util.errors import SegmentRejectedError
from sensord.util.wakeup_socket import WakeupSocket

# Added to each message's size, so that the number of small messages is bounded too.
MESSAGE_OVERHEAD_BYTES = 4096
# Extra capacity for rejected messages, which have no payload but must fit when the queue is full.
RESERVED_REJECTION_COUNT = 4096
MAX_BATCH_BYTES = 16 * 2**20
# Under a backlog, outcomes are coalesced, because one large write costs far less than many small ones.
# They are flushed after this time, at this count, or when their messages use this fraction of capacity.
COALESCE_TIMEOUT_S, COALESCE_COUNT, COALESCE_CAPACITY_FRACTION = 0.1, 32, 0.25
MAX_CRASH_COUNT = 3
CRASHED = SegmentRejectedError("crashed", f"the daemon crashed {MAX_CRASH_COUNT} times on this message")


@dataclass(slots=True)
class DeliveryState:
    """The part of a delivery that is retained until it is acknowledged."""

    packet_id: int  # 0 at QoS 0, which has no acknowledgement.
    size_bytes: int
    record: JournalRecord | None = None  # None at QoS 0.
    outcome: Outcome | None = None
    stored: bool = False
    is_held: bool = False  # Whether it is a chunk, whose acknowledgement waits for its segment.


@dataclass(frozen=True, slots=True)
class Delivery:
    """A message to process, or to store as a rejection if it has a `rejection_cause`."""

    message: Message
    state: DeliveryState
    rejection_cause: SegmentRejectedError | None = None
    crash_count: int = 0
    outage: OutageBacklog | None = None  # Set if it was queued while the daemon was disconnected.
    segment: Segment | None = None  # Set if it is already parsed. The message then has no payload.
    chunk_count: int = 1


def find_crash_cause(crash_count: int) -> SegmentRejectedError | None:
    """Return the cause with which to reject a poison message, or None if it gets another attempt."""
    return CRASHED if crash_count >= MAX_CRASH_COUNT else None


class WorkQueue:
    """Passes messages from the network thread to the workers, and their outcomes to the writer in order."""

    def __init__(self, limit_bytes: int, worker_count: int) -> None:
        self.wakeup_socket = WakeupSocket()  # Wakes the network thread. `mark_stored` notifies it.
        self.size_bytes, self.closed = 0, False
        self._limit_bytes, self._worker_count = limit_bytes, worker_count
        self._queued: deque[Delivery] = deque()
        self._in_flight: deque[DeliveryState] = deque()
        self._lock = threading.Lock()
        self._has_delivery = threading.Condition(self._lock)
        self._has_result = threading.Condition(self._lock)

    @property
    def in_flight_count(self) -> int:
        """The number of received messages whose outcomes are not yet stored."""
        return len(self._in_flight)

    def has_capacity(self, size_bytes: int) -> bool:
        """Return whether a message fits. An empty queue accepts even one that exceeds the limit."""
        free_bytes = self._limit_bytes - self.size_bytes
        return not self._in_flight or size_bytes + MESSAGE_OVERHEAD_BYTES <= free_bytes

    def has_rejection_capacity(self) -> bool:
        """Return whether one more rejected message fits."""
        return self.in_flight_count < self._limit_bytes // MESSAGE_OVERHEAD_BYTES + RESERVED_REJECTION_COUNT

    def put_delivery(self, delivery: Delivery) -> None:
        """Enqueue a delivery. The caller checks the capacity first."""
        with self._lock:
            self.size_bytes += delivery.state.size_bytes + MESSAGE_OVERHEAD_BYTES
            self._in_flight.append(delivery.state)
            self._queued.append(delivery)
            self._has_delivery.notify()

    def get_batch(self, max_count: int) -> list[Delivery]:
        """Block for a delivery, and return this worker's share of those queued, or [] once closed.

        A delivery with `crash_count > 0` is always a batch of one.
        """
        with self._lock:
            self._has_delivery.wait_for(lambda: self._queued or self.closed)
            if self.closed:
                return []
            max_count = min(max_count, math.ceil(len(self._queued) / self._worker_count))
            batch = [self._queued.popleft()]
            batch_bytes = batch[0].state.size_bytes
            while len(batch) < max_count and batch_bytes < MAX_BATCH_BYTES:
                if batch[0].crash_count or self._queued[0].crash_count:
                    break
                batch.append(self._queued.popleft())
                batch_bytes += batch[-1].state.size_bytes
            return batch

    def set_results(self, batch: Sequence[Delivery], outcomes: Sequence[Outcome]) -> None:
        """Attach one outcome to each delivery of a batch."""
        with self._lock:
            for delivery, outcome in zip(batch, outcomes, strict=True):
                outage, since_ms = delivery.outage, delivery.message.queued_since or 0
                delivery.state.outcome = outage.flag_unknown_time(outcome, since_ms) if outage else outcome
            if batch[0].state is self._in_flight[0] or self._should_flush():
                self._has_result.notify()

    def get_results(self, max_count: int) -> list[Outcome]:
        """Block until the oldest message has an outcome, or `close`. Return the outcomes up to a gap."""
        with self._lock:
            self._has_result.wait_for(lambda: self.closed or (self._in_flight and self._in_flight[0].outcome))
            self._has_result.wait_for(self._should_flush, COALESCE_TIMEOUT_S)
            outcomes = (state.outcome for state in islice(self._in_flight, max_count))
            return [outcome for outcome in takewhile(bool, outcomes) if outcome]

    def mark_stored(self, count: int) -> None:
        """Release the capacity of the oldest `count` messages, and allow their acknowledgement."""
        with self._lock:
            for _ in range(count):
                state = self._in_flight.popleft()
                state.stored, state.outcome = True, None
                self.size_bytes -= state.size_bytes + MESSAGE_OVERHEAD_BYTES
        self.wakeup_socket.notify()

    def close(self) -> None:
        """Unblock the workers and the writer. The broker redelivers the messages that are still queued."""
        with self._lock:
            self.closed = True
            self._has_delivery.notify_all()
            self._has_result.notify_all()

    def _should_flush(self) -> bool:
        sizes = [state.size_bytes for state in islice(self._in_flight, COALESCE_COUNT) if state.outcome]
        is_full = len(sizes) == COALESCE_COUNT or sum(sizes) > COALESCE_CAPACITY_FRACTION * self._limit_bytes
        return is_full or self.closed or not self._queued
