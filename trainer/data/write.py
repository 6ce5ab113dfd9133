"""Writing a dataset's labels in a layout that `read_dataset` accepts."""

from pathlib import Path

import numpy as np

from trainer.data.dataset import CSV_UNKNOWN, Clip, Dataset
from trainer.data.table import write_table
from trainer.data.taxonomies import get_tag_names, get_tag_titles, write_taxonomy


def write_dataset(dataset: Dataset, directory: Path) -> Path:
    """Write annotations.csv and taxonomy.yaml. Audio outside `directory` is referenced, not copied."""
    rows = [_serialize_clip(clip, directory) for clip in dataset.clips]
    columns = {title: [row[title] for row in rows] for title in (rows[0] if rows else ())}
    columns = {title: cells for title, cells in columns.items() if any(cell is not None for cell in cells)}
    if dataset.single_label:
        names = get_tag_names(dataset.taxonomy)
        columns["label"] = [names[column] for column in dataset.targets.argmax(axis=1)]
    else:
        labels = np.nan_to_num(dataset.labels, nan=CSV_UNKNOWN)
        for title, values in zip(get_tag_titles(dataset.taxonomy), labels.T, strict=True):
            columns[f"{title}_presence"] = [f"{value:.6g}" for value in values]
    write_taxonomy(directory / "taxonomy.yaml", dataset.taxonomy)
    write_table(path := directory / "annotations.csv", list(columns), zip(*columns.values(), strict=True))
    return path


def _serialize_clip(clip: Clip, directory: Path) -> dict[str, object]:
    is_external = not clip.path.resolve().is_relative_to(directory.resolve())
    return {
        "split": clip.split,
        "sensor_id": clip.group or None,
        "audio_filename": clip.name,
        "annotator_id": 0 if clip.verified else 1,
        "latitude": clip.context.latitude,
        "longitude": clip.context.longitude,
        "year": clip.context.year,
        "week": clip.context.week,
        "day": clip.context.day,
        "hour": clip.context.hour,
        "fold": clip.fold,
        "sample_weight": clip.weight,
        "capture": clip.capture or None,
        "audio_path": str(clip.path.absolute()) if is_external else None,
    }
