"""A bounded on-disk queue of outcomes, used while Redis is unavailable.

It is a series of append-only files. No row depends on another, and a file's row count is in its name, so
damage costs only the rows that it touches, and they are counted. Replay writes nothing to the disk.
"""

import logging
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from sensord.domain.entry import Outcome
from sensord.store import outbox_v1
from sensord.store.outbox_rows import (
    GZIP,
    iter_intact_rows,
    pack_outcome,
    parse_outcome,
    read_readable_blocks,
)
from sensord.util.errors import SensordError
from sensord.util.files import sync_to_disk

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
DIRECTORY_NAME = "outbox"
FILE_NAME_PATTERN = re.compile(r"(?P<index>[0-9]+)-(?P<row_count>[0-9]+)\.v(?P<version>[0-9]+)\.jsonl\.gz")
MAX_FILE_BYTES = 2**20


class OutboxFullError(SensordError):
    """The outbox is at its size limit or cannot be written. No outcome of the batch was stored."""


@dataclass
class _OutboxFile:
    path: Path
    row_count: int | None  # None for a version 1 database that is too damaged to count.
    size_bytes: int
    replayed_count: int = 0

    @property
    def is_database(self) -> bool:
        return self.path.name == outbox_v1.DATABASE_NAME

    def iter_outcomes(self) -> Iterator[Outcome]:
        if self.is_database:
            rows = outbox_v1.iter_database_rows(self.path, self.row_count)
        else:
            rows = iter_intact_rows(read_readable_blocks(self.path), GZIP)
        yield from islice(filter(None, map(parse_outcome, rows)), self.replayed_count, None)


class Outbox:
    """A thread-safe queue in `state_dir`. It has files only while it is not empty."""

    def __init__(self, state_dir: Path, limit_bytes: int) -> None:
        self.lost_row_count = 0  # Rows that replay found damaged.
        self._directory, self._limit_bytes = state_dir / DIRECTORY_NAME, limit_bytes
        self._lock = threading.Lock()
        self._files: deque[_OutboxFile] = deque()
        self._appendable_file: _OutboxFile | None = None
        self._last_index = 0
        # The replay of the oldest file: the outcomes that were read but not yet written, and the rest.
        self._pending_outcomes: list[Outcome] = []
        self._unread_outcomes: Iterator[Outcome] | None = None
        self._find_files(state_dir)

    def __len__(self) -> int:
        """The number of rows to replay. A file counts as at least one until it has been read to its end."""
        return sum(max(1, (file.row_count or 0) - file.replayed_count) for file in self._files.copy())

    def __bool__(self) -> bool:
        return bool(self._files)

    @property
    def size_bytes(self) -> int:
        """The total size of the files."""
        return sum(file.size_bytes for file in self._files.copy())

    def put_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        """Append the outcomes and sync them to disk, or raise OutboxFullError."""
        data = b"".join(map(pack_outcome, outcomes))
        with self._lock:
            if self.size_bytes + len(data) > self._limit_bytes:
                limit_mb = self._limit_bytes / 1e6
                raise OutboxFullError(f"the outbox is full, at its limit of {limit_mb:g} MB (outbox_mb)")
            try:
                self._append_rows(data, len(outcomes))
            except OSError as error:
                message = f"the outbox {self._directory} cannot be written: {error.strerror}"
                raise OutboxFullError(message) from error

    def replay_batch(self, write: Callable[[Sequence[Outcome]], object], limit: int) -> None:
        """Pass up to `limit` of the oldest outcomes to `write`, and drop them if it returns. One consumer."""
        with self._lock:
            if not self._files:
                return
            if (file := self._files[0]) is self._appendable_file:
                self._appendable_file = None
        pending = self._pending_outcomes
        self._unread_outcomes = self._unread_outcomes or file.iter_outcomes()
        try:
            # One more than `limit`, to detect the end of the file.
            pending += islice(self._unread_outcomes, max(0, limit + 1 - len(pending)))
        except OSError as error:
            self._unread_outcomes, self._pending_outcomes = None, []
            raise SensordError(f"cannot read the outbox file {file.path}: {error.strerror}") from error
        if batch := pending[:limit]:
            write(batch)
            file.replayed_count += len(batch)
            del pending[:limit]
        if not pending:
            self._remove_oldest_file()

    def _find_files(self, state_dir: Path) -> None:
        if (path := state_dir / outbox_v1.DATABASE_NAME).exists():
            self._files.append(_OutboxFile(path, outbox_v1.count_database_rows(path), path.stat().st_size))
        for path in sorted(self._directory.iterdir()) if self._directory.exists() else ():
            if match := FILE_NAME_PATTERN.fullmatch(path.name):
                if int(match["version"]) > FORMAT_VERSION:
                    raise SensordError(
                        f"the outbox file {path} has version {match['version']}, and this sensord reads up "
                        f"to version {FORMAT_VERSION}: drain it with the sensord version that wrote it"
                    )
                self._files.append(_OutboxFile(path, int(match["row_count"]), path.stat().st_size))
                self._last_index = int(match["index"])

    def _get_file_path(self, row_count: int) -> Path:
        return self._directory / f"{self._last_index:012}-{row_count}.v{FORMAT_VERSION}.jsonl.gz"

    def _append_rows(self, data: bytes, row_count: int) -> None:
        if (file := self._appendable_file) is None or file.size_bytes >= MAX_FILE_BYTES:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._last_index += 1
            file = _OutboxFile(self._get_file_path(0), 0, 0)
        total_count = (file.row_count or 0) + row_count
        self._appendable_file = None  # After an error, the next batch starts a new file.
        try:
            with file.path.open("ab") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            if not file.size_bytes:
                sync_to_disk(self._directory)
                sync_to_disk(self._directory.parent)
            # The rename is not synced, because replay reads the rows beyond the count too.
            file.path = file.path.rename(self._get_file_path(total_count))
        except OSError:
            with suppress(OSError):
                os.truncate(file.path, file.size_bytes) if file.size_bytes else file.path.unlink()
            raise
        is_new = not file.size_bytes
        file.row_count, file.size_bytes = total_count, file.size_bytes + len(data)
        if is_new:
            self._files.append(file)
        self._appendable_file = file

    def _remove_oldest_file(self) -> None:
        file, self._unread_outcomes = self._files[0], None
        if file.row_count is None:
            self.lost_row_count += 1
            log.error("%s was damaged: recovered %d rows of an unknown total", file.path, file.replayed_count)
        elif (lost_count := file.row_count - file.replayed_count) > 0:
            self.lost_row_count += lost_count
            log.error("%s was damaged: lost %d of its %d rows", file.path, lost_count, file.row_count)
        try:
            for path in outbox_v1.list_database_files(file.path) if file.is_database else [file.path]:
                path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("cannot delete %s, so the next start replays it again: %s", file.path, error.strerror)
        with self._lock:
            self._files.popleft()
