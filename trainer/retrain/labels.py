"""Reading labels for retraining, with split assignments that do not change when labels are added."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from sensord.capture.directory import CaptureDirectory
from sensord.capture.split import PERIOD_MS, get_split_at
from sensord.domain.taxonomy import Taxonomy, map_columns, propagate_to_parents
from sensord.util.errors import DatasetError
from trainer.data.dataset import UNKNOWN, Clip, Dataset, concatenate_datasets
from trainer.data.features import hash_content
from trainer.data.read import read_dataset
from trainer.data.table import normalize_name
from trainer.data.taxonomies import get_tag_names, match_tags

log = logging.getLogger(__name__)

HELD_OUT_ONE_IN = 3
MIN_TRAINING_POSITIVE_COUNT = 5


def read_retraining_labels(
    captures_path: Path, data_paths: Sequence[Path], taxonomy: Taxonomy, opted_out: Collection[str] = ()
) -> Dataset:
    """Return all labeled clips in `taxonomy`. `data_paths` are datasets or other capture directories.

    Captured clips of the sensors in `opted_out`, or in a capture directory's own list, are withheld.
    """
    datasets = [_read_captures(captures_path, taxonomy, opted_out)]
    for path in data_paths:
        if (path / "format.json").exists() and (path / "clips").is_dir():
            datasets.append(_read_captures(path, taxonomy, opted_out))
        else:
            datasets.append(_read_external_dataset(path, taxonomy))
    dataset = concatenate_datasets(datasets)
    return dataset.select_rows(dataset.labeled.any(axis=1))


def find_supervised_tags(training: Dataset) -> list[str]:
    """Return the keys with at least `MIN_TRAINING_POSITIVE_COUNT` positives."""
    return list(compress(training.taxonomy.keys, training.present.sum(axis=0) >= MIN_TRAINING_POSITIVE_COUNT))


def hash_labels(dataset: Dataset) -> frozenset[str]:
    """Return a hash per clip of the text `('NAME', ['KEY', ...])`. tried.json stores these hashes."""
    tag_lists = (", ".join(map(_quote_string, dataset.get_tags(row))) for row in range(len(dataset)))
    pairs = zip(dataset.names, tag_lists, strict=True)
    texts = (f"({_quote_string(name)}, [{tags}])" for name, tags in pairs)
    return frozenset(hash_content(text.encode(errors="backslashreplace")) for text in texts)


def _quote_string(text: str) -> str:
    quote = '"' if "'" in text and '"' not in text else "'"
    return quote + text.replace("\\", "\\\\").replace(quote, f"\\{quote}") + quote


def _read_captures(path: Path, taxonomy: Taxonomy, opted_out: Collection[str]) -> Dataset:
    directory = CaptureDirectory(path)
    records = [record for record in directory.list_training_clips() if record.sensor_id not in opted_out]
    clips = tuple(
        Clip(
            record.name,
            directory.get_audio_path(record),
            get_split_at(record.recorded_at),
            f"{record.sensor_id}/{record.recorded_at // PERIOD_MS}",
            record.context,
            capture=record.reason,
        )
        for record in records
    )
    rows = [[(record.labels or {}).get(key, UNKNOWN) for key in taxonomy.keys] for record in records]
    return Dataset(taxonomy, clips, np.array(rows, np.float32).reshape(len(clips), len(taxonomy.keys)))


def _read_external_dataset(path: Path, taxonomy: Taxonomy) -> Dataset:
    """Match tags by name. Tags that the dataset lacks are UNKNOWN, not ABSENT."""
    dataset = read_dataset(path)
    labeled_columns = np.flatnonzero(dataset.labeled.any(axis=0))
    matches, names = match_tags(dataset.taxonomy, taxonomy), get_tag_names(dataset.taxonomy)
    target_columns = [matches[column] for column in labeled_columns]
    labels = map_columns(dataset.labels[:, labeled_columns], target_columns, range(len(taxonomy.keys)))
    if np.isnan(labels).all():
        raise DatasetError(f"{path} has none of the model's tags; to add its tags, specify --taxonomy")
    if unmatched := [names[column] for column in labeled_columns if matches[column] is None]:
        log.warning("Ignoring tags of %s that are not in the taxonomy: %s.", path, ", ".join(unmatched))
    propagate_to_parents(labels, taxonomy)
    has_validate_split = len(dataset.get_split_rows("validate")) > 0
    clips = dataset.clips if has_validate_split else _assign_splits_by_hash(dataset.clips)
    return Dataset(taxonomy, tuple(replace(clip, capture="") for clip in clips), labels)


def _assign_splits_by_hash(clips: Sequence[Clip]) -> tuple[Clip, ...]:
    """Hold out a third of the groups. All spellings of a group use the hash of the first one."""
    spellings = {name: clip.group for clip in reversed(clips) if (name := normalize_name(clip.group))}

    def assign_split(clip: Clip) -> Clip:
        digest = hash_content(spellings.get(normalize_name(clip.group), clip.name).encode())
        is_held_out = clip.split == "train" and int(digest, 16) % HELD_OUT_ONE_IN == 0
        return replace(clip, split="validate") if is_held_out else clip

    return tuple(map(assign_split, clips))
