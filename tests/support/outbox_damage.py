"""Outboxes of both versions with seeded damage, and the rows that must survive it."""

import json
import random
import sqlite3
import zlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from sensord.domain.entry import Outcome
from sensord.store.outbox import Outbox
from sensord.store.outbox_rows import pack_outcome
from tests.support.entries import make_entry

SECTOR_BYTES = 512
DAMAGE_KINDS = ("zeroed sector", "random sector", "flipped bit", "truncation")
OUTBOX_KINDS = ("v2", "v1", "v1 after a crash")


@dataclass(frozen=True)
class OutboxImage:
    """An intact outbox: its files by path relative to the state directory, and its rows by segment id."""

    files: dict[Path, bytes]
    rows: dict[str, bytes]

    def write_damaged_copy(self, state_dir: Path, seed: int) -> set[str]:
        """Write the files with one damaged, and return the segment ids whose bytes are intact."""
        generator, files = random.Random(seed), dict(self.files)
        path = generator.choices(list(files), [len(data) for data in files.values()])[0]
        data = bytearray(files[path])
        # One in five is in the first page, which has SQLite's header and schema.
        position = generator.randrange(min(len(data), 4096) if seed % 5 == 0 else len(data))
        start = position - position % SECTOR_BYTES
        length = min(SECTOR_BYTES, len(data) - start)
        match generator.choice(DAMAGE_KINDS):
            case "zeroed sector":
                data[start : start + length] = bytes(length)
            case "random sector":
                data[start : start + length] = generator.randbytes(length)
            case "flipped bit":
                data[position] ^= 1 << generator.randrange(8)
            case "truncation":
                del data[position:]
        files[path] = bytes(data)
        for path, content in files.items():
            (state_dir / path).parent.mkdir(parents=True, exist_ok=True)
            (state_dir / path).write_bytes(content)
        return {name for name, row in self.rows.items() if any(row in content for content in files.values())}


def create_outbox_image(kind: str, directory: Path, row_count: int = 40) -> OutboxImage:
    """Build an outbox of one of OUTBOX_KINDS in the empty `directory`, with consecutive segments."""
    entries = [
        make_entry(1_780_000_000_000 + 10_000 * index, segment_id=str(index), identity=f"identity-{index}")
        for index in range(row_count)
    ]
    if kind == "v2":
        rows = [pack_outcome(entry) for entry in entries]
        for half in (entries[: row_count // 2], entries[row_count // 2 :]):
            Outbox(directory, 10**9).put_outcomes(half)
        files = _read_files(directory)
    else:
        rows = [_pack_v1_row(entry) for entry in entries]
        files = _write_v1_database(directory, rows, is_crashed=kind != "v1")
    return OutboxImage(files, {entry.segment_id: row for entry, row in zip(entries, rows, strict=True)})


def _pack_v1_row(outcome: Outcome) -> bytes:
    keys = "sensor_id received_at identity segment_id recorded_at duration latitude longitude model flags"
    keys += " laeq_dbfs lamax_dbfs laeq lamax tags thresholds timezone seq boot_id"
    return zlib.compress(json.dumps({key: getattr(outcome, key) for key in keys.split()}).encode())


def _write_v1_database(directory: Path, rows: Sequence[bytes], *, is_crashed: bool) -> dict[Path, bytes]:
    """Return the files. After a crash, the second half of the rows is only in the write-ahead log."""
    with closing(sqlite3.connect(directory / "outbox.sqlite", isolation_level=None)) as database:
        database.executescript("""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = OFF;
            CREATE TABLE outcomes (id INTEGER PRIMARY KEY, packed BLOB NOT NULL);
            PRAGMA user_version = 1;
        """)
        for index, row in enumerate(rows):
            database.execute("INSERT INTO outcomes (packed) VALUES (?)", (row,))
            if index == len(rows) // 2:
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if is_crashed:
            return _read_files(directory)
    return _read_files(directory)


def _read_files(directory: Path) -> dict[Path, bytes]:
    return {path.relative_to(directory): path.read_bytes() for path in sorted(directory.rglob("*.*"))}
