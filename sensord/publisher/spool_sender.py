"""Publishes a stream through a spool, oldest segment first, retrying through outages."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from sensord.audio.decode import decode
from sensord.publisher.client import OutgoingMessage, Publisher
from sensord.publisher.metadata import MetadataFactory
from sensord.publisher.payload import PayloadEncoder
from sensord.publisher.spool import Spool
from sensord.publisher.stream import StreamSource
from sensord.publisher.stream_clock import RawSegment, StreamClock
from sensord.util.backoff import ExponentialBackoff
from sensord.util.errors import SegmentRejectedError, SensordError

log = logging.getLogger(__name__)

FLUSH_TIMEOUT_S, FLUSH_POLL_INTERVAL_S = 5.0, 0.05
IDLE_POLL_INTERVAL_S = 5.0


class SpoolSender:
    """`run` sends on its own thread, so that a stalled connection never blocks `enqueue_stream`."""

    def __init__(self, publisher: Publisher, topic: str, spool: Spool) -> None:
        self.sent_count = 0
        self.last_error: str | None = None  # Set while the latest attempt has failed.
        self.wake_event = threading.Event()  # Set it after setting `stop_event`.
        self._publisher, self._topic, self._spool = publisher, topic, spool

    def enqueue_stream(
        self,
        source: StreamSource,
        encode: PayloadEncoder,
        factory: MetadataFactory,
        should_stop: Callable[[], object],
    ) -> None:
        """Encode and enqueue segments until the stream ends or `should_stop()`, then flush the spool."""
        is_live = factory.start_s is None

        def enqueue_segment(segment: RawSegment, metadata: dict[str, str]) -> None:
            if not is_live:  # A recording allows backpressure, and need not fill the spool.
                self._flush_spool(FLUSH_TIMEOUT_S)
            try:
                payload = encode(decode(segment.pcm, segment.pcm_format), metadata)
            except SegmentRejectedError as error:
                log.warning("skipped a segment: %s; if this repeats, check --encoding", error)
                return
            self._spool.put_message(OutgoingMessage(payload, metadata))
            if self.last_error:
                self._spool.save_newest()
            self.wake_event.set()

        # Encoding overlaps reading the next segment, because a pipe buffers under a second of audio.
        with ThreadPoolExecutor(1) as encoder:
            future: Future[None] = encoder.submit(lambda: None)
            for segment, start_s, gap_s in source.iter_segments(StreamClock(factory.start_s), should_stop):
                future.result()
                factory.skip_segments(math.ceil(gap_s / source.segment_s))
                future = encoder.submit(
                    enqueue_segment, segment, factory.create_metadata(start_s, is_live=is_live)
                )
            future.result()
        while not should_stop() and self._flush_spool(0.2):
            pass
        self._flush_spool(FLUSH_TIMEOUT_S)

    def run(self, stop_event: threading.Event, record_heartbeat: Callable[[], None]) -> None:
        """Send until `stop_event` is set. A segment stays in the spool until the broker accepts it."""
        backoff = ExponentialBackoff(1, 60, jitter=True)  # Jitter spreads out a fleet's reconnections.
        self._publisher.on_poll = record_heartbeat
        with self._publisher:
            while not stop_event.is_set():
                record_heartbeat()
                try:
                    self._send_oldest()
                    backoff.reset()
                except SensordError as error:
                    if str(error) != self.last_error:
                        log.warning("%s; spooling segments in %s", error, self._spool.directory)
                    self.last_error = str(error)
                    self._spool.save_newest()
                    stop_event.wait(backoff.record_failure())

    def _flush_spool(self, timeout_s: float) -> bool:
        """Wait until the spool is empty or a send fails. Return True if `timeout_s` expired first."""
        deadline_s = time.monotonic() + timeout_s
        while (is_sending := len(self._spool) > 0 and not self.last_error) and time.monotonic() < deadline_s:
            time.sleep(FLUSH_POLL_INTERVAL_S)
        return is_sending

    def _send_oldest(self) -> None:
        self.wake_event.clear()
        if not (oldest := self._spool.get_oldest()):
            self.wake_event.wait(IDLE_POLL_INTERVAL_S)
            self._publisher.poll_connection()
            return
        index, message = oldest
        self._publisher.send_message(self._topic, message)
        self._spool.remove_message(index)
        if self.last_error or not self.sent_count:
            log.info("sending to %s, with %d segments in the spool", self._topic, len(self._spool))
        self.sent_count += 1
        self.last_error = None
