"""Training tasks: the training examples and the validation set of one network."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from sensord.domain.context import Context, ContextEncoder
from sensord.domain.taxonomy import Taxonomy
from sensord.model.probabilities import pool_windows
from sensord.util.errors import DatasetError
from trainer.data.dataset import Clip, Dataset, Labels
from trainer.data.features import CachedFeatures, extract_features
from trainer.data.folds import partition_dataset
from trainer.examples.sources import ExampleSource, FloatArray, WindowSource
from trainer.recipe import Recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ValidationSet:
    dataset: Dataset
    features: CachedFeatures


@dataclass(frozen=True)
class NegativeSet:
    """Held-out clips, and the share of those without a tag in which it may reach its threshold."""

    dataset: Dataset
    false_positive_rate: float


@dataclass(frozen=True)
class Task:
    taxonomy: Taxonomy
    source: ExampleSource
    trained_tags: tuple[str, ...]  # The keys for which the source has positives.
    clip_hashes: tuple[str, ...]
    data_hash: str  # Prevents a run from resuming on different data.
    encoder: ContextEncoder = field(default_factory=ContextEncoder)
    single_label: bool = False
    validation: ValidationSet | None = None
    calibration_features: FloatArray | None = None  # (n, frames, bands) for int8; None samples the source.
    training_dataset: Dataset | None = None  # The clips of `source`, if it is a `WindowSource`.
    negative_sets: Mapping[str, NegativeSet] = field(default_factory=dict)  # For fitting thresholds.
    min_threshold: float = 0
    # Varied clips by kind, whose embeddings the model file carries as negatives for `trainer add-tag`.
    background_clips: Mapping[str, Sequence[Clip]] = field(default_factory=dict)
    fold_scores: dict[str, Any] = field(default_factory=dict)  # For a refit, those of its cross-validation.

    def build_validation_source(self) -> WindowSource:
        assert self.validation
        return build_window_source(self.validation.dataset, self.validation.features, self.encoder)

    def pool_by_clip(self, probabilities: FloatArray, pooling: str) -> FloatArray:
        """Pool (validation windows, keys) to (clips, keys) as the daemon does. Untrained tags are NaN."""
        assert self.validation
        window_counts = self.validation.features.window_counts.tolist()
        pooled = pool_windows(probabilities, window_counts, pooling, self.single_label)
        pooled[:, np.isin(self.taxonomy.keys, self.trained_tags, invert=True)] = np.nan
        return pooled


def build_window_source(
    dataset: Dataset, features: CachedFeatures, encoder: ContextEncoder, unverified_weight: float = 1
) -> WindowSource:
    contexts = np.array([encoder.encode_context(clip.context) for clip in dataset.clips])
    weights = dataset.compute_weights(unverified_weight)
    return WindowSource(features, contexts, dataset.targets, dataset.mask, weights)


def build_dataset_tasks(
    recipe: Recipe, dataset: Dataset, cache_directory: Path, teacher_labels: Labels | None = None
) -> list[Task]:
    """Return one task per fold. `teacher_labels`, (clips, keys), replace unknown labels in training only."""
    is_included = [clip.split != "test" for clip in dataset.clips]
    dataset = dataset.select_rows(is_included)
    folds = partition_dataset(dataset, recipe.folds, recipe.seed)
    training = dataset.threshold_labels(recipe.target_threshold) if recipe.target_threshold else dataset
    if teacher_labels is not None:
        training = replace(
            training, labels=np.where(training.labeled, training.labels, teacher_labels[is_included])
        )
    is_usable = training.has_tags if recipe.drop_empty else training.labeled.sum(axis=1) > 0
    tags = training.select_rows(np.concatenate([rows for rows, _ in folds])).trainable_keys
    if not tags or any(is_usable[rows].sum() < 2 for rows, _ in folds):
        raise DatasetError("insufficient training data: expected at least 2 labeled clips and 1 positive")
    features = extract_features(dataset.clips, recipe.front_end, cache_directory)

    tasks = []
    for training_rows, held_out_rows in folds:
        rows = training_rows[is_usable[training_rows]]
        validation = ValidationSet(dataset.select_rows(held_out_rows), features.select_rows(held_out_rows))
        is_duplicate = np.isin(features.select_rows(rows).hashes, validation.features.hashes)
        rows, duplicates = rows[~is_duplicate], [dataset.names[row] for row in rows[is_duplicate]]
        if len(rows) < 2:
            raise DatasetError("insufficient training data: the training clips duplicate validation clips")
        if duplicates:
            names = ", ".join(duplicates[:3])
            log.warning("Excluding %d duplicates of validation clips, such as %s.", len(duplicates), names)
        fold_dataset, fold_features = training.select_rows(rows), features.select_rows(rows)
        task = build_clip_task(recipe, fold_dataset, fold_features, tags, validation)
        tasks.append(replace(task, background_clips={"training": fold_dataset.clips}))
    return tasks


def build_clip_task(
    recipe: Recipe,
    dataset: Dataset,
    features: CachedFeatures,
    trained_tags: tuple[str, ...],
    validation: ValidationSet | None,
) -> Task:
    """Return the task for the unmodified targets of `dataset`: annotator votes or teacher probabilities."""
    encoder = ContextEncoder()
    if recipe.context != "none":
        encoder = ContextEncoder.from_contexts([clip.context for clip in dataset.clips], recipe.context)
    validation_hash = _hash_dataset(validation.dataset, validation.features) if validation else ""
    return Task(
        dataset.taxonomy,
        build_window_source(dataset, features, encoder, recipe.unverified_weight),
        trained_tags,
        features.hashes,
        _hash_dataset(dataset, features) + validation_hash,
        encoder,
        dataset.single_label,
        validation,
        training_dataset=dataset,
    )


def serialize_context(context: Context) -> str:
    """Return the text that is hashed into cache keys and random seeds. It must not change."""
    time = f"year={context.year}, week={context.week}, day={context.day}, hour={context.hour}"
    return f"Context({time}, latitude={context.latitude}, longitude={context.longitude})"


def _hash_dataset(dataset: Dataset, features: CachedFeatures) -> str:
    clips = (f"{c.name} {serialize_context(c.context)} {c.verified} {c.weight}" for c in dataset.clips)
    text = "\0".join([*dataset.taxonomy.keys, *clips, features.directory.name, *features.hashes])
    return sha256(os.fsencode(text) + dataset.targets.tobytes() + dataset.labeled.tobytes()).hexdigest()
