"""Writes a table as CSV in constant memory."""

import csv
import gzip
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from sensord.util.errors import SensordError
from sensord.util.files import write_atomically
from sensord.util.spreadsheet import escape_formula

TEXT_COLUMNS = (
    "sensor_id",
    "segment_id",
    "model",
    "models",
    "flags",
    "tag",
    "rule",
    "label",
    "daemon",
    "message",
)

Row = Mapping[str, object]


class Table(NamedTuple):
    """Column names, and rows that are read lazily from Redis."""

    columns: Sequence[str]
    rows: Iterable[Row]


def write_csv(table: Table, path: Path) -> int:
    """Write the table, and return its row count. "-" is standard output, and a .gz file is compressed."""
    columns, row_count = set(table.columns), 0
    text_indices = [index for index, column in enumerate(table.columns) if column in TEXT_COLUMNS]
    with _open_output(path) as file:
        writer = csv.writer(file)
        writer.writerow([escape_formula(column) for column in table.columns])
        for row in table.rows:
            if not columns.issuperset(row):
                raise SensordError(f"an entry has fields of no stored model: {sorted(row.keys() - columns)}")
            cells = list(map(row.get, table.columns))
            for index in text_indices:
                text = escape_formula(str(cells[index] or ""))
                # An id such as "-north" is harmless as a formula, but a spreadsheet would display an error.
                cells[index] = f"'{text}" if text.startswith("-") else text
            writer.writerow(cells)
            row_count += 1
    return row_count


@contextmanager
def _open_output(path: Path) -> Iterator[TextIO]:
    if str(path) == "-":
        yield sys.stdout
        return
    with ExitStack() as stack:
        # A regular file is replaced atomically, which is impossible for a pipe or a device.
        is_special = path.exists() and not path.is_file()
        target = path if is_special else stack.enter_context(write_atomically(path.resolve()))
        if path.suffix == ".gz":
            yield stack.enter_context(gzip.open(target, "wt", 5, encoding="utf-8", newline=""))
        else:
            yield stack.enter_context(target.open("w", encoding="utf-8", newline=""))
