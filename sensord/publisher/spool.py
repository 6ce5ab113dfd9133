"""A disk-backed FIFO queue of unsent segments, bounded in size and age.

Format version 1: a `version` file, and a `<12-digit index>.segment` file for each segment, which holds
the MQTT user properties as one line of JSON, followed by the payload. An optional `clock.json`
is described in `clock_history`.
"""

import errno
import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from sensord.ingest.metadata import MIN_TIMESTAMP_S
from sensord.publisher.client import OutgoingMessage
from sensord.publisher.clock_history import ClockHistory, get_kernel_boot_id
from sensord.publisher.metadata import format_timestamp
from sensord.util.errors import SensordError
from sensord.util.files import acquire_lock, write_atomically

log = logging.getLogger(__name__)

FORMAT_VERSION = "1"
SEGMENT_SUFFIX = ".segment"
MAX_QUOTED_ID_LENGTH = 200


@dataclass(slots=True)
class _SpoolItem:
    index: int
    size_bytes: int
    created_at_s: float  # Monotonic, because a sensor's wall clock jumps when it is first set.
    unsaved_message: OutgoingMessage | None = None


class Spool:
    """A thread-safe queue that drops its oldest segments at its limits. Create it with `open_spool`.

    The newest segment stays in memory until `save_newest` or the next `put_message`, so that no audio
    is written to disk while the link has enough throughput.
    """

    def __init__(self, directory: Path, max_bytes: float, max_age_s: float) -> None:
        self.directory, self._max_bytes, self._max_age_s = directory, max_bytes, max_age_s
        self.dropped_count, self._lock = 0, threading.RLock()
        for temporary_path in directory.glob(f".*{SEGMENT_SUFFIX}"):
            temporary_path.unlink()
        paths = (path for path in directory.glob(f"*{SEGMENT_SUFFIX}") if path.stem.isdecimal())
        files = sorted((int(path.stem), path.stat()) for path in paths)
        self._next_index = files[-1][0] + 1 if files else 0
        indices = range(files[0][0] if files else 0, self._next_index)
        self._clock_history = ClockHistory(directory / "clock.json", indices)
        self._items = deque(reversed(list(self._iter_saved_items(files))))
        self._size_bytes = sum(item.size_bytes for item in self._items)
        if files:
            self._clock_history.save_states()

    def __len__(self) -> int:
        return len(self._items)

    def put_message(self, message: OutgoingMessage) -> None:
        """Append a segment."""
        with self._lock:
            self._record_clock_state()
            self.save_newest()
            self._items.append(_SpoolItem(self._next_index, len(message.audio), time.monotonic(), message))
            self._next_index += 1
            self._size_bytes += len(message.audio)

    def save_newest(self) -> None:
        """Write the newest segment to disk, evicting older ones if necessary."""
        with self._lock:
            self._apply_limits()
            while self._items and (message := (newest := self._items[-1]).unsaved_message):
                header = json.dumps(dict(message.metadata)).encode()
                try:
                    with write_atomically(self._get_path(newest)) as temporary_path:
                        temporary_path.write_bytes(header + b"\n" + message.audio)
                    newest.unsaved_message = None
                    self._clock_history.save_states()
                except OSError as error:
                    # Evicting older segments helps only if the disk is full.
                    position = 0 if error.errno in (errno.ENOSPC, errno.EDQUOT) else -1
                    self._drop_item(position, f"the spool cannot be written ({error.strerror})")

    def get_oldest(self) -> tuple[int, OutgoingMessage] | None:
        """Return the oldest segment's index and message, or None if the spool is empty."""
        with self._lock:
            self._record_clock_state()
            self._apply_limits()
            while self._items:
                item = self._items[0]
                try:
                    message = item.unsaved_message or _read_segment_file(self._get_path(item))
                    return item.index, self._correct_time(message, item.index)
                except (OSError, ValueError) as error:
                    self._drop_item(0, f"its file cannot be read ({error})")
            return None

    def remove_message(self, index: int) -> None:
        """Remove a segment that `get_oldest` returned, unless it has since been dropped."""
        with self._lock:
            if self._items and self._items[0].index == index:
                self._delete_item(0)

    def _record_clock_state(self) -> None:
        if self._clock_history.record_state(self._next_index) and self._items:
            self._clock_history.save_states()

    def _iter_saved_items(self, files: list[tuple[int, os.stat_result]]) -> Iterator[_SpoolItem]:
        """Yield the items of an earlier run, newest first.

        Only differences between the times of one boot count toward an age, and none from an unset clock.
        A sensor that was off cannot tell a long outage from a clock that was wrong.
        """
        created_at_s, later_boot_id, later_time_s = time.monotonic(), None, 0.0
        for index, stat in reversed(files):
            boot_id = self._clock_history.get_boot_id(index)
            time_s = stat.st_mtime + self._clock_history.get_correction_s(index)
            if boot_id == later_boot_id and time_s >= MIN_TIMESTAMP_S:
                created_at_s -= max(0, later_time_s - time_s)
            later_boot_id, later_time_s = boot_id, min(time_s, time.time())
            yield _SpoolItem(index, stat.st_size, created_at_s)

    def _correct_time(self, message: OutgoingMessage, index: int) -> OutgoingMessage:
        """Apply the clock's later steps to a live segment. If it is still unset, add `sent_at`."""
        if "boot_id" not in message.metadata or "recorded_at" not in message.metadata:
            return message
        start_s = float(message.metadata["recorded_at"]) + self._clock_history.get_correction_s(index)
        changes = {"recorded_at": format_timestamp(start_s)}
        if start_s < MIN_TIMESTAMP_S:
            is_same_boot = self._clock_history.get_boot_id(index) == get_kernel_boot_id()
            changes["sent_at"] = format_timestamp(time.time() if is_same_boot else start_s - 1)
        return OutgoingMessage(message.audio, {**message.metadata, **changes})

    def _apply_limits(self) -> None:
        while self._items and time.monotonic() - self._items[0].created_at_s > self._max_age_s:
            self._drop_item(0, "it is older than --spool-days")
        while len(self._items) > 1 and self._size_bytes > self._max_bytes:
            self._drop_item(0, "the spool has reached --spool-mb")

    def _drop_item(self, position: int, reason: str) -> None:
        self._delete_item(position)
        self.dropped_count += 1
        if self.dropped_count.bit_count() == 1 or self.dropped_count % 256 == 0:
            log.warning("dropped a segment because %s; %d dropped in total", reason, self.dropped_count)

    def _delete_item(self, position: int) -> None:
        item = self._items[position]
        del self._items[position]
        self._size_bytes -= item.size_bytes
        try:
            if not item.unsaved_message:
                self._get_path(item).unlink(missing_ok=True)
        except OSError as error:  # A failing SD card becomes read-only, which must not stop the sensor.
            log.warning("cannot delete a segment from the spool: %s", error)

    def _get_path(self, item: _SpoolItem) -> Path:
        return self.directory / f"{item.index:012d}{SEGMENT_SUFFIX}"


def get_spool_directory(state_dir: Path, sensor_id: str, *, results_only: bool = False) -> Path:
    """Results have their own spool, so that a results-only run never sends audio from an earlier run."""
    kind = "results" if results_only else "sensor"
    return state_dir / "spool" / f"{kind}-{quote(sensor_id, safe='')[:MAX_QUOTED_ID_LENGTH]}"


@contextmanager
def open_spool(directory: Path, max_bytes: float, max_age_s: float) -> Iterator[Spool]:
    """Check the directory's format version, lock it, and yield its spool, which is saved on exit."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (version_path := directory / "version").exists():
        with write_atomically(version_path) as temporary_path:
            temporary_path.write_text(FORMAT_VERSION)
    if (version := version_path.read_text(errors="replace").strip()) != FORMAT_VERSION:
        raise SensordError(f"{directory} has version {version!r}, not {FORMAT_VERSION}: upgrade sensord")
    with acquire_lock(directory, busy_message=f"another publisher is using the spool {directory}"):
        spool = Spool(directory, max_bytes, max_age_s)
        try:
            yield spool
        finally:
            spool.save_newest()


def _read_segment_file(path: Path) -> OutgoingMessage:
    header, _, audio = path.read_bytes().partition(b"\n")
    if not isinstance(metadata := json.loads(header), dict) or not audio:
        raise ValueError("expected a JSON object followed by audio")
    return OutgoingMessage(audio, metadata)
