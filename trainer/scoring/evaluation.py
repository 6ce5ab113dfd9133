"""Evaluation of a prediction file against verified labels."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sensord.domain.taxonomy import Taxonomy
from sensord.model.archive import read_model
from sensord.util.errors import DatasetError
from trainer.data.dataset import Dataset
from trainer.data.features import hash_file
from trainer.data.locate import get_audio_root, locate_audio
from trainer.data.read import read_ground_truth, select_split_rows
from trainer.data.table import normalize_name, raise_if_problems
from trainer.data.taxonomies import build_tag_index
from trainer.scoring.precision import Floats
from trainer.scoring.predictions import read_predicted_classes, read_predictions
from trainer.scoring.provenance import read_training_names


def load_evaluation_split(
    predictions: Path, annotations: Path, split: str | None, taxonomy: Taxonomy | None
) -> tuple[str, Dataset, Floats]:
    """Return the split's name, its verified clips, and their probabilities: (clips, keys)."""
    labels, all_names = read_ground_truth(annotations, taxonomy)
    if labels.single_label:  # A predicted class takes part in the top-3 ranking even if no clip has it.
        tag_index, classes = build_tag_index(labels.taxonomy), read_predicted_classes(predictions)
        if extra_classes := [name for name in classes if normalize_name(name) not in tag_index]:
            taxonomy = Taxonomy.from_names([*labels.taxonomy.coarse.values(), *extra_classes])
            labels, _ = read_ground_truth(annotations, taxonomy)
    split = split or next(name for name in ("validate", "test", "train") if len(labels.get_split_rows(name)))
    rows = select_split_rows(labels.clips, None if split == "all" else split, annotations)
    truth, predicted = labels.select_rows(rows), read_predictions(predictions, labels.taxonomy)
    try:
        return split, truth, predicted.align_rows(truth.names, all_names)
    except DatasetError as error:
        raise DatasetError(f"{error} (scoring the split {split!r}; --split chooses another)") from error


def find_training_clips(
    truth: Dataset, predictions: Path, annotations: Path, model_path: Path | None
) -> NDArray[np.bool_]:
    """Return a mask of the clips that the model trained on, by the sidecar and by `model_path`."""
    is_training = np.zeros(len(truth), bool)
    if training_names := read_training_names(predictions):
        file = read_predictions(predictions, truth.taxonomy)
        flags = np.array([name in training_names for name in file.names], float)
        is_training = replace(file, probabilities=flags).align_rows(truth.names, file.names) > 0
    if model_path:
        hashes = set(read_model(model_path, include_weights=False).manifest.training_clips)
        clips, problems = locate_audio(truth.clips, get_audio_root(annotations))
        raise_if_problems("--model needs the audio, to identify the training clips", problems)
        is_training |= [hash_file(clip.path) in hashes for clip in clips]
    return is_training


def find_unpredicted_tags(truth: Dataset, probabilities: Floats) -> list[str]:
    """Return the keys that have positives but no predictions."""
    columns = np.flatnonzero(np.isnan(probabilities[0]) & truth.present.any(axis=0))
    return [truth.taxonomy.keys[column] for column in columns]
