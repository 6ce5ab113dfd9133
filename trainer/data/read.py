"""Reading a directory or a CSV file, in any supported layout, into clips and labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sensord.domain.taxonomy import Taxonomy
from sensord.util.errors import DatasetError
from sensord.util.files import find_audio_files
from trainer.data import labels as label_parser
from trainer.data.clips import SPLIT_ALIASES, TIME_RANGES, find_verified_rows, parse_clips
from trainer.data.dataset import Clip, Dataset, concatenate_datasets
from trainer.data.folds import mark_leaking_clips
from trainer.data.locate import find_label_files, get_audio_root, locate_audio
from trainer.data.table import FILE_COLUMNS, Table, normalize_name, raise_if_problems, read_header, read_table
from trainer.data.taxonomies import build_tag_index, find_taxonomy

CLIP_TABLE_COLUMNS = {*label_parser.LABEL_COLUMNS, *TIME_RANGES, "latitude", "split"}

Tables = list[tuple[Table, str | None]]  # Each table with the split that its file name implies.


def read_dataset(path: Path, taxonomy: Taxonomy | None = None) -> Dataset:
    """Read labeled clips. One `DatasetError` lists all invalid labels and missing files."""
    root = _get_root(path)
    dataset, label_problems = _parse_labels(path, _read_tables(path), taxonomy)
    clips, path_problems = locate_audio(dataset.clips, root)
    raise_if_problems(f"{path} has invalid labels or audio paths", label_problems + path_problems)
    return replace(dataset, clips=clips)


def read_labels(path: Path, taxonomy: Taxonomy | None = None) -> Dataset:
    """Like `read_dataset`, but without resolving audio paths, so the audio need not exist."""
    return _require_labels(path, _read_tables(path), taxonomy)


def read_ground_truth(path: Path, taxonomy: Taxonomy | None = None) -> tuple[Dataset, list[str]]:
    """Return a dataset of only the verified rows, and the names of all clips."""
    tables = _read_tables(path)
    verified = [(t, split) for table, split in tables if (t := table.filter_rows(find_verified_rows(table)))]
    if tables and not verified:
        raise DatasetError(f"{path} has no verified rows (annotator_id 0, or verified 1) to score against")
    dataset = _require_labels(path, verified, taxonomy)
    names = [name for table, _ in tables for name in table.get_strings(*FILE_COLUMNS)]
    return dataset, names or list(dataset.names)


def read_clips(path: Path, split: str | None = None) -> tuple[Clip, ...]:
    """Read clips without labels: those listed in a table, or all audio files if there is no table."""
    root = _get_root(path)
    tables = _read_tables(path, skip_unrelated=True)
    listed = [clip for table, name in tables for clip in _assign_split(parse_clips(table)[0], name)]
    clips = listed or _list_directory_clips(path)
    located, problems = locate_audio([clips[row] for row in select_split_rows(clips, split, path)], root)
    raise_if_problems(f"{path} has invalid audio paths", problems)
    return located


def select_split_rows(clips: Sequence[Clip], split: str | None, source: Path) -> list[int]:
    """Return the indices of the clips in `split`, which may be an alias, or all indices for None."""
    name = SPLIT_ALIASES.get(normalize_name(split or ""))
    if not (rows := [row for row, clip in enumerate(clips) if split is None or clip.split == name]):
        available = ", ".join(sorted({clip.split for clip in clips}))
        raise DatasetError(f"{source} has no split called {split!r}; it has {available}")
    return rows


def _get_root(path: Path) -> Path:
    if not path.exists():
        raise DatasetError(f"{path} does not exist")
    return get_audio_root(path)


def _read_tables(path: Path, *, skip_unrelated: bool = False) -> Tables:
    """Read the clip tables. An unrelated CSV file may hold predictions or a misspelled label column."""
    if not path.is_dir():
        return [(read_table(path), None)]
    files = find_label_files(path)
    related = {file: split for file, split in files.items() if split or _is_clip_table(file)}
    selected = related if related or skip_unrelated else files
    tables = [(read_table(file), split) for file, split in selected.items()]
    if len(tables) > 1 and tables[1][1] is None:
        names = ", ".join(table.path.name for table, _ in tables)
        raise DatasetError(f"{path} has several label files ({names}); specify the path of one")
    return tables


def _is_clip_table(path: Path) -> bool:
    columns = map(normalize_name, read_header(path))
    return any(column in CLIP_TABLE_COLUMNS or column.endswith("_presence") for column in columns)


def _require_labels(path: Path, tables: Tables, taxonomy: Taxonomy | None) -> Dataset:
    dataset, problems = _parse_labels(path, tables, taxonomy)
    raise_if_problems(f"{path} has invalid labels", problems)
    return dataset


def _parse_labels(path: Path, tables: Tables, taxonomy: Taxonomy | None) -> tuple[Dataset, list[str]]:
    taxonomy = taxonomy or find_taxonomy(_get_root(path))
    if not tables:
        dataset, problems = _read_class_directories(path, taxonomy)
        return mark_leaking_clips(dataset), problems
    datasets, problems = [], []
    for table, split in tables:
        if split and not label_parser.has_labels(table):
            continue
        if table.find_column("usage"):  # FSDKaggle2018 pads its test set with unlabeled clips.
            table = table.filter_rows(np.array(table.get_strings("usage")) != "Ignored")
        dataset, table_problems = label_parser.parse_dataset(table, taxonomy)
        taxonomy = dataset.taxonomy
        datasets.append(replace(dataset, clips=_assign_split(dataset.clips, split)))
        problems += table_problems
    return mark_leaking_clips(concatenate_datasets(datasets)), problems


def _assign_split(clips: tuple[Clip, ...], split: str | None) -> tuple[Clip, ...]:
    return tuple(replace(clip, split=split) for clip in clips) if split else clips


def _list_directory_clips(directory: Path) -> list[Clip]:
    paths = [path.relative_to(directory) for path in find_audio_files([directory])]
    has_splits = _has_split_directories(paths)
    return [
        Clip(
            path.as_posix(),
            path,
            SPLIT_ALIASES.get(normalize_name(path.parts[0]), "train") if has_splits else "train",
        )
        for path in paths
    ]


def _has_split_directories(paths: Sequence[Path]) -> bool:
    """Return whether the top-level directories are splits. Beside `car`, `train` is a class."""
    names = {normalize_name(path.parts[0]) for path in paths if len(path.parts) > 1}
    return names <= SPLIT_ALIASES.keys()


def _read_class_directories(directory: Path, taxonomy: Taxonomy | None) -> tuple[Dataset, list[str]]:
    """Read the layout CLASS/clip.wav or SPLIT/CLASS/clip.wav. `directory` may be a CLASS of `taxonomy`."""
    clips = tuple(_list_directory_clips(directory))
    paths = [clip.path for clip in clips]
    if not (has_splits := _has_split_directories(paths)):
        _reject_mixed_layout(directory, paths)
    classes = [next(iter(path.parts[has_splits:-1]), "") for path in paths]
    if not any(classes):
        name = directory.absolute().name
        if not (taxonomy and normalize_name(name) in build_tag_index(taxonomy)):
            raise DatasetError(f"{directory} has no labels: expected a CSV file, or one directory per class")
        classes = [name] * len(clips)
    taxonomy = taxonomy or label_parser.infer_label_taxonomy(classes)
    labels, problems = label_parser.parse_label_cells(classes, [clip.name for clip in clips], taxonomy)
    problems += [f"{clips[row].name}: not in a class directory" for row, c in enumerate(classes) if not c]
    single_label = len(taxonomy.keys) > 1 and label_parser.is_single_label(labels, taxonomy)
    return Dataset(taxonomy, clips, labels, single_label), problems


def _reject_mixed_layout(directory: Path, paths: Sequence[Path]) -> None:
    """Raise if a directory that is named like a split has the same subdirectory as another directory."""
    pairs = {(path.parts[0], path.parts[1]) for path in paths if len(path.parts) > 2}
    name_counts = Counter(child for _, child in pairs) + Counter({path.parts[0] for path in paths})
    for parent, child in sorted(pairs):
        if normalize_name(parent) in SPLIT_ALIASES and name_counts[child] > 1:
            others = sorted({p.parts[0] for p in paths if normalize_name(p.parts[0]) not in SPLIT_ALIASES})
            raise DatasetError(
                f"{directory} is ambiguous: {parent}/{child} looks like SPLIT/CLASS, but {others[0]} is not "
                "a split; move it into a split, or list the clips in a CSV file"
            )
