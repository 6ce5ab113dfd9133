"""Recognizes short PCM messages (chunks), and concatenates consecutive ones into a segment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import xxhash

from sensord.audio.decode import MAX_BYTES
from sensord.domain.pcm import HEADER_SIGNATURES
from sensord.ingest.message import JSON_START_PATTERN, Message, Segment, parse_message
from sensord.settings.fleet import InputSettings

MAX_CHUNK_BYTES = 8 * 2**20
MAX_SEGMENT_CHUNK_COUNT = 4096
# The permitted error of a timestamp: under one chunk, so that a lost chunk is a gap, but above the jitter.
TIME_TOLERANCE_FRACTION, MIN_TIME_TOLERANCE_S, COARSE_TIME_TOLERANCE_S = 0.75, 0.05, 1.0


@dataclass(frozen=True, slots=True)
class Chunk:
    """A parsed message of headerless PCM that is too short to tag alone."""

    segment: Segment
    duration_s: float

    @property
    def start_s(self) -> float | None:
        """The sensor's timestamp, only for comparison with its other chunks."""
        timestamp = self.segment.metadata.recorded_at
        if isinstance(timestamp, datetime):
            return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()
        return timestamp

    def is_silence_within_second(self, previous_start_s: float | None) -> bool:
        """Return whether it is digital silence with no `seq` and the whole-second time `previous_start_s`.

        Such a chunk can equal the previous one without being a resend.
        """
        metadata, audio, start_s = self.segment.metadata, self.segment.audio, self.start_s
        if metadata.seq is not None or start_s is None or start_s != previous_start_s or start_s % 1:
            return False
        pcm = metadata.pcm_format
        return pcm is not None and self.duration_s < 1 and audio.startswith(audio[pcm.frame_bytes :])


class ChunkParser:
    """Parses only the messages that can be PCM, because the network thread runs it for every message."""

    def __init__(self, inputs: Sequence[InputSettings]) -> None:
        self._inputs = inputs
        joining_inputs = [source for source in inputs if source.join_under_s]
        self._has_default_encoding = any("encoding" in source.defaults for source in joining_inputs)
        self._field_names = {source.fields.get("encoding", "encoding") for source in joining_inputs}
        self._json_keys = [name.rpartition(".")[2].encode() + b'"' for name in self._field_names]

    def parse_pcm_message(self, message: Message) -> Segment | None:
        """Return the parsed message, or None if it is invalid or cannot be a chunk."""
        payload = message.payload
        if payload.startswith(HEADER_SIGNATURES) or len(payload) > MAX_CHUNK_BYTES:
            return None
        has_encoding = self._has_default_encoding or not self._field_names.isdisjoint(message.properties)
        if has_encoding or (JSON_START_PATTERN.match(payload) and any(k in payload for k in self._json_keys)):
            try:
                return parse_message(message, self._inputs)
            except Exception:  # A worker parses it again, and stores the rejection.
                return None
        return None


def convert_to_chunk(segment: Segment) -> Chunk | None:
    """Return the segment as a chunk, or None if it is to be tagged as it is."""
    pcm, audio = segment.metadata.pcm_format, segment.audio
    if not pcm or segment.metadata.segment_id or not audio or audio.startswith(HEADER_SIGNATURES):
        return None
    if not pcm.sample_rate or pcm.sample_rate < 0 or pcm.channels < 1:
        return None
    duration_s = len(audio) / (pcm.frame_bytes * pcm.sample_rate)
    return Chunk(segment, duration_s) if duration_s < segment.input_settings.join_under_s else None


class ChunkSequence:
    """The consecutive chunks of one segment. It retains the metadata of only the first and the last."""

    def __init__(self, first_chunk: Chunk) -> None:
        self._first_chunk = self._last_chunk = first_chunk
        self._audio, self._digest = bytearray(), xxhash.xxh3_128()
        self._has_whole_second_times = True
        self.chunk_count, self.duration_s = 0, 0.0

    @property
    def is_full(self) -> bool:
        """Whether another chunk like the last would exceed `join_s` or a size limit."""
        last_segment = self._last_chunk.segment
        return (
            self.duration_s + self._last_chunk.duration_s > last_segment.input_settings.join_s + 1e-6
            or len(self._audio) + MAX_CHUNK_BYTES > MAX_BYTES
            or self.chunk_count >= MAX_SEGMENT_CHUNK_COUNT
        )

    def is_continued_by(self, chunk: Chunk) -> bool:
        """Return whether `chunk` has the same format, and follows with no gap in `seq` or time."""
        previous, current = self._last_chunk.segment.metadata, chunk.segment.metadata
        for name in ("encoding", "sample_rate", "channels", "boot_id"):
            if getattr(previous, name) != getattr(current, name):
                return False
        if current.seq != (None if previous.seq is None else previous.seq + 1):
            return False
        previous_start_s, start_s = self._last_chunk.start_s, chunk.start_s
        if previous_start_s is None or start_s is None:
            return True
        tolerance_s = max(TIME_TOLERANCE_FRACTION * self._last_chunk.duration_s, MIN_TIME_TOLERANCE_S)
        if current.seq is not None or (self._has_whole_second_times and start_s % 1 == 0):
            tolerance_s = COARSE_TIME_TOLERANCE_S
        return abs(start_s - previous_start_s - self._last_chunk.duration_s) < tolerance_s

    def append_chunk(self, chunk: Chunk) -> None:
        self._audio += chunk.segment.audio
        self._digest.update(chunk.segment.segment_id.encode())
        self._has_whole_second_times &= (chunk.start_s or 0) % 1 == 0
        self._last_chunk = chunk
        self.chunk_count += 1
        self.duration_s += chunk.duration_s

    def build_segment(self, nonce: bytes) -> Segment:
        """Return the joined segment, with the first chunk's metadata, and release the buffer."""
        audio, self._audio = bytes(self._audio), bytearray()
        first, content_hash = self._first_chunk.segment, self._digest.hexdigest()
        identity = content_hash if first.metadata.has_distinguishing_field else content_hash + nonce.hex()
        return replace(first, segment_id=content_hash, identity=identity, audio=audio)
