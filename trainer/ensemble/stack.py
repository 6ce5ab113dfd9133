"""Stacking cross-validated runs into one model."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from sensord.domain.taxonomy import clip_to_parents
from sensord.model.archive import read_model
from trainer.data.dataset import Dataset
from trainer.data.folds import assign_folds, get_group_indices
from trainer.data.runs import MODEL_FILE, OUT_OF_FOLD_FILE, REPORT_FILE
from trainer.ensemble.join import get_shared_taxonomy, join_models
from trainer.ensemble.stacker import fit_stacker
from trainer.scoring.precision import Floats
from trainer.scoring.predictions import read_out_of_fold, write_predictions
from trainer.scoring.report import write_report
from trainer.scoring.scores import compute_primary_metric

FOLD_COUNT = 5


def stack_runs(
    runs: Sequence[Path],
    dataset: Dataset,
    output_path: Path,
    name: str = "stack",
    c: float = 1,
    *,
    notes: str = "",
    licence: str = "",
    thresholds: Mapping[str, float] | None = None,
) -> dict[str, float]:
    """Write the model to `output_path`, and a report and out-of-fold predictions to the same directory.

    Returns the cross-validated score of each run, of their arithmetic mean, and of the stack.
    """
    manifests = [read_model(run / MODEL_FILE, include_weights=False).manifest for run in runs]
    taxonomy = get_shared_taxonomy(manifests)
    training = dataset.select_rows(dataset.get_split_rows("train"))
    members = np.stack([read_out_of_fold(run, training) for run in runs], axis=1)
    weights = training.compute_weights(manifests[0].members[0].recipe.get("unverified_weight", 1))
    predicted = ~np.isnan(members).all(axis=0)

    stacked = predict_out_of_fold(members, training, weights, c)
    stacked[:, ~predicted.any(axis=0)] = np.nan
    clip_to_parents(stacked, taxonomy)
    method = f"L2 logistic regression with C = {c:g}, fitted on {len(training)} out-of-fold predictions."
    paths, stacker = [run / MODEL_FILE for run in runs], fit_stacker(members, training, weights, c)
    notes = f"{notes.strip()}\n\n{method}"
    join_models(paths, stacker, output_path, name, notes, licence, (training, stacked), thresholds)

    labels = [run.name for run in runs] if len({run.name for run in runs}) == len(runs) else map(str, runs)
    baselines = dict(zip(labels, members.swapaxes(0, 1), strict=True))
    with np.errstate(invalid="ignore"):
        baselines["arithmetic mean"] = np.nansum(members, axis=1) / predicted.sum(axis=0)
    write_predictions(output_path.with_name(OUT_OF_FOLD_FILE), training.names, taxonomy, stacked)
    report_path, metadata = output_path.with_name(REPORT_FILE), {"models": len(runs), "C": c}
    write_report(report_path, name, training, stacked, baselines=baselines, run_metadata=metadata)
    systems = baselines | {name: stacked}
    return {label: compute_primary_metric(training, values) for label, values in systems.items()}


def predict_out_of_fold(members: Floats, dataset: Dataset, weights: Floats, c: float) -> Floats:
    """Return (clips, keys) predictions, each from a stacker fitted without the clip's group."""
    folds = assign_folds(dataset, min(FOLD_COUNT, int(get_group_indices(dataset).max()) + 1), seed=0)
    stacked = np.empty(dataset.targets.shape)
    for fold in np.unique(folds):
        is_train = folds != fold
        stacker = fit_stacker(members[is_train], dataset.select_rows(is_train), weights[is_train], c)
        stacked[~is_train] = stacker.predict_probabilities(members[~is_train])
    return stacked
