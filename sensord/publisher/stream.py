"""Splits a stream of raw PCM into timestamped segments."""

import os
import select
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from sensord.audio.decode import MAX_BYTES
from sensord.domain.pcm import HEADER_SIGNATURES, PcmFormat
from sensord.publisher.stream_clock import RawSegment, StampedSegment, StreamClock, get_uptime_s
from sensord.util.errors import SensordError

MIN_SEGMENT_S = 0.5
STALL_TIMEOUT_S = 5.0  # A stall this long ends a segment, so that no segment spans a gap.
POLL_INTERVAL_S = 0.2
READ_BYTES = 2**16


class StreamSource(Protocol):
    segment_s: float
    error: str | None  # Why the stream ended, if that is a failure.

    def iter_segments(
        self, clock: StreamClock, should_stop: Callable[[], object]
    ) -> Iterator[StampedSegment]:
        """Yield segments until the stream ends or `should_stop()`."""


class PipeSource:
    """Raw PCM on a file descriptor. It ends after `timeout_s` without data, unless that is 0."""

    def __init__(self, descriptor: int, pcm_format: PcmFormat, segment_s: float, timeout_s: float) -> None:
        _compute_segment_bytes(pcm_format, segment_s)
        self.error: str | None = None
        self._descriptor, self._pcm_format = descriptor, pcm_format
        self.segment_s, self._timeout_s = segment_s, timeout_s

    def iter_segments(
        self, clock: StreamClock, should_stop: Callable[[], object]
    ) -> Iterator[StampedSegment]:
        return split_stream(self._read_chunks(should_stop), self._pcm_format, self.segment_s, clock)

    def _read_chunks(self, should_stop: Callable[[], object]) -> Iterator[bytes]:
        last_read_s, is_first = get_uptime_s(), True
        while not should_stop():
            if not select.select([self._descriptor], [], [], POLL_INTERVAL_S)[0]:
                if 0 < self._timeout_s < get_uptime_s() - last_read_s:
                    self.error = (
                        f"no audio arrived on standard input for {self._timeout_s:g} s (--input-timeout)"
                    )
                    return
                yield b""
                continue
            if not (chunk := os.read(self._descriptor, READ_BYTES)):
                return
            if is_first and chunk.startswith(HEADER_SIGNATURES):
                raise SensordError(
                    "the stream starts with a container header, but must be raw PCM: "
                    "use `arecord -t raw` or `ffmpeg -f s16le`, or pass the file's path"
                )
            yield chunk
            last_read_s, is_first = get_uptime_s(), False


def split_stream(
    chunks: Iterable[bytes], pcm_format: PcmFormat, segment_s: float, clock: StreamClock
) -> Iterator[StampedSegment]:
    """Yield segments of `segment_s`, and a shorter one at a stall or the end. An empty chunk means idle."""
    segment_bytes = _compute_segment_bytes(pcm_format, segment_s)
    bytes_per_s = (pcm_format.sample_rate or 0) * pcm_format.frame_bytes
    buffer, last_read_s = bytearray(), get_uptime_s()

    def pop_segment() -> list[StampedSegment]:
        size = min(segment_bytes, len(buffer) - len(buffer) % pcm_format.frame_bytes)
        if size < min(segment_bytes, MIN_SEGMENT_S * bytes_per_s):
            return []
        pcm = bytes(buffer[:size])
        del buffer[:size]
        return clock.add_segment(
            RawSegment(pcm, pcm_format, size / bytes_per_s, last_read_s - len(buffer) / bytes_per_s)
        )

    for chunk in chunks:
        now_s = get_uptime_s()
        if now_s - last_read_s > STALL_TIMEOUT_S and not chunk:
            yield from pop_segment()
            yield from clock.release_expired_segments(now_s)
        if chunk:
            buffer += chunk
            last_read_s = now_s
        while len(buffer) >= segment_bytes:
            yield from pop_segment()
    yield from pop_segment()
    yield from clock.release_segments()


def _compute_segment_bytes(pcm_format: PcmFormat, segment_s: float) -> int:
    if pcm_format.sample_rate is None:
        raise SensordError("a raw stream requires --sample-rate")
    if (size := round(segment_s * pcm_format.sample_rate) * pcm_format.frame_bytes) > MAX_BYTES:
        raise SensordError("a segment would exceed 64 MiB: lower --seconds")
    return size
