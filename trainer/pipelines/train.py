"""The training pipeline: from a recipe and data to a run directory that contains model.zip."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from hashlib import file_digest
from pathlib import Path

import numpy as np

from sensord.model.archive import read_model
from sensord.util.errors import DatasetError
from sensord.util.files import write_atomically
from trainer.data.dataset import Dataset, Labels
from trainer.data.overwrite import check_run_directory
from trainer.data.read import read_dataset
from trainer.data.runs import AUXILIARY_FILES, MODEL_FILE, RUN_RECORD_FILE
from trainer.data.taxonomies import read_taxonomy
from trainer.examples.task import Task, ValidationSet, build_dataset_tasks
from trainer.examples.teacher_settings import validate_distillation_settings
from trainer.nets.pretrained import read_initial_model
from trainer.pipelines.results import write_ensemble_results, write_results
from trainer.recipe import Recipe
from trainer.scenes.task import build_scene_tasks
from trainer.scoring.predictions import read_predictions
from trainer.training.checkpoint import compute_fingerprint
from trainer.training.distributed import is_main_process, run_on_main_process
from trainer.training.loop import train_network

log = logging.getLogger(__name__)

RECORD_VERSION = 1
# An identical member or pretraining stage is reused from these paths, relative to the run's parent.
REUSABLE_RUN_PATTERNS = ("*", "*/members/*", "*/pretrain")


def train_recipe(
    recipe: Recipe,
    data_path: Path,
    run_directory: Path,
    dataset: Dataset | None = None,
    cache_directory: Path | None = None,
) -> Path:
    """Train the unfinished stages of a run and return the model's path. `dataset` overrides `data_path`."""
    initial_models = [recipe.init, *(member.init for member in recipe.members)]
    check_run_directory(run_directory, [data_path, recipe.taxonomy, *initial_models])
    cache_directory, first_member = cache_directory or run_directory / "features", recipe
    while first_member.members:
        first_member = first_member.members[0]
    if dataset is None and first_member.scenes is None:
        taxonomy = read_taxonomy(first_member.taxonomy) if first_member.taxonomy else None
        dataset = read_dataset(data_path, taxonomy)

    def train_stage(recipe: Recipe, directory: Path) -> Sequence[Task]:
        if recipe.members:
            runs = [directory / "members" / member.name for member in recipe.members]
            tasks, *_ = map(train_stage, recipe.members, runs)
            run_on_main_process(lambda: write_ensemble_results(recipe, runs, tasks, dataset, directory))
            return tasks
        if recipe.pretrain is not None and not recipe.init:
            train_stage(recipe.build_pretrain_recipe(), directory / "pretrain")
            recipe = recipe.model_copy(update={"init": directory / "pretrain" / MODEL_FILE})
        if recipe.scenes is None and dataset is not None:
            tasks = build_dataset_tasks(
                recipe, dataset, cache_directory, read_teacher_labels(recipe, data_path, dataset)
            )
        else:
            tasks = build_scene_tasks(recipe, data_path, cache_directory)
        if recipe.refit:
            recipe, tasks = train_folds(recipe, tasks, directory / "folds")
        tasks = exclude_pretraining_clips(recipe, tasks)
        patterns = () if directory == run_directory else REUSABLE_RUN_PATTERNS
        other_runs = [run for pattern in patterns for run in run_directory.resolve().parent.glob(pattern)]
        train_tasks(recipe, tasks, directory, other_runs)
        return tasks

    train_stage(recipe, run_directory)
    return run_directory / MODEL_FILE


def train_folds(recipe: Recipe, tasks: Sequence[Task], directory: Path) -> tuple[Recipe, list[Task]]:
    """Train all but the last task. Return the refit's recipe and task, with the folds' thresholds."""
    *fold_tasks, final_task = tasks
    train_tasks(recipe, exclude_pretraining_clips(recipe, fold_tasks), directory)
    manifest = run_on_main_process(lambda: read_model(directory / MODEL_FILE).manifest)
    final_task = replace(final_task, negative_sets={}, fold_scores=manifest.scores)
    return recipe.model_copy(update={"thresholds": manifest.thresholds}), [final_task]


def read_teacher_labels(recipe: Recipe, data_path: Path, dataset: Dataset) -> Labels | None:
    """Return the recipe's precomputed teacher probabilities as (clips, keys), if it names a file."""
    if not (filename := validate_distillation_settings(recipe.distillation).probabilities):
        return None
    path = (data_path if data_path.is_dir() else data_path.parent) / filename
    return read_predictions(path, dataset.taxonomy).align_rows(dataset.names).astype(np.float32)


def exclude_pretraining_clips(recipe: Recipe, tasks: list[Task]) -> list[Task]:
    """Remove the validation clips that `recipe.init` trained on, to prevent leakage."""
    initial_model = read_initial_model(recipe.init)
    hashes = set(initial_model.manifest.training_clips if initial_model else ())
    if not any(task.validation and hashes.intersection(task.validation.features.hashes) for task in tasks):
        return tasks
    if len(tasks) > 1:
        raise DatasetError(f"{recipe.init} trained on some of these clips, so no fold could hold them out")
    assert tasks[0].validation
    dataset, features = tasks[0].validation.dataset, tasks[0].validation.features
    rows = [row for row, clip_hash in enumerate(features.hashes) if clip_hash not in hashes]
    log.warning("Validating on %d of %d clips: %s trained on the rest.", len(rows), len(dataset), recipe.init)
    validation = ValidationSet(dataset.select_rows(rows), features.select_rows(rows)) if rows else None
    return [replace(tasks[0], validation=validation)]


def train_tasks(
    recipe: Recipe, tasks: Sequence[Task], directory: Path, reusable: Sequence[Path] = ()
) -> None:
    """Train one network per task, unless `directory` or a `reusable` directory has the same finished run."""
    fingerprints = [compute_fingerprint(recipe, task) for task in tasks]
    if run_on_main_process(lambda: _reuse_finished_run(fingerprints, [directory, *reusable], directory)):
        log.info("%s is already trained on this data.", recipe.name)
        return
    checkpoint_directory = directory / "checkpoints"
    results = [train_network(recipe, task, checkpoint_directory, fold) for fold, task in enumerate(tasks)]
    if is_main_process():
        write_results(recipe, tasks, results, directory)
        record = _build_run_record(fingerprints, directory)
        record["history"] = [row for result in results for row in result.history]
        with write_atomically(directory / RUN_RECORD_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(record, indent=1))


def _build_run_record(fingerprints: list[str], run: Path) -> dict[str, object]:
    with (run / MODEL_FILE).open("rb") as file:
        model_hash = file_digest(file, "sha256").hexdigest()
    return {"version": RECORD_VERSION, "folds": fingerprints, "model": model_hash}


def _reuse_finished_run(fingerprints: list[str], candidates: Sequence[Path], directory: Path) -> bool:
    """Copy the first matching candidate's outputs to `directory`, and return whether there was one."""
    run = next((run for run in candidates if _is_finished(fingerprints, run)), None)
    if run and run != directory:
        for name in (MODEL_FILE, *AUXILIARY_FILES, RUN_RECORD_FILE):
            (directory / name).unlink(missing_ok=True)
            if (run / name).exists():
                with write_atomically(directory / name) as temporary_path:
                    shutil.copyfile(run / name, temporary_path)
    return run is not None


def _is_finished(fingerprints: list[str], run: Path) -> bool:
    try:
        record = dict(json.loads((run / RUN_RECORD_FILE).read_bytes()))
        is_same_run = bool(record["folds"] == fingerprints)  # Checked first, to avoid hashing the model.
        return is_same_run and _build_run_record(fingerprints, run).items() <= record.items()
    except (OSError, ValueError, KeyError, TypeError):  # Not a run directory.
        return False
