"""Paginated reads of Redis streams, and parsing of their rows into entries."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from redis.client import NEVER_DECODE

from sensord.analytics.sums import Thresholds
from sensord.domain.entry import Entry
from sensord.domain.entry_details import EntryDetails
from sensord.domain.measurement import ExtendedLevels
from sensord.domain.timezones import HOUR_MS
from sensord.store.connection import RedisConnection, execute_ignoring_wrong_type

ROWS_PER_PAGE = 1000
MAX_SEGMENT_DURATION_MS = 120_000

StreamRow = tuple[str, dict[str, str]]
StreamIdRange = tuple[tuple[int, int], tuple[int, int]]  # The first and last id, from `parse_stream_id`.


def parse_stream_id(stream_id: str) -> tuple[int, int]:
    """Return the time of writing in Unix milliseconds, and the sequence number within that millisecond."""
    written_at_ms, _, sequence_number = stream_id.partition("-")
    return int(written_at_ms), int(sequence_number or 0)


def iter_stream_rows(connection: RedisConnection, key: str, first: str, last: str) -> Iterator[StreamRow]:
    """Yield the rows with ids from `first` to `last`, inclusive, in the order of writing."""
    while True:
        with connection.use_client() as client:
            page = client.xrange(key, first, last, count=ROWS_PER_PAGE)
        yield from page
        if len(page) < ROWS_PER_PAGE:
            return
        first = f"({page[-1][0]}"


def iter_rows_in_ranges(
    connection: RedisConnection, key: str, id_ranges: Iterable[StreamIdRange]
) -> Iterator[StreamRow]:
    """Yield the rows in the union of `id_ranges`, in the order of writing."""
    next_id = (0, 0)
    for first, last in sorted(id_ranges):
        if last >= next_id:
            bounds = "{}-{}".format(*max(first, next_id)), "{}-{}".format(*last)
            yield from iter_stream_rows(connection, key, *bounds)
            next_id = (last[0], last[1] + 1)


def iter_recorded_rows(
    connection: RedisConnection, sensor_id: str, start_ms: float, end_ms: float
) -> Iterator[StreamRow]:
    """Yield a sensor's rows that were recorded in [start_ms, end_ms), in the order of writing."""
    id_ranges = chain.from_iterable(_read_index(connection, sensor_id, start_ms, end_ms).values())
    return _filter_rows(connection, sensor_id, id_ranges, start_ms, end_ms)


def iter_recorded_hours(
    connection: RedisConnection, sensor_id: str, start_ms: float, end_ms: float
) -> Iterator[Iterator[StreamRow]]:
    """Yield the same rows by UTC hour of recording."""
    for hour, id_ranges in sorted(_read_index(connection, sensor_id, start_ms, end_ms).items()):
        bounds_ms = max(start_ms, hour * HOUR_MS), min(end_ms, (hour + 1) * HOUR_MS)
        yield _filter_rows(connection, sensor_id, id_ranges, *bounds_ms)


def read_thresholds(connection: RedisConnection) -> Thresholds:
    """Return each stored model's thresholds by tag."""
    with connection.use_client() as client:
        return {model: json.loads(text) for model, text in client.hgetall(connection.keys.models).items()}


def parse_rows(rows: Iterable[StreamRow], thresholds: Thresholds, timezone: str) -> Iterator[Entry]:
    """Yield the entries in `rows`, each with its stream id as its identity."""
    for stream_id, fields in rows:
        try:
            yield Entry(
                sensor_id=fields["sensor_id"],
                segment_id=fields["segment_id"],
                recorded_at=int(fields["recorded_at"]),
                received_at=int(fields["received_at"]),
                duration=float(fields["duration"]),
                latitude=_parse_optional_float(fields["latitude"]),
                longitude=_parse_optional_float(fields["longitude"]),
                model=fields["model"],
                flags=tuple(fields["flags"].split(",")) if fields["flags"] else (),
                laeq_dbfs=float(fields["laeq_dbfs"]),
                lamax_dbfs=float(fields["lamax_dbfs"]),
                laeq=_parse_optional_float(fields["laeq"]),
                lamax=_parse_optional_float(fields["lamax"]),
                tags={name: float(value) for name, value in fields.items() if "." in name},
                extended=_parse_extended_levels(fields) if "lceq_dbfs" in fields else None,
                identity=stream_id,
                thresholds=thresholds.get(fields["model"], {}),
                timezone=timezone,
            )
        except (KeyError, ValueError):
            continue  # Another program wrote this row.


def attach_details(connection: RedisConnection, sensor_id: str, entries: Sequence[Entry]) -> list[Entry]:
    """Return entries from `parse_rows` with their stored details and time zones, where they have any."""
    key = connection.keys.get_details_key(sensor_id)
    with connection.use_pipeline() as pipeline:
        for entry in entries:
            pipeline.execute_command("XRANGE", key, entry.identity, entry.identity, **{NEVER_DECODE: []})
        replies = execute_ignoring_wrong_type(pipeline, [])
    return [
        _add_details(entry, rows[0][1]) if rows else entry
        for entry, rows in zip(entries, replies, strict=True)
    ]


def _read_index(
    connection: RedisConnection, sensor_id: str, start_ms: float, end_ms: float
) -> dict[int, list[StreamIdRange]]:
    """Return, for each hour of recording in the range, the stream id ranges that contain its entries."""
    with connection.use_client() as client:
        stored_index = client.hgetall(connection.keys.get_index_key(sensor_id))
    index = defaultdict(list)
    for field, stream_ids in stored_index.items():
        hour, (first, last) = int(field.split(":")[0]), map(parse_stream_id, stream_ids.split())
        if start_ms - HOUR_MS < hour * HOUR_MS < end_ms:
            index[hour].append((first, last))
    return index


def _filter_rows(
    connection: RedisConnection,
    sensor_id: str,
    id_ranges: Iterable[StreamIdRange],
    start_ms: float,
    end_ms: float,
) -> Iterator[StreamRow]:
    rows = iter_rows_in_ranges(connection, connection.keys.get_entries_key(sensor_id), id_ranges)
    return (row for row in rows if start_ms <= int(row[1].get("recorded_at", -1)) < end_ms)


def _add_details(entry: Entry, fields: Mapping[bytes, bytes]) -> Entry:
    details = EntryDetails.from_bytes(fields[b"details"]) if fields[b"details"] else None
    return replace(entry, timezone=fields[b"timezone"].decode(), details=details)


def _parse_extended_levels(fields: Mapping[str, str]) -> ExtendedLevels:
    bands = tuple(float(level) for level in fields["third_octaves_dbfs"].split(",") if level)
    return ExtendedLevels(float(fields["lceq_dbfs"]), float(fields["lcpeak_dbfs"]), bands)


def _parse_optional_float(text: str) -> float | None:
    return float(text) if text else None
