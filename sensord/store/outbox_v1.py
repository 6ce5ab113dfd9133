"""Reads a version 1 outbox: an SQLite table of zlib-compressed rows. It needs no free disk space."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import xxhash

from sensord.store.outbox_rows import ZLIB, iter_intact_rows, read_readable_blocks

DATABASE_NAME = "outbox.sqlite"
# Without space for the WAL index, only `immutable` can read the database. It ignores the WAL.
URI_OPTIONS = ("mode=ro", "immutable=1")
# SQLite's error messages can quote a damaged schema, which need not be UTF-8.
DATABASE_ERRORS = (sqlite3.Error, UnicodeError, MemoryError)


def list_database_files(path: Path) -> list[Path]:
    """Return the paths of the write-ahead log (WAL), its index and the database."""
    return [Path(f"{path}{suffix}") for suffix in ("-wal", "-shm", "")]


def count_database_rows(path: Path) -> int | None:
    """Return the number of rows, or None if the database's structure is damaged."""
    for option in URI_OPTIONS:
        with suppress(*DATABASE_ERRORS), closing(_connect_database(path, option)) as database:
            if database.execute("PRAGMA quick_check(1)").fetchone() == ("ok",):
                return int(database.execute("SELECT count(packed) FROM outcomes").fetchone()[0])
    return None


def iter_database_rows(path: Path, row_count: int | None) -> Iterator[bytes]:
    """Yield each intact row once, decompressed. `row_count` is from `count_database_rows`.

    SQLite stops at a damaged page and ignores a WAL from its first damaged frame, so the files' bytes are
    searched as well. That can find rows that were already replayed, which deduplication then drops.
    """
    digests: set[int] = set()

    def iter_new_rows(data: bytes) -> Iterator[bytes]:
        for row in iter_intact_rows(data, ZLIB):
            if (digest := xxhash.xxh3_64_intdigest(row)) not in digests:
                digests.add(digest)
                yield row

    wal_path, _, _ = list_database_files(path)
    for option in URI_OPTIONS:
        with suppress(*DATABASE_ERRORS), closing(_connect_database(path, option)) as database:
            for [packed] in database.execute("SELECT CAST(packed AS BLOB) FROM outcomes ORDER BY id"):
                yield from iter_new_rows(packed or b"")
            break
    if len(digests) != row_count:
        yield from iter_new_rows(read_readable_blocks(path))
    yield from iter_new_rows(read_readable_blocks(wal_path))


def _connect_database(path: Path, option: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?{option}", uri=True, check_same_thread=False)
