"""Parsing labels from one presence column per tag, as in SONYC-UST, or from one column of tag names."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np
from numpy.typing import NDArray

from sensord.domain.taxonomy import Taxonomy, expand_labels, propagate_to_parents
from sensord.util.errors import DatasetError
from trainer.data.clips import find_verified_rows, parse_clips
from trainer.data.dataset import ABSENT, CSV_UNKNOWN, PRESENT, UNKNOWN, Dataset, Labels
from trainer.data.table import Table, normalize_name
from trainer.data.taxonomies import build_tag_index, get_categories, infer_taxonomy, validate_taxonomy

log = logging.getLogger(__name__)

LABEL_COLUMNS = ("label", "labels", "category", "class", "tag", "tags")
PRESENCE_SUFFIX = re.compile(r"[\s_-]+presence$", re.IGNORECASE)
LABEL_SEPARATORS = re.compile(r"[,;|]")
MAX_RARE_LABEL_COUNT = 2


def has_labels(table: Table) -> bool:
    return bool(table.find_column(*LABEL_COLUMNS) or _find_presence_columns(table))


def is_label_header(titles: Sequence[str]) -> bool:
    return any(normalize_name(title) in LABEL_COLUMNS or PRESENCE_SUFFIX.search(title) for title in titles)


def parse_dataset(table: Table, taxonomy: Taxonomy | None) -> tuple[Dataset, list[str]]:
    """Return the dataset, with unresolved paths, and an error message for each invalid label."""
    clips, clip_indices = parse_clips(table)
    if tags := _find_presence_columns(table):
        taxonomy = taxonomy or infer_taxonomy(tags.values())
        votes, problems = _parse_presence_columns(table, tags, taxonomy)
        # There is one row per annotator. A verified row overrides the others.
        verified = find_verified_rows(table)
        labels = _average_by_clip(votes[verified], clip_indices[verified], len(clips))
        labels = np.where(np.isnan(labels), _average_by_clip(votes, clip_indices, len(clips)), labels)
        return Dataset(taxonomy, clips, labels), problems
    if not (column := table.find_column(*LABEL_COLUMNS)):
        raise DatasetError(
            f"{table.path} has no labels: expected a column named {', '.join(LABEL_COLUMNS)}, "
            "or columns like 1_engine_presence"
        )
    cells, locations = table.get_strings(column), [table.format_location(row) for row in range(len(table))]
    taxonomy = taxonomy or infer_label_taxonomy(cells)
    votes, problems = parse_label_cells(cells, locations, taxonomy)
    labels = np.full((len(clips), len(taxonomy.keys)), UNKNOWN, np.float32)
    np.fmax.at(labels, clip_indices, votes)
    if single_label := column not in ("labels", "tags") and is_single_label(labels, taxonomy):
        problems += [f"{locations[row]}: no label" for row, cell in enumerate(cells) if not cell]
    return Dataset(taxonomy, clips, labels, single_label), problems


def is_single_label(labels: Labels, taxonomy: Taxonomy) -> bool:
    return not taxonomy.fine and bool(labels.sum(axis=1).max() <= 1)


def parse_label_cells(cells: list[str], locations: list[str], taxonomy: Taxonomy) -> tuple[Labels, list[str]]:
    """Return (cells, keys) labels, where unlisted tags are absent, and an error for each invalid name."""
    tag_index = build_tag_index(taxonomy)
    labels = np.zeros((len(cells), len(taxonomy.keys)), np.float32)
    invalid_rows: dict[str, list[int]] = {}
    for row, cell in enumerate(cells):
        for name in [cell] if normalize_name(cell) in tag_index else _split_cell(cell):
            if normalize_name(name) in tag_index:
                labels[row, tag_index[normalize_name(name)]] = PRESENT
            else:
                invalid_rows.setdefault(name, []).append(row)
    problems = [
        f"{locations[rows[0]]}: the label {name!r} is not in the taxonomy"
        + (f" ({len(rows)} clips)" if len(rows) > 1 else "")
        for name, rows in invalid_rows.items()
    ]
    expand_labels(labels, taxonomy)
    return labels, problems


def infer_label_taxonomy(cells: Sequence[str]) -> Taxonomy:
    """Return a flat taxonomy of the labels in alphabetical order, each in its most frequent spelling."""
    counts = Counter(name for cell in cells for name in _split_cell(cell))
    spellings = {normalize_name(name): name for name, _ in reversed(counts.most_common())}
    if not spellings:
        raise DatasetError("every label is empty")
    frequent_names = [name for name in spellings.values() if counts[name] > MAX_RARE_LABEL_COUNT]
    for name in spellings.values():
        if name not in frequent_names and (matches := get_close_matches(name, frequent_names, 1, 0.85)):
            log.warning("The rare label %r becomes a separate class. Is it a typo for %r?", name, matches[0])
    return validate_taxonomy({"coarse": [spellings[name] for name in sorted(spellings)]}, "the labels")


def _split_cell(cell: str) -> list[str]:
    return [name.strip() for name in LABEL_SEPARATORS.split(cell) if name.strip()]


def _find_presence_columns(table: Table) -> dict[str, str]:
    """Return the tag title of each presence column, by column name."""
    matches = {column: PRESENCE_SUFFIX.search(title) for column, title in table.titles.items()}
    return {column: match.string[: match.start()] for column, match in matches.items() if match}


def _parse_presence_columns(
    table: Table, tags: dict[str, str], taxonomy: Taxonomy
) -> tuple[Labels, list[str]]:
    tag_index, problems = build_tag_index(taxonomy), []
    votes = np.full((len(table), len(taxonomy.keys)), UNKNOWN, np.float32, order="F")  # Accessed by column.
    for column, tag in tags.items():
        if normalize_name(tag) not in tag_index:
            problems.append(f"{table.path}: the column {table.titles[column]} is not in the taxonomy")
            continue
        values = table.parse_numbers(column)
        is_valid = np.isnan(values) | (values == CSV_UNKNOWN) | ((values >= 0) & (values <= 1))
        table.check_column(column, is_valid, "from 0 to 1, or -1 for unlabeled")
        if (values > 0).any() and not (values <= 0).any():  # With only positives, a blank is ambiguous.
            table.check_column(column, ~np.isnan(values), "0 for absent, or -1 for unlabeled")
        votes[:, tag_index[normalize_name(tag)]] = np.where(values == CSV_UNKNOWN, UNKNOWN, values)
    # An unlabeled coarse tag is derived from its fine tags. An explicit value is never overridden.
    derived = votes.copy("F")
    propagate_to_parents(derived, taxonomy)
    for category in get_categories(taxonomy):
        if category.fine:
            derived[(votes[:, category.fine] == ABSENT).all(axis=1), category.column] = ABSENT
    return np.where(np.isnan(votes), derived, votes), problems


def _average_by_clip(votes: Labels, clip_indices: NDArray[np.intp], clip_count: int) -> Labels:
    """Reduce (rows, keys) to (clips, keys) by the mean of the known votes, or UNKNOWN if there are none."""
    sums = np.stack([np.bincount(clip_indices, column, clip_count) for column in np.fmax(votes, 0).T], 1)
    counts = np.stack([np.bincount(clip_indices, column, clip_count) for column in ~np.isnan(votes).T], 1)
    return np.where(counts > 0, sums / counts.clip(1), UNKNOWN).astype(np.float32)
