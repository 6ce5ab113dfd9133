"""Writing a run's outputs: the model, its held-out predictions and the report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sensord.model.archive import CARD_FILENAME, ModelFile
from sensord.model.manifest import Manifest
from sensord.model.runtime import CpuGraph
from sensord.util.parallel import map_in_parallel
from trainer.data import runs
from trainer.data.dataset import Dataset, concatenate_datasets
from trainer.ensemble.fuse import fuse_predictions
from trainer.ensemble.fuse_models import fuse_models
from trainer.ensemble.stack import stack_runs
from trainer.examples.sources import FloatArray, WindowSource
from trainer.examples.task import Task
from trainer.export.background import add_background
from trainer.export.member import ExportedMember, export_member
from trainer.export.model import HEAD_FILENAME, HeldOutPredictions, MeanHead, export_head_graph, save_model
from trainer.nets.pretrained import read_initial_model
from trainer.pipelines.thresholds import fit_rate_thresholds
from trainer.recipe import PRETRAIN_SUFFIX, Recipe
from trainer.scoring.predictions import read_predictions, write_predictions
from trainer.scoring.report import write_report
from trainer.training.loop import TrainingResult


def write_results(
    recipe: Recipe, tasks: Sequence[Task], results: Sequence[TrainingResult], run_directory: Path
) -> None:
    """Export each fold's network. Scores and thresholds come from the exported CPU graphs."""
    members = [
        export_member(result.network, recipe, task, f"fold-{fold}")
        for fold, (task, result) in enumerate(zip(tasks, results, strict=True))
    ]
    truth, filename = _get_held_out_set(tasks)
    held_out = (truth, _predict_validation_sets(members, tasks, use_context=True)) if truth else None
    _write_model_file(recipe, tasks, members, held_out, run_directory / runs.MODEL_FILE)
    for name in runs.AUXILIARY_FILES:  # Stale outputs of an earlier run.
        (run_directory / name).unlink(missing_ok=True)
    if not (truth and held_out):
        return

    predictions, baselines = {filename: held_out[1]}, {}
    if any(task.encoder.ranges for task in tasks):
        predictions[runs.WITHOUT_CONTEXT_FILE] = _predict_validation_sets(members, tasks, use_context=False)
    if means := [mean for result in results if (mean := result.epoch_mean_probabilities) is not None]:
        predictions[runs.EPOCH_MEAN_FILES[filename]] = epoch_mean = np.concatenate(means)
        baselines["mean of the best epochs' predictions"] = epoch_mean
    history = [row for result in results for row in result.history]
    throughput = sum(row["examples"] for row in history) / sum(row["seconds"] for row in history)
    metadata = {key: recipe.to_table()[key] for key in ("folds", "width", "seed", "epochs", "batch_size")} | {
        "examples per second": round(throughput),
        "coarse and fine fusion": ", ".join(result.network.hierarchy.fusion for result in results),
        "CPU graph": ", ".join(exported.member.cpu_precision for exported in members),
    }
    report: dict[str, Any] = {"history": history, "baselines": baselines, "run_metadata": metadata}
    if recipe.loss_monitor:
        training = concatenate_datasets([task.training_dataset for task in tasks if task.training_dataset])
        report |= {"dropped": compute_exclusion_rates(tasks, results), "training": training}
    _write_evaluation(run_directory, recipe.name, truth, predictions, **report)


def write_ensemble_results(
    recipe: Recipe, members: Sequence[Path], tasks: Sequence[Task], dataset: Dataset | None, directory: Path
) -> None:
    """Stack or fuse the finished runs in `members`. `tasks` are those of any one member."""
    for name in (*runs.AUXILIARY_FILES, runs.RUN_RECORD_FILE):
        (directory / name).unlink(missing_ok=True)
    model_path, notes = directory / runs.MODEL_FILE, f"{recipe.description}\n\n{recipe.notes}"
    card: dict[str, Any] = {"notes": notes, "licence": recipe.licence, "thresholds": recipe.thresholds}
    if recipe.combine == "stack":
        assert dataset is not None
        stack_runs(members, dataset, model_path, recipe.name, **card)
        return
    models, weights = [run / runs.MODEL_FILE for run in members], recipe.weights or (1.0,) * len(members)
    truth, filename = _get_held_out_set(tasks)
    if not truth:
        fuse_models(models, weights, model_path, recipe.name, **card)
        return

    inputs, fused = {}, {}
    for name in (filename, runs.WITHOUT_CONTEXT_FILE):
        if any((run / name).exists() for run in members):
            paths = [run / name if (run / name).exists() else run / filename for run in members]
            inputs[name] = [read_predictions(path, truth.taxonomy).align_rows(truth.names) for path in paths]
            fused[name] = fuse_predictions(
                np.stack(inputs[name], 1), weights, truth.taxonomy, truth.single_label
            )
    fuse_models(models, weights, model_path, recipe.name, (truth, fused[filename]), **card)
    baselines = dict(zip((run.name for run in members), inputs[filename], strict=True))
    metadata = {"weights": ", ".join(map(str, weights)), "loss curves": f"in members/NAME/{runs.REPORT_FILE}"}
    _write_evaluation(directory, recipe.name, truth, fused, baselines=baselines, run_metadata=metadata)


def compute_exclusion_rates(tasks: Sequence[Task], results: Sequence[TrainingResult]) -> dict[str, float]:
    """Return, by clip name, the fraction of monitored epochs that excluded any window of the clip."""
    excluded_counts, epoch_counts = Counter[str](), Counter[str]()
    for task, result in zip(tasks, results, strict=True):
        if (dataset := task.training_dataset) and isinstance(task.source, WindowSource):
            for indices in result.excluded_indices:
                excluded_counts.update({dataset.names[row] for row in task.source.clip_indices[indices]})
                epoch_counts.update(dataset.names)
    return {name: count / epoch_counts[name] for name, count in excluded_counts.items()}


def _get_held_out_set(tasks: Sequence[Task]) -> tuple[Dataset | None, str]:
    """Return the validation clips of all folds, if every fold has some, and their prediction filename."""
    datasets = [task.validation.dataset for task in tasks if task.validation]
    filename = runs.OUT_OF_FOLD_FILE if len(tasks) > 1 else runs.VALIDATION_FILE
    return concatenate_datasets(datasets) if len(datasets) == len(tasks) else None, filename


def _write_evaluation(
    directory: Path, title: str, truth: Dataset, predictions: Mapping[str, Any], **options: Any
) -> None:
    """Write `predictions`, which are keyed by filename, and a report on the first of them."""
    for filename, probabilities in predictions.items():
        write_predictions(directory / filename, truth.names, truth.taxonomy, probabilities)
    options["without_context"] = predictions.get(runs.WITHOUT_CONTEXT_FILE)
    write_report(directory / runs.REPORT_FILE, title, truth, next(iter(predictions.values())), **options)


def _predict_validation_sets(
    members: Sequence[ExportedMember], tasks: Sequence[Task], use_context: bool
) -> FloatArray:
    def predict_fold(exported: ExportedMember, task: Task) -> FloatArray:
        graph, source = CpuGraph(exported.files[exported.member.cpu_graph]), task.build_validation_source()

        def predict_window(index: int) -> FloatArray:
            example = source.get_example(index)
            context = example.context if use_context else np.array(task.encoder.neutral, np.float32)
            return graph({"features": example.features[None], "context": context[None]})

        outputs = np.concatenate(map_in_parallel(predict_window, range(len(source)), "Scoring"))
        return task.pool_by_clip(outputs, exported.member.pooling)

    return np.concatenate(list(map(predict_fold, members, tasks)))


def _write_model_file(
    recipe: Recipe,
    tasks: Sequence[Task],
    members: Sequence[ExportedMember],
    held_out: HeldOutPredictions | None,
    path: Path,
) -> None:
    files = {name: content for exported in members for name, content in exported.files.items()}
    clip_hashes = {clip_hash for task in tasks for clip_hash in task.clip_hashes}
    paragraphs = [recipe.description, recipe.notes, *(exported.note for exported in members)]
    if len(members) > 1:
        head = export_head_graph(MeanHead(), len(members), len(tasks[0].taxonomy.keys))
        files[HEAD_FILENAME] = head.SerializeToString()
        paragraphs.append(f"It is the mean of {len(members)} networks, one for each fold.")
    if initial_model := read_initial_model(recipe.init):
        clip_hashes.update(initial_model.manifest.training_clips)
        files[card_path := f"init/{CARD_FILENAME}"] = initial_model.files.get(CARD_FILENAME, b"")
        paragraphs.append(f"Initialized from {initial_model.id}, whose card and terms are in {card_path}.")
    elif recipe.init:
        paragraphs.append(f"Initialized from the checkpoint {recipe.init.name}, whose terms also apply.")
    manifest = Manifest(
        name=recipe.name,
        taxonomy=tasks[0].taxonomy,
        tags=tasks[0].trained_tags,
        single_label=tasks[0].single_label,
        members=tuple(exported.member for exported in members),
        head=HEAD_FILENAME if len(members) > 1 else None,
        thresholds=recipe.thresholds,
        scores=tasks[0].fold_scores,
        training_clips=tuple(sorted(clip_hashes)),
    )
    if any(task.negative_sets for task in tasks):
        thresholds = fit_rate_thresholds(ModelFile(manifest, files, manifest.name), tasks)
        manifest = manifest.model_copy(update={"thresholds": thresholds | recipe.thresholds})
    save_model(path, manifest, files, paragraphs, recipe.licence, held_out)
    if not recipe.name.endswith(PRETRAIN_SUFFIX):
        add_background(path, tasks[0].background_clips)
