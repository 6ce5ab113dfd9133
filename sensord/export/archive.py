"""The archive of entries: one CSV file per UTC day of writing.

A day of writing receives no more entries after it ends. If entries were partitioned by the day of
recording, a backlog that arrived after the export would never be archived.
"""

import sys
from collections.abc import Iterator, Sequence
from datetime import UTC
from pathlib import Path

from sensord.domain.entry import ENTRY_FIELDS
from sensord.domain.timezones import DAY_MS, to_local_time
from sensord.export.csv_file import Table, write_csv
from sensord.export.tables import list_optional_entry_columns
from sensord.store.connection import RedisConnection, execute_ignoring_wrong_type
from sensord.store.reader import Reader
from sensord.store.streams import iter_stream_rows, parse_stream_id

PARTIAL_SUFFIX = ".partial.csv.gz"
KEYS_PER_SCAN = 10_000


def archive_days(reader: Reader, directory: Path, retention_ms: int) -> Iterator[tuple[Path, int]]:
    """Write a file for each completed day that has none, and yield its path and row count.

    A day that began more than `retention_ms` ago may have lost entries, and its file has PARTIAL_SUFFIX.
    """
    connection = reader.connection
    # The sensor set would miss a sensor that was removed from it.
    with connection.use_client() as client:
        keys = sorted(set(client.scan_iter(connection.keys.get_entries_pattern(), KEYS_PER_SCAN, "stream")))
    sensor_ids = [connection.keys.parse_sensor_id(key) for key in keys]
    today, day = connection.get_time_ms() // DAY_MS, 0
    columns = [*ENTRY_FIELDS, *list_optional_entry_columns(reader, sensor_ids)]
    while (day := _find_next_day(connection, keys, day)) < today:
        name = f"entries-{to_local_time(day * DAY_MS, UTC):%Y-%m-%d}"
        complete_path, path = directory / f"{name}.csv.gz", directory / f"{name}{PARTIAL_SUFFIX}"
        is_retained = day * DAY_MS >= connection.get_time_ms() - retention_ms
        if not complete_path.exists() and (is_retained or not path.exists()):
            first, last = str(day * DAY_MS), str((day + 1) * DAY_MS - 1)
            rows = (row for key in keys for _, row in iter_stream_rows(connection, key, first, last))
            row_count = write_csv(Table(columns, rows), path)
            # Checked again, because entries can expire while the file is written.
            if day * DAY_MS >= connection.get_time_ms() - retention_ms:
                path = path.replace(complete_path)
            yield path, row_count
        day += 1


def _find_next_day(connection: RedisConnection, keys: Sequence[str], day: int) -> int:
    """Return the first day, from `day` on, on which an entry was written."""
    with connection.use_pipeline() as pipeline:
        for key in keys:
            pipeline.xrange(key, day * DAY_MS, count=1)
        first_ids = [rows[0][0] for rows in execute_ignoring_wrong_type(pipeline, []) if rows]
    return min((parse_stream_id(stream_id)[0] // DAY_MS for stream_id in first_ids), default=sys.maxsize)
