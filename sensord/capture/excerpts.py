"""The audio that alert rules keep: selection in memory, and storage in the capture directory.

excerpts/NAME.flac    one segment
excerpts/NAME.json    its sensor and time
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import xxhash
from pydantic import Field

from sensord.audio.decode import Audio
from sensord.capture.files import RecordDirectory, get_file_size, write_flac
from sensord.domain.entry import Entry
from sensord.util.files import acquire_lock
from sensord.util.serialization import StoredModel

MAX_BUFFERED_BYTES = 128 * 2**20
MAX_BUFFERED_AGE_S = 300
MAX_GAP_MS = 5000  # Between a match and the segment that counts as its predecessor.


class Excerpt(StoredModel, frozen=True, extra="ignore"):
    """Times are Unix milliseconds."""

    version: Literal[1] = Field(1, alias="version")
    name: str = Field(alias="name")
    sensor_id: str = Field(alias="sensor_id")
    recorded_at: int = Field(alias="recorded_at")
    duration_s: float = Field(alias="duration")
    captured_at: int = Field(alias="captured_at")


class ExcerptStore:
    """Safe for concurrent use by threads and processes."""

    def __init__(self, captures_path: Path) -> None:
        self._captures_path, self._path = captures_path, captures_path / "excerpts"
        self._records = RecordDirectory(self._path, Excerpt)

    def list_excerpts(
        self, sensor_id: str | None = None, start_ms: int = 0, end_ms: int | None = None
    ) -> list[Excerpt]:
        """Return the excerpts that overlap the half-open range, sorted by recording time."""
        excerpts = (
            excerpt
            for _, excerpt in self._records.scan_records().values()
            if excerpt
            and sensor_id in (None, excerpt.sensor_id)
            and excerpt.recorded_at + excerpt.duration_s * 1000 > start_ms
            and (end_ms is None or excerpt.recorded_at < end_ms)
        )
        return sorted(excerpts, key=lambda excerpt: (excerpt.recorded_at, excerpt.name))

    def read_excerpt(self, name: str) -> Excerpt:
        """Return one excerpt. `name` may be untrusted input."""
        return self._records.read_record(name)

    def get_audio_path(self, excerpt: Excerpt) -> Path:
        return self._path / f"{excerpt.name}.flac"

    def get_audio_size(self, excerpt: Excerpt) -> int:
        return get_file_size(self.get_audio_path(excerpt))

    def add_excerpt(self, entry: Entry, audio: Audio) -> None:
        """Store a segment, unless an earlier delivery of it is stored."""
        excerpt = Excerpt(
            name=xxhash.xxh3_64_hexdigest(f"{entry.sensor_id}\0{entry.identity}".encode()),
            sensor_id=entry.sensor_id,
            recorded_at=entry.recorded_at,
            duration_s=entry.duration,
            captured_at=round(time.time() * 1000),
        )
        self._captures_path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with acquire_lock(self._captures_path):
            if not self._records.get_path(excerpt.name).exists():
                write_flac(self.get_audio_path(excerpt), audio)
                self._records.write_record(excerpt.name, excerpt)

    def remove_excerpts(self, excerpts: Iterable[Excerpt]) -> None:
        """Delete `excerpts`, and any audio whose record is missing or corrupt."""
        if not self._path.exists():
            return
        with acquire_lock(self._captures_path):
            kept_names = {each.name for each in self.list_excerpts()} - {each.name for each in excerpts}
            for path in self._path.iterdir():
                if path.stem not in kept_names:
                    path.unlink()


@dataclass(frozen=True, slots=True)
class _BufferedSegment:
    entry: Entry
    audio: Audio | None  # None for a match, which is already selected.
    submitted_at_s: float

    @property
    def size_bytes(self) -> int:
        return self.audio.samples.nbytes if self.audio else 0


class ExcerptSelector:
    """Buffers each sensor's last segment, so that a match includes its predecessor. Not thread-safe."""

    def __init__(self) -> None:
        self._last_segments: dict[str, _BufferedSegment] = {}
        self._buffered_bytes = 0

    def select_segments(self, entry: Entry, audio: Audio, is_match: bool) -> list[tuple[Entry, Audio]]:
        """Return the segments to store, now that `entry` has been tagged."""
        last = self._last_segments.get(entry.sensor_id)
        if last and not is_match and _is_predecessor(entry, last.entry):  # Workers finish out of order.
            return [] if last.audio else [(entry, audio)]
        self._buffer_segment(_BufferedSegment(entry, None if is_match else audio, time.monotonic()))
        if is_match and last and last.audio and _is_predecessor(last.entry, entry):
            return [(last.entry, last.audio), (entry, audio)]
        return [(entry, audio)] if is_match else []

    def discard_stale_segments(self) -> None:
        cutoff_s = time.monotonic() - MAX_BUFFERED_AGE_S
        self._last_segments = {k: s for k, s in self._last_segments.items() if s.submitted_at_s > cutoff_s}
        self._buffered_bytes = sum(segment.size_bytes for segment in self._last_segments.values())

    def _buffer_segment(self, segment: _BufferedSegment) -> None:
        if replaced := self._last_segments.pop(segment.entry.sensor_id, None):
            self._buffered_bytes -= replaced.size_bytes
        # Sensors report in turn, so evicting the least recent one would leave every sensor without a buffer.
        if self._buffered_bytes + segment.size_bytes <= MAX_BUFFERED_BYTES:
            self._last_segments[segment.entry.sensor_id] = segment
            self._buffered_bytes += segment.size_bytes


def _is_predecessor(first: Entry, second: Entry) -> bool:
    return 0 < second.recorded_at - first.recorded_at <= first.duration * 1000 + MAX_GAP_MS
