"""CSV files with an audio file column: parsing of spreadsheet exports, and formula-safe writing."""

import csv
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Self, TextIO

import numpy as np
from numpy.typing import NDArray

from sensord.util.errors import DatasetError
from sensord.util.files import write_atomically
from sensord.util.spreadsheet import escape_formula, strip_formula_escape

FILE_COLUMNS = ("audio_filename", "fname", "slice_file_name", "filename", "file_name", "file", "path")
DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 30
BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
# A column is stored as one string, because millions of small strings use several times the memory.
CELL_SEPARATOR = "\r"  # Never occurs in a cell: universal newline mode converts it to "\n".
SAMPLE_CELL_COUNT = 100
ROWS_PER_BLOCK = 256  # Small enough for a block to stay in the CPU cache while it is transposed.


@dataclass(frozen=True, eq=False)
class Table:
    """The cells of a CSV file, by column. A column's name is the `normalize_name` of its title."""

    path: Path
    titles: dict[str, str]
    columns: dict[str, str]
    line_numbers: list[int]  # For every row of the file.
    rows: Sequence[int]  # The indices of the rows that remain after filtering.

    def __len__(self) -> int:
        return len(self.rows)

    def find_column(self, *columns: str) -> str | None:
        """Return the first of `columns` that exists."""
        return next((column for column in columns if column in self.columns), None)

    def get_strings(self, *columns: str) -> list[str]:
        """Return the cells of the first of `columns` that exists, or empty strings if none does."""
        if (column := self.find_column(*columns)) is None:
            return [""] * len(self)
        cells = list(map(str.strip, self._get_cells(column)))
        return list(map(strip_formula_escape, cells)) if "'" in self.columns[column] else cells

    def parse_numbers(self, column: str) -> NDArray[np.float64]:
        """Return the values of `column`, with NaN for empty cells."""
        if column not in self.columns:
            return np.full(len(self), np.nan)
        cells = self._get_cells(column)
        # Distinct values (probabilities) are parsed in bulk. Repeated ones (votes) are faster to look up.
        if len(set(cells[:SAMPLE_CELL_COUNT])) > SAMPLE_CELL_COUNT / 2:
            with suppress(ValueError):
                return np.array(cells, float)
        values = {}
        for cell in dict.fromkeys(cells):
            try:
                values[cell] = _parse_number(cell)
            except ValueError:
                raise self._make_cell_error(cells.index(cell), column, "a number") from None
        return np.fromiter(map(values.__getitem__, cells), float, len(cells))

    def filter_rows(self, mask: NDArray[np.bool_]) -> Self:
        return replace(self, rows=np.array(self.rows)[mask].tolist())

    def check_column(self, column: str, is_valid: NDArray[np.bool_], expected: str) -> None:
        """Raise `DatasetError` for the first cell where `is_valid` is false."""
        if not is_valid.all():
            raise self._make_cell_error(int(is_valid.argmin()), column, expected)

    def format_location(self, row: int) -> str:
        return f"{self.path}, line {self.line_numbers[self.rows[row]]}"

    def _make_cell_error(self, row: int, column: str, expected: str) -> DatasetError:
        title, cell = self.titles[column], self._get_cells(column)[row]
        return DatasetError(f"{self.format_location(row)}: {title} is {cell!r}, but must be {expected}")

    def _get_cells(self, column: str) -> list[str]:
        cells = self.columns[column].split(CELL_SEPARATOR)
        return cells if len(cells) == len(self) else [cells[row] for row in self.rows]


def normalize_name(text: str) -> str:
    """Normalize the case, Unicode form, separators and trailing period of a column title or label."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", text).casefold().strip().rstrip("."))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file for reading, and convert I/O and decoding errors to `DatasetError`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise DatasetError(f"{path} is not UTF-8 text; save it as UTF-8 (in Excel, CSV UTF-8)") from error
    except OSError as error:
        raise DatasetError(f"cannot read {path}: {error.strerror}") from error


def read_table(path: Path) -> Table:
    """Read a CSV file. The header is the first line that contains one of `FILE_COLUMNS`."""
    with open_text(path) as file:
        header, delimiter, header_line = _parse_header(file)
        if not header:
            raise DatasetError(f"{path} has no audio file column; expected one of {', '.join(FILE_COLUMNS)}")
        rows, line_numbers, blocks = _parse_rows(file, header, delimiter, header_line), list[int](), []
        while block := list(islice(rows, ROWS_PER_BLOCK)):
            block_line_numbers, cells = zip(*block, strict=True)
            line_numbers += block_line_numbers
            blocks.append(list(map(CELL_SEPARATOR.join, zip(*cells, strict=True))))
    if not line_numbers:
        raise DatasetError(f"{path} has no rows under its header")
    header = [strip_formula_escape(title.strip()) for title in header]
    names = list(map(normalize_name, header))
    if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DatasetError(f"{path} has several columns called {duplicates[0]}")
    titles = {name: title for name, title in zip(names, header, strict=True) if name}
    columns = {name: CELL_SEPARATOR.join(parts) for name, *parts in zip(names, *blocks, strict=True) if name}
    return Table(path, titles, columns, line_numbers, range(len(line_numbers)))


def read_header(path: Path) -> list[str]:
    """Return the column titles that `read_table` would find, or an empty list."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return [strip_formula_escape(title.strip()) for title in _parse_header(file)[0]]


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Replace a CSV file atomically. Formula-like text is escaped, and unescaped by `read_table`."""
    with write_atomically(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for row in chain([header], rows):
            writer.writerow([escape_formula(cell) if isinstance(cell, str) else cell for cell in row])


def raise_if_problems(summary: str, problems: Sequence[str]) -> None:
    if problems:
        raise DatasetError("\n  ".join([f"{summary} ({len(problems)}):", *problems]))


def _parse_header(lines: Iterator[str]) -> tuple[list[str], str, int]:
    """Consume `lines` through the header, and return its titles, delimiter and line number."""
    for line_number, line in enumerate(islice(lines, MAX_HEADER_LINE), 1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            if {normalize_name(cell.strip(' "\n')) for cell in line.split(delimiter)} & set(FILE_COLUMNS):
                header_text = line.rstrip(f"{delimiter} \n")
                reader = csv.reader([header_text], delimiter=delimiter, skipinitialspace=True)
                return next(reader), delimiter, line_number
    return [], "", 0


def _parse_rows(
    file: TextIO, header: list[str], delimiter: str, offset: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and cells, padded to the header. Skip empty rows and repeated headers."""
    reader, width = csv.reader(file, delimiter=delimiter, skipinitialspace=True), len(header)
    try:
        for row in reader:
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise csv.Error(f"{len(row)} cells for {width} columns; quote cells with {delimiter!r}")
                row = row[:width] + [""] * (width - len(row))
            if row != header and any(map(str.strip, row)):
                yield offset + reader.line_num, row
    except csv.Error as error:
        raise DatasetError(f"{file.name}, line {offset + reader.line_num}: {error}") from error


def _parse_number(cell: str) -> float:
    # A comma is a decimal separator: only the year reaches 1000, and it is checked to be an integer.
    cell = cell.strip().casefold().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if cell in MISSING_VALUES:
        return math.nan
    return BOOLEAN_VALUES[cell] if cell in BOOLEAN_VALUES else float(cell)
