"""Keeps chunks on disk from their acknowledgement until their segment is stored. Needs `join_on_disk`."""

import json
import logging
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sensord.ingest.message import Message
from sensord.util.errors import SensordError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class SpooledChunk(NamedTuple):
    segment_key: int  # Equal for the chunks of one segment.
    sequence: int  # Of its journal record, or 0.
    message: Message


class ChunkSpool:
    """An SQLite table whose file exists only while it has chunks. Not thread-safe."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database: sqlite3.Connection | None = None
        self.is_failing = False

    def iter_chunks(self) -> Iterator[SpooledChunk]:
        """Yield an earlier process's chunks in order of arrival, or none after an I/O error."""
        if not self._path.exists():
            return
        chunks = []  # Buffered, because storing part of a segment would delete its unread rows.
        try:
            for key, sequence, topic, payload, properties, *rest in self._connect().execute(
                "SELECT * FROM chunks ORDER BY rowid"
            ):
                message = Message(topic, payload, json.loads(properties), *rest)
                chunks.append(SpooledChunk(key, sequence, message))
        except sqlite3.OperationalError as error:  # On a full disk, SQLite cannot create its WAL index.
            log.error("cannot read %s, so its chunks are retained until a restart: %s", self._path, error)
            return
        except (sqlite3.DatabaseError, ValueError, TypeError) as error:
            log.error("%s is corrupt, and its remaining chunks are lost: %s", self._path, error)
            self._delete_files()
        yield from chunks

    def write_chunks(self, chunks: Sequence[SpooledChunk]) -> bool:
        """Append the chunks and sync them to disk. Return whether that succeeded."""
        rows = (
            (
                key,
                sequence,
                m.topic,
                m.payload,
                json.dumps(m.properties),
                m.received_at,
                m.nonce,
                m.queued_since,
            )
            for key, sequence, m in chunks
        )
        try:
            with self._connect() as database:
                database.executemany("INSERT INTO chunks VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
        except (sqlite3.Error, OSError) as error:
            if not self.is_failing:
                log.error("cannot write %s, so chunks are joined in memory: %s", self._path, error)
            self.is_failing = True
        else:
            self.is_failing = False
        return not self.is_failing

    def delete_segments(self, segment_keys: Sequence[int]) -> None:
        """Overwrite and delete the segments' chunks. After a failure, deduplication drops them at startup."""
        with suppress(sqlite3.Error, OSError):
            with self._connect() as database:
                database.executemany("DELETE FROM chunks WHERE segment_key = ?", zip(segment_keys))
            if not database.execute("SELECT 1 FROM chunks LIMIT 1").fetchone():
                self._delete_files()  # The write-ahead log would retain audio until the next write.

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _connect(self) -> sqlite3.Connection:
        if self._database is None:
            self._path.touch(0o600)
            database = sqlite3.connect(self._path, check_same_thread=False)
            try:
                if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
                    raise SensordError(f"{self._path} has version {version}: upgrade sensord, or delete it")
                database.executescript(f"""
                    PRAGMA journal_mode = WAL;
                    PRAGMA synchronous = FULL;
                    PRAGMA secure_delete = ON;
                    CREATE TABLE IF NOT EXISTS chunks (
                        segment_key, sequence, topic, payload, properties, received_at, nonce, queued_since
                    );
                    CREATE INDEX IF NOT EXISTS chunks_by_segment ON chunks (segment_key);
                    PRAGMA user_version = {FORMAT_VERSION};
                """)
            except BaseException:
                database.close()
                raise
            self._database = database
        return self._database

    def _delete_files(self) -> None:
        self.close()
        for suffix in ("-wal", "-shm", ""):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
