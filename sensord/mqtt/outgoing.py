"""Messages that other threads publish through the daemon's own connection.

A second connection with the daemon's login would take over its session on a broker that derives the client
id from the login, as Mosquitto does with `use_username_as_clientid`.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from sensord.mqtt.transient_client import BrokerError

MAX_QUEUED_COUNT = 10_000
# The PUBACK can be behind a full in-flight window of audio. A lost connection fails the call earlier.
PUBACK_TIMEOUT_S = 40.0


@dataclass(frozen=True, slots=True)
class Publication:
    """A message to publish: at QoS 1 if it has a `result` to complete, and otherwise at QoS 0."""

    topic: str
    payload: bytes
    retain: bool = False
    result: Future[None] | None = None

    def set_error(self, cause: str) -> None:
        if self.result:
            self.result.set_exception(BrokerError(f"cannot publish on {self.topic}: {cause}"))


class OutgoingQueue:
    """A thread-safe, bounded queue that the network thread consumes. `wake` interrupts that thread."""

    def __init__(self, wake: Callable[[], None] = lambda: None) -> None:
        # Published when the connection ends for any reason. Set it before the first connection.
        self.will: Publication | None = None
        self.connection_count = 0  # After an increase, retained messages may have to be published again.
        self.is_connected = False
        self._wake = wake
        self._queued: deque[Publication] = deque()

    def publish_message(self, topic: str, payload: bytes) -> None:
        """Publish at QoS 1, and block until the broker accepts the message. Raise BrokerError otherwise."""
        result: Future[None] = Future()
        if not self._put_publication(Publication(topic, payload, result=result)):
            raise BrokerError(f"cannot publish on {topic}: the broker is disconnected or not reading")
        try:
            result.result(PUBACK_TIMEOUT_S)
        except TimeoutError:
            raise BrokerError(f"no PUBACK for {topic} within {PUBACK_TIMEOUT_S:g} s") from None

    def publish_nowait(self, topic: str, payload: bytes, *, retain: bool = False) -> bool:
        """Enqueue a message for QoS 0. Return False if it was dropped: disconnected, or the queue is full."""
        return self._put_publication(Publication(topic, payload, retain))

    def iter_queued(self) -> Iterator[Publication]:
        """Remove and yield the queued messages. Single consumer."""
        while self._queued:
            yield self._queued.popleft()

    def _put_publication(self, publication: Publication) -> bool:
        if not self.is_connected or len(self._queued) >= MAX_QUEUED_COUNT:
            return False
        self._queued.append(publication)
        self._wake()
        return True
