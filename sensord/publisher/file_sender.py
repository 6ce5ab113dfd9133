"""Publishes audio files, split into segments, without a spool."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from datetime import tzinfo
from pathlib import Path

from sensord.audio.decode import MAX_BYTES, split_file
from sensord.audio.encode import encode_audio
from sensord.audio.recorder_time import read_recorder_times
from sensord.ingest.metadata import MAX_CLOCK_SKEW_S
from sensord.mqtt.transient_client import BrokerError
from sensord.publisher.client import OutgoingMessage, Publisher, format_segment_id
from sensord.publisher.metadata import MetadataFactory
from sensord.publisher.payload import PayloadEncoder
from sensord.util.backoff import ExponentialBackoff
from sensord.util.errors import SegmentRejectedError, SensordError

log = logging.getLogger(__name__)

MAX_RETRY_COUNT = 6


class FileSender:
    """Sends files in order, at their recorder's times. Given a start time, they are consecutive instead.

    With `encode` None, a file of one segment is sent unmodified, and a longer one as FLAC. With `segment_s`
    None, only a file that exceeds the daemon's limit is split.
    """

    def __init__(
        self,
        publisher: Publisher,
        topic: str,
        metadata_factory: MetadataFactory,
        encode: PayloadEncoder | None,
        segment_s: float | None,
    ) -> None:
        self.sent_count = 0
        self._publisher, self._topic, self._metadata_factory = publisher, topic, metadata_factory
        self._encode, self._segment_s = encode, segment_s

    def send_files(self, paths: list[Path], get_zone: Callable[[], tzinfo]) -> Iterator[str]:
        """Send each file, and yield an error message for each one that cannot be read."""
        next_start_s = self._metadata_factory.start_s
        times = read_recorder_times(paths, get_zone) if next_start_s is None else [None] * len(paths)
        for path, recorder_time in zip(paths, times, strict=True):
            try:
                duration_s = self._send_file(
                    path, recorder_time.timestamp() if recorder_time else next_start_s
                )
            except (SegmentRejectedError, OSError) as error:
                yield f"{path}: {error}"
                if next_start_s is not None and path != paths[-1]:
                    message = f"stopped after {self.sent_count} segments: later files' times are unknown"
                    raise SensordError(message) from None
            else:
                next_start_s = None if next_start_s is None else next_start_s + duration_s

    def _send_file(self, path: Path, start_s: float | None) -> float:
        """Return the file's duration. An invalid segment is skipped, and its error is raised last."""
        if (
            start_s is not None
            and start_s > time.time() + MAX_CLOCK_SKEW_S
            and self._metadata_factory.start_s is None
        ):
            raise SegmentRejectedError("clock", "its recorder's time is in the future: check the time zone")
        errors: list[SegmentRejectedError] = []
        segments = split_file(path, self._segment_s, lambda _offset_s, error: errors.append(error))
        first_two, end_s = list(itertools.islice(segments, 2)), 0.0
        is_whole = len(first_two) == 1 and not errors and path.is_file() and path.stat().st_size <= MAX_BYTES
        for offset_s, audio in itertools.chain(first_two, segments):
            metadata = self._metadata_factory.create_metadata(
                None if start_s is None else start_s + offset_s,
                is_live=start_s is None,
                segment_id=format_segment_id(path, offset_s),
            )
            if self._encode:
                payload = self._encode(audio, metadata)
            else:
                payload = path.read_bytes() if is_whole else encode_audio(audio)
            self._send_with_retries(OutgoingMessage(payload, metadata))
            self.sent_count, end_s = self.sent_count + 1, offset_s + audio.duration_s
        if errors:
            raise errors[0]
        return end_s

    def _send_with_retries(self, message: OutgoingMessage) -> None:
        backoff = ExponentialBackoff(1, 30)
        # A broker that has accepted no message yet is misconfigured, so retrying would not help.
        for _ in range(MAX_RETRY_COUNT if self.sent_count else 0):
            try:
                return self._publisher.send_message(self._topic, message)
            except BrokerError as error:
                log.warning("%s; retrying in %g s", error, delay_s := backoff.record_failure())
                time.sleep(delay_s)
        return self._publisher.send_message(self._topic, message)
