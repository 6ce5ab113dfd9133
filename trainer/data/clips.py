"""Parsing the clip metadata columns of a table: split, group, time, position and verification."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sensord.domain.context import Context
from trainer.data.dataset import Clip
from trainer.data.table import FILE_COLUMNS, Table, normalize_name

GROUP_COLUMNS = ("group", "sensor_id", "fsid", "src_file", "freesound_id")
SPLIT_ALIASES = {
    **dict.fromkeys(["", "train", "training"], "train"),
    **dict.fromkeys(["validate", "validation", "valid", "val"], "validate"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
TIME_RANGES = {"year": (1900, 9999), "week": (0, 53), "day": (0, 6), "hour": (0, 23)}


def parse_clips(table: Table) -> tuple[tuple[Clip, ...], NDArray[np.intp]]:
    """Return the distinct clips, with unresolved paths, and the clip index of each row."""
    names, name_column = table.get_strings(*FILE_COLUMNS), table.find_column(*FILE_COLUMNS) or ""
    table.check_column(name_column, np.array(names) != "", "the name of an audio file")
    index_by_name = {name: index for index, name in enumerate(dict.fromkeys(names))}
    clip_indices = np.array([index_by_name[name] for name in names], np.intp)
    first_rows = np.unique(clip_indices, return_index=True)[1]

    splits = _parse_splits(table)
    table.check_column("split", splits == splits[first_rows][clip_indices], "equal in all rows of a clip")
    verified = np.bincount(clip_indices, find_verified_rows(table)) > 0
    weights = table.parse_numbers("sample_weight")
    table.check_column("sample_weight", ~(weights < 0) & ~np.isinf(weights), "0 or more")
    paths, captures = table.get_strings("audio_path"), table.get_strings("capture")
    groups, folds = table.get_strings(*GROUP_COLUMNS), _parse_integers(table, "fold", 0, 9999)
    time_columns = [_parse_integers(table, column, *limits) for column, limits in TIME_RANGES.items()]
    times, positions = list(zip(*time_columns, strict=True)), _parse_positions(table)
    clips = tuple(
        Clip(
            name=names[row],
            path=Path((paths[row] or names[row]).replace("\\", "/")),
            split=str(splits[row]),
            group=groups[row],
            context=Context(*times[row], *positions[row]),
            verified=bool(verified[index]),
            fold=folds[row],
            weight=None if math.isnan(weights[row]) else float(weights[row]),
            capture=captures[row],
        )
        for index, row in enumerate(first_rows.tolist())
    )
    return clips, clip_indices


def find_verified_rows(table: Table) -> NDArray[np.bool_]:
    """Return a mask of the ground-truth rows: all rows if there is no verification or annotator column."""
    if column := table.find_column("manually_verified", "verified"):
        flags = np.nan_to_num(table.parse_numbers(column))
        table.check_column(column, np.isin(flags, (0, 1)), "0 or 1")
        return np.equal(flags, 1)
    if table.find_column("annotator_id"):
        return np.isin(table.get_strings("annotator_id"), ("0", "0.0", "0,0"))
    return np.ones(len(table), bool)


def _parse_splits(table: Table) -> NDArray[np.str_]:
    cells = table.get_strings("split")
    split_by_cell = {cell: SPLIT_ALIASES.get(normalize_name(cell), "") for cell in set(cells)}
    splits = np.array([split_by_cell[cell] for cell in cells])
    table.check_column("split", splits != "", "train, validate or test")
    return splits


def _parse_integers(table: Table, column: str, minimum: int, maximum: int) -> list[int | None]:
    values = table.parse_numbers(column)
    is_missing = np.isnan(values) | (values == -1)
    is_valid = (minimum <= values) & (values <= maximum) & (values == values.round())
    table.check_column(column, is_missing | is_valid, f"an integer from {minimum} to {maximum}")
    return [None if value < 0 else value for value in np.where(is_missing, -1, values).astype(int).tolist()]


def _parse_positions(table: Table) -> list[tuple[float, float] | tuple[None, None]]:
    latitudes, longitudes = table.parse_numbers("latitude"), table.parse_numbers("longitude")
    table.check_column("latitude", ~(abs(latitudes) > 90), "from -90 to 90")
    table.check_column("longitude", ~(abs(longitudes) > 180), "from -180 to 180")
    positions = zip(latitudes.tolist(), longitudes.tolist(), strict=True)
    # Empty cells are NaN, and a GPS receiver without a fix reports (0, 0).
    return [(lat, lon) if abs(lat) + abs(lon) > 0 else (None, None) for lat, lon in positions]
