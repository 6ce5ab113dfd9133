"""Prediction files: the DCASE CSV format, with one column per tag, and Kaggle's submission format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np

from sensord.domain.taxonomy import Taxonomy
from sensord.util.errors import DatasetError
from trainer.data import taxonomies
from trainer.data.dataset import Dataset
from trainer.data.runs import OUT_OF_FOLD_FILE
from trainer.data.table import FILE_COLUMNS, Table, normalize_name, read_header, read_table, write_table
from trainer.scoring.precision import Floats
from trainer.scoring.provenance import write_training_names
from trainer.scoring.ranking import TOP_K, rank_classes


@dataclass(frozen=True, eq=False)
class Predictions:
    path: Path
    names: tuple[str, ...]
    taxonomy: Taxonomy
    probabilities: Floats  # (clips, taxonomy.keys); NaN for a tag that the file lacks.

    def align_rows(self, names: Sequence[str], allowed_extra_names: Sequence[str] = ()) -> Floats:
        """Return the rows for `names`, in order. The file must have no others but `allowed_extra_names`."""
        actual, expected, extra = self.names, names, allowed_extra_names
        if not set(actual) & set(expected) and len(set(stems := _get_stems(actual))) == len(actual):
            # The names differ in their directories or file extensions.
            actual, expected, extra = stems, _get_stems(expected), _get_stems(extra)
        rows = {name: row for row, name in enumerate(actual)}
        errors = {"lacks": set(expected) - set(actual), "has unknown": set(actual) - {*expected, *extra}}
        if causes := [f"{error} clips: {_format_names(clips)}" for error, clips in errors.items() if clips]:
            raise DatasetError(f"{self.path} {'; and it '.join(causes)}")
        if len(set(expected)) < len(set(names)):
            raise DatasetError(f"{self.path} has clip names that are ambiguous without their directories")
        return self.probabilities[[rows[name] for name in expected]]


def read_predictions(path: Path, taxonomy: Taxonomy | None = None) -> Predictions:
    """Read a file with columns such as 1_engine. The default taxonomy is inferred from the columns."""
    return read_prediction_files([path], taxonomy)[0]


def read_prediction_files(paths: Sequence[Path], taxonomy: Taxonomy | None = None) -> list[Predictions]:
    """Read files with one taxonomy: by default the largest one inferred from any of them."""
    tables = [read_table(path) for path in paths]
    taxonomy = taxonomy or max(map(_infer_taxonomy, tables), key=lambda inferred: len(inferred.keys))
    return [_parse_predictions(table, taxonomy) for table in tables]


def _parse_predictions(table: Table, taxonomy: Taxonomy) -> Predictions:
    names = table.get_strings(*FILE_COLUMNS)
    first_rows = {name: row for row, name in reversed(list(enumerate(names)))}
    is_unique = np.array([bool(name) and first_rows[name] == row for row, name in enumerate(names)])
    table.check_column(table.find_column(*FILE_COLUMNS) or "", is_unique, "a unique name")
    probabilities = np.full((len(table), len(taxonomy.keys)), np.nan)
    for column, index in _map_tag_columns(table, taxonomy).items():
        values = probabilities[:, index] = table.parse_numbers(column)
        table.check_column(column, (values >= 0) & (values <= 1), "a probability from 0 to 1")
    return Predictions(table.path, tuple(names), taxonomy, probabilities)


def read_out_of_fold(run: Path, training: Dataset) -> Floats:
    """Return a run's prediction for each training clip, from the fold that held the clip out."""
    if not (run / OUT_OF_FOLD_FILE).exists():
        raise DatasetError(f"{run} has no {OUT_OF_FOLD_FILE}; train it with several folds (--set folds=5)")
    return read_predictions(run / OUT_OF_FOLD_FILE, training.taxonomy).align_rows(training.names)


def write_predictions(
    path: Path,
    names: Sequence[str],
    taxonomy: Taxonomy,
    probabilities: Floats,
    training_names: Iterable[str] = (),
) -> None:
    """Write the DCASE format, omitting the tags that are NaN. Scoring excludes `training_names`."""
    write_training_names(path, training_names)
    columns = np.flatnonzero(~np.isnan(probabilities).all(axis=0))
    titles = [taxonomies.get_tag_titles(taxonomy)[column] for column in columns]
    rows = zip(names, probabilities[:, columns].clip(0, 1).tolist(), strict=True)
    write_table(path, ["audio_filename", *titles], ([name, *(f"{p:.7g}" for p in row)] for name, row in rows))


def write_submission(path: Path, names: Sequence[str], taxonomy: Taxonomy, probabilities: Floats) -> None:
    """Write Kaggle's format: each clip's top three classes, separated by spaces."""
    coarse = probabilities[:, : len(taxonomy.coarse)]
    labels = [name.replace(" ", "_") for name in taxonomies.get_tag_names(taxonomy)]
    top_classes = rank_classes(coarse)[:, : min(TOP_K, np.count_nonzero(~np.isnan(coarse[0])))]
    rows = ([name, " ".join(labels[i] for i in top)] for name, top in zip(names, top_classes, strict=True))
    write_table(path, ["fname", "label"], rows)


def read_predicted_classes(path: Path) -> list[str]:
    """Return the tag names in a prediction file's header, without their codes."""
    return [match[2] for title in read_header(path) if (match := taxonomies.CODED_TITLE.fullmatch(title))]


def _infer_taxonomy(table: Table) -> Taxonomy:
    titles = [title for column, title in table.titles.items() if column not in FILE_COLUMNS]
    return taxonomies.infer_taxonomy(list(filter(taxonomies.CODED_TITLE.fullmatch, titles)) or titles)


def _map_tag_columns(table: Table, taxonomy: Taxonomy) -> dict[str, int]:
    tag_index, indices = taxonomies.build_tag_index(taxonomy), {}
    for column, title in table.titles.items():
        coded = taxonomies.CODED_TITLE.fullmatch(title)
        if column in tag_index:
            indices[column] = tag_index[column]
        elif coded and not taxonomy.fine and (name := normalize_name(coded[2])) in tag_index:
            indices[column] = tag_index[name]  # The codes of a flat taxonomy are arbitrary.
        elif coded and taxonomy.fine and coded[1].isdecimal() and coded[1] not in taxonomy.coarse:
            continue  # A category that the model adds to the taxonomy, such as the starter's 9_wind.
        elif coded:
            raise DatasetError(f"{table.path} has the column {title}, which is not in the taxonomy")
    if not indices:
        example = taxonomies.get_tag_titles(taxonomy)[0]
        raise DatasetError(f"{table.path} has no column of probabilities, such as {example}")
    return indices


def _get_stems(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(PureWindowsPath(name).stem for name in names)  # Accepts both path separators.


def _format_names(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
