"""Knowledge distillation: the standard training loop, with a teacher's probabilities as targets."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sensord.model.archive import ModelFile, read_model
from sensord.model.card import extract_license
from sensord.model.tagger import Tagger
from sensord.util.errors import DatasetError, SettingsError
from sensord.util.files import write_atomically
from trainer.data.dataset import Clip, Dataset
from trainer.data.features import extract_features
from trainer.data.folds import partition_dataset
from trainer.data.read import read_clips, read_dataset
from trainer.data.runs import MODEL_FILE
from trainer.examples.task import ValidationSet, build_clip_task
from trainer.examples.teacher_targets import Recording, compute_teacher_targets, load_recordings
from trainer.pipelines.predict import predict_clips
from trainer.pipelines.train import train_tasks
from trainer.recipe import Recipe
from trainer.scoring.scores import (
    compute_primary_metric,
    describe_leakage,
    get_primary_metric_name,
    get_scorable_mask,
)

log = logging.getLogger(__name__)

TARGET_MIXTURE_COUNT, MAX_MIXTURES_PER_CHUNK = 2000, 20
BOOTSTRAP_SAMPLE_COUNT = 200
RETENTION_FILE = "kept.json"


def distill_model(
    teacher_path: Path,
    recipe: Recipe,
    data_path: Path | None,
    unlabeled_paths: Sequence[Path],
    run_directory: Path,
    label_weight: float = 0.5,
    mixture_count: int | None = None,
) -> dict[str, Dataset]:
    """Write the student to `run_directory`. Return, by split, labeled clips that neither model trained on."""
    if recipe.members or recipe.folds > 1:
        raise SettingsError(f"a student is one network, but {recipe.name} has members or several folds")
    teacher = read_model(teacher_path, include_weights=False)
    manifest, cache_directory = teacher.manifest, run_directory / "features"
    labeled = read_dataset(data_path, manifest.taxonomy) if data_path else None
    unlabeled = [clip for path in unlabeled_paths for clip in read_clips(path) if clip.split != "test"]
    teacher_hashes = set(manifest.training_clips)
    training, held_out, recordings = _partition_recordings(labeled, unlabeled, teacher_hashes, recipe.seed)

    if mixture_count is None:
        mixture_count = min(math.ceil(TARGET_MIXTURE_COUNT / max(len(recordings), 1)), MAX_MIXTURES_PER_CHUNK)
    log.info("%s tags %d recordings, and %d mixtures of each.", teacher.id, len(recordings), mixture_count)
    recordings = [replace(recording, mixture_count=mixture_count) for recording in recordings]
    examples = compute_teacher_targets(Tagger(teacher), recordings, recipe.front_end, cache_directory)
    if len(targets := examples.teacher_probabilities) < 2:
        raise DatasetError("insufficient training data: expected at least 2 recordings that are not silent")
    if training:
        labels = examples.assign_labels(training)
        targets = np.where(np.isnan(labels), targets, label_weight * labels + (1 - label_weight) * targets)

    validation = None
    if dataset := held_out.get("validate"):
        features = extract_features(dataset.clips, recipe.front_end, cache_directory)
        validation = ValidationSet(dataset, features)
    recipe = _build_student_recipe(recipe, teacher, has_validation=validation is not None)
    dataset = examples.to_dataset(manifest.taxonomy, targets, manifest.single_label)
    task = build_clip_task(recipe, dataset, examples.features, manifest.tags, validation)
    clip_hashes = (*manifest.training_clips, *(recording.hash for recording in recordings))
    train_tasks(recipe, [replace(task, clip_hashes=clip_hashes)], run_directory)
    return held_out


def _build_student_recipe(recipe: Recipe, teacher: ModelFile, has_validation: bool) -> Recipe:
    overrides: dict[str, Any] = {
        "notes": f"{recipe.notes}\n\nDistilled from {teacher.id}, whose training clips count as its own.",
        "licence": f"{recipe.licence}\n\n{extract_license(teacher)}".strip(),
        "thresholds": ({} if has_validation else teacher.manifest.thresholds) | recipe.thresholds,
        "logit_shift": {},  # The teacher's probabilities already include the teacher's shift.
    }
    return recipe.model_copy(update=overrides | {"scenes": None, "pretrain": None})


def _partition_recordings(
    labeled: Dataset | None, unlabeled: Sequence[Clip], teacher_hashes: set[str], seed: int
) -> tuple[Dataset | None, dict[str, Dataset], list[Recording]]:
    """Return the labeled training clips, the held-out splits, and all training recordings, labeled first."""
    recordings = load_recordings([*(labeled.clips if labeled else ()), *unlabeled])
    if not labeled:
        return None, {}, list({recording.hash: recording for recording in recordings}.values())
    [(training_rows, validation_rows)] = partition_dataset(labeled, 1, seed)
    # The teacher's training clips cannot validate, so they move to training unless the data reserves them.
    leaked = {row for row, recording in enumerate(recordings) if recording.hash in teacher_hashes}
    moved = [row for row in validation_rows if row in leaked and labeled.clips[row].split == "train"]
    splits = {"validate": sorted({*validation_rows} - {*moved}), "test": [*labeled.get_split_rows("test")]}
    # Deduplicate by hash, because unlabeled directories may contain copies of labeled or held-out clips.
    used_hashes, rows = {recordings[row].hash for split_rows in splits.values() for row in split_rows}, []
    for row in [*training_rows, *moved, *range(len(labeled), len(recordings))]:
        if recordings[row].hash not in used_hashes:
            used_hashes.add(recordings[row].hash)
            rows.append(row)
    held_out = {}
    for split, split_rows in splits.items():
        if dataset := labeled.select_rows([row for row in split_rows if row not in leaked]):
            held_out[split] = dataset
        if excluded_count := len(split_rows) - len(dataset):
            log.warning("Excluding %d %s clips that the teacher trained on.", excluded_count, split)
    training = labeled.select_rows([row for row in rows if row < len(labeled)])
    return training, held_out, [recordings[row] for row in rows]


def measure_score_retention(
    teacher_path: Path, run_directory: Path, held_out_splits: dict[str, Dataset]
) -> list[dict[str, Any]]:
    """Score both models on each split that has positives. Write RETENTION_FILE and return its entries."""
    taggers, results = [Tagger.load(path) for path in (teacher_path, run_directory / MODEL_FILE)], []
    for split, dataset in held_out_splits.items():
        dataset = dataset.select_rows(get_scorable_mask(dataset))
        if dataset.present.any():
            results.append({"split": split, "clips": len(dataset)} | _compute_retention(dataset, taggers))
            if warning := describe_leakage(dataset):
                results[-1]["warning"] = warning
    with write_atomically(run_directory / RETENTION_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(results, indent=1))
    return results


def _compute_retention(dataset: Dataset, taggers: Sequence[Tagger]) -> dict[str, Any]:
    """Return the teacher's and the student's score, their ratio, and its 95% bootstrap interval."""
    predictions = [predict_clips(tagger, dataset.clips).probabilities for tagger in taggers]
    samples = np.random.default_rng(0).integers(len(dataset), size=(1 + BOOTSTRAP_SAMPLE_COUNT, len(dataset)))
    samples[0] = np.arange(len(dataset))  # The point estimate.
    teacher, student = (
        np.array([compute_primary_metric(dataset.select_rows(rows), probabilities[rows]) for rows in samples])
        for probabilities in predictions
    )
    ratios = student / np.maximum(teacher, 1e-9)
    low, high = np.percentile(ratios[1:], [2.5, 97.5])
    scores = {"teacher": teacher[0], "student": student[0], "share": ratios[0], "low": low, "high": high}
    rounded = {key: round(float(value), 4) for key, value in scores.items()}
    return {"measure": get_primary_metric_name(dataset), **rounded}
