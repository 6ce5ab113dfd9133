"""The outbox's rows: JSON objects, compressed one by one so that damage to a row affects no other."""

import base64
import errno
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sensord.domain.entry import Entry, Outcome, Rejection
from sensord.domain.entry_details import EntryDetails
from sensord.domain.measurement import ExtendedLevels

READ_BLOCK_BYTES = 4096

# These map each stored key, which must not change, to its attribute.
_COMMON_KEYS = {"sensor_id": "sensor_id", "received_at": "received_at", "identity": "identity"}
_REJECTION_KEYS = _COMMON_KEYS | {"topic": "topic", "reason": "reason", "detail": "detail"}
_ENTRY_KEYS = _COMMON_KEYS | {
    "segment_id": "segment_id",
    "recorded_at": "recorded_at",
    "duration": "duration",
    "latitude": "latitude",
    "longitude": "longitude",
    "model": "model",
    "flags": "flags",
    "laeq_dbfs": "laeq_dbfs",
    "lamax_dbfs": "lamax_dbfs",
    "laeq": "laeq",
    "lamax": "lamax",
    "tags": "tags",
    "thresholds": "thresholds",
    "timezone": "timezone",
    "seq": "seq",
    "boot_id": "boot_id",
}


class Compression(NamedTuple):
    """A checksummed container of DEFLATE data: its first bytes, and zlib's `wbits` for it."""

    magic: bytes
    wbits: int


GZIP, ZLIB = Compression(b"\x1f\x8b\x08", 31), Compression(b"\x78\x9c", 15)


def pack_outcome(outcome: Outcome) -> bytes:
    """Return a gzip member that contains one line of JSON."""
    keys = _REJECTION_KEYS if isinstance(outcome, Rejection) else _ENTRY_KEYS
    values = {key: getattr(outcome, attribute) for key, attribute in keys.items()}
    if isinstance(outcome, Entry):
        values |= _serialize_v2_fields(outcome)
    line = json.dumps(values, separators=(",", ":"), default=dict) + "\n"
    return zlib.compress(line.encode(), wbits=GZIP.wbits)


def parse_outcome(row: bytes) -> Outcome | None:
    """Return the outcome in a decompressed row of any version, or None if the row is not one."""
    try:
        values = json.loads(row)
        if "reason" in values:
            return Rejection(**{attribute: values[key] for key, attribute in _REJECTION_KEYS.items()})
        values["flags"] = tuple(values["flags"])
        attributes = {attribute: values[key] for key, attribute in _ENTRY_KEYS.items()}
        return Entry(**attributes, **_parse_v2_fields(values))
    except (LookupError, TypeError, ValueError):
        return None


def _serialize_v2_fields(entry: Entry) -> dict[str, Any]:
    values: dict[str, Any] = {"seq_count": entry.seq_count}
    if entry.details:
        values["details"] = base64.b64encode(entry.details.to_bytes()).decode()
    if levels := entry.extended:
        values["extended"] = [levels.lceq_dbfs, levels.lcpeak_dbfs, *levels.third_octaves_dbfs]
    return values


def _parse_v2_fields(values: dict[str, Any]) -> dict[str, Any]:
    attributes: dict[str, Any] = {"seq_count": values.get("seq_count", 1)}
    if "details" in values:
        attributes["details"] = EntryDetails.from_bytes(base64.b64decode(values["details"]))
    if levels := values.get("extended"):
        attributes["extended"] = ExtendedLevels(levels[0], levels[1], tuple(levels[2:]))
    return attributes


def iter_intact_rows(data: bytes, compression: Compression) -> Iterator[bytes]:
    """Yield every row in `data` that has a valid checksum, decompressed. All other bytes are skipped."""
    end = 0
    while (start := data.find(compression.magic, end)) >= 0:
        decompressor, row, end = zlib.decompressobj(compression.wbits), b"", start
        try:
            while not decompressor.eof and (block := data[end : end + READ_BLOCK_BYTES]):
                row += decompressor.decompress(block)
                end += len(block) - len(decompressor.unused_data)
        except zlib.error:
            pass
        if decompressor.eof:
            yield row
        else:
            end = start + 1


def read_readable_blocks(path: Path) -> bytes:
    """Return the file's content, with zeros for blocks that the disk cannot read. It may be missing."""
    blocks = []
    try:
        with path.open("rb", buffering=0) as file:
            for offset in range(0, path.stat().st_size, READ_BLOCK_BYTES):
                try:
                    file.seek(offset)
                    blocks.append(file.read(READ_BLOCK_BYTES))
                except OSError as error:
                    if error.errno not in (errno.EIO, errno.EBADMSG):
                        raise
                    blocks.append(bytes(READ_BLOCK_BYTES))
    except FileNotFoundError:
        return b""
    return b"".join(blocks)
