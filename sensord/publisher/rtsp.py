"""Reads the audio track of a camera's RTSP stream, reconnecting with backoff.

Cameras accept a password in the user information, the path or the query, so no message contains the URL.
"""

import errno
import logging
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote

import av
import numpy as np

from sensord.audio.damage import Samples
from sensord.audio.ffmpeg import DECODER_OPTIONS, FfmpegReader
from sensord.domain.pcm import PcmFormat
from sensord.publisher.stream import POLL_INTERVAL_S, STALL_TIMEOUT_S, split_stream
from sensord.publisher.stream_clock import StampedSegment, StreamClock
from sensord.util.backoff import ExponentialBackoff
from sensord.util.errors import SegmentRejectedError, SensordError

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 10.0
MIN_RETRY_DELAY_S, MAX_RETRY_DELAY_S = 1.0, 30.0
CHUNK_S = 0.1
OPTIONS = {
    **DECODER_OPTIONS,
    "protocol_whitelist": "tcp,tls",
    "rtsp_transport": "tcp",  # UDP loses packets on Wi-Fi, and does not cross NAT.
    "tls_verify": "1",
    "allowed_media_types": "audio",  # The video is never requested.
    "analyzeduration": "1",  # In microseconds. Audio that is buffered for analysis would arrive late.
}


class RtspSource:
    """A camera. Every failure is retried, because cameras reboot and are reconfigured."""

    error: str | None = None

    def __init__(
        self, url: str, segment_s: float, password: str | None = None, ca_file: Path | None = None
    ) -> None:
        self._url, self.segment_s = url if password is None else _insert_password(url, password), segment_s
        self._options = OPTIONS | ({"ca_file": str(ca_file)} if ca_file else {})
        self._failure = ""

    def iter_segments(
        self, clock: StreamClock, should_stop: Callable[[], object]
    ) -> Iterator[StampedSegment]:
        backoff, logged_failure = ExponentialBackoff(MIN_RETRY_DELAY_S, MAX_RETRY_DELAY_S, jitter=True), ""
        while not should_stop():
            for segment in self._read_connection(clock, should_stop):
                backoff.reset()
                logged_failure = ""
                yield segment
            clock.mark_interruption()
            if self._failure != logged_failure and not should_stop():
                log.warning("%s; reconnecting", logged_failure := self._failure)
            retry_at_s = time.monotonic() + backoff.record_failure()
            while not should_stop() and time.monotonic() < retry_at_s:
                time.sleep(POLL_INTERVAL_S)

    def _read_connection(
        self, clock: StreamClock, should_stop: Callable[[], object]
    ) -> Iterator[StampedSegment]:
        timeouts_s = CONNECT_TIMEOUT_S, STALL_TIMEOUT_S
        try:
            with av.open(
                self._url,
                "r",
                "rtsp",
                container_options=self._options,
                metadata_errors="ignore",
                timeout=timeouts_s,
            ) as container:
                reader = FfmpegReader(container)
                log.info("reading the camera's audio at %d Hz", reader.sample_rate)
                encoding = "pcm_s16le" if reader.is_lossy else "pcm_f32le"
                pcm_format = PcmFormat(encoding, reader.sample_rate, reader.channel_count)
                yield from split_stream(
                    self._read_chunks(reader, should_stop), pcm_format, self.segment_s, clock
                )
        except (av.FFmpegError, SegmentRejectedError) as error:
            self._failure = f"cannot read the camera: {_describe_error(error)}"

    def _read_chunks(self, reader: FfmpegReader, should_stop: Callable[[], object]) -> Iterator[bytes]:
        self._failure = "the camera ended the stream"
        try:
            while not should_stop() and len(block := reader.read_block(round(CHUNK_S * reader.sample_rate))):
                yield _convert_to_s16le(block) if reader.is_lossy else block.astype("<f4").tobytes()
        except SegmentRejectedError as error:
            self._failure = f"the camera's stream failed: {_describe_error(error.__cause__ or error)}"


def _convert_to_s16le(block: Samples) -> bytes:
    """Restore a lossy codec's 16-bit input. Its overshoot would hide clipping, and its noise enlarge FLAC."""
    return np.clip(np.rint(block * 2**15), -(2**15), 2**15 - 1).astype("<i2").tobytes()


def _insert_password(url: str, password: str) -> str:
    if not (match := re.match(r"rtsps?://[^:/@]+(?=@)", url)):
        raise SensordError(
            "--camera-password-file needs a URL with a user and no password: rtsp://USER@HOST/"
        )
    return f"{match[0]}:{quote(password, safe='')}{url[match.end() :]}"


def _describe_error(error: BaseException) -> str:
    """Return the cause. The text of an FFmpegError would include the URL."""
    if isinstance(error, av.error.ExitError):
        return "it timed out"
    if isinstance(error, av.error.InvalidDataError):
        return "it timed out, or sent invalid data"
    if isinstance(error, av.error.HTTPOtherClientError):
        return "it has no audio track, or refuses RTSP over TCP; enable audio in its settings"
    if isinstance(error, av.error.HTTPUnauthorizedError):
        return "it rejected the user name or password"
    if isinstance(error, OSError) and error.errno == errno.EIO:
        return "the connection failed; for rtsps://, pass a self-signed certificate as --camera-ca-file"
    return str(error.strerror if isinstance(error, av.FFmpegError) else error)
