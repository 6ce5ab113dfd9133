"""Fitting each tag's threshold to stated false-positive rates on held-out recordings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from sensord.domain.taxonomy import Taxonomy
from sensord.model.archive import ModelFile
from sensord.model.tagger import Tagger
from trainer.data.dataset import ABSENT
from trainer.examples.sources import FloatArray
from trainer.examples.task import Task
from trainer.pipelines.predict import predict_clips

PROBABILITY_STEP = 0.001  # Stored probabilities have three decimals.


def split_members(model: ModelFile) -> list[Tagger]:
    """Return one tagger for each member of a cross-validated model."""
    updates = ({"members": (member,), "head": None} for member in model.manifest.members)
    return [
        Tagger(replace(model, manifest=model.manifest.model_copy(update=each)), "cpu") for each in updates
    ]


def fit_rate_thresholds(model: ModelFile, tasks: Sequence[Task]) -> dict[str, float]:
    """Return the lowest thresholds that meet the rate of every negative set, pooled over the folds.

    Each member of `model` scores the sets of its own task, which it did not train on.
    """
    negatives: dict[str, list[FloatArray]] = defaultdict(list)
    rates = {}
    for tagger, task in zip(split_members(model), tasks, strict=True):
        for name, negative_set in task.negative_sets.items():
            probabilities = predict_clips(tagger, negative_set.dataset.clips).probabilities
            negatives[name].append(np.where(negative_set.dataset.labels == ABSENT, probabilities, np.nan))
            rates[name] = negative_set.false_positive_rate
    keys, trained_tags = tasks[0].taxonomy.keys, tasks[0].trained_tags
    thresholds = dict.fromkeys(trained_tags if negatives else (), tasks[0].min_threshold)
    for name, parts in negatives.items():
        for key, scores in zip(keys, np.concatenate(parts).T, strict=True):
            if key in thresholds and (known := scores[~np.isnan(scores)]).size:
                limit = float(np.quantile(known, 1 - rates[name], method="higher")) + PROBABILITY_STEP
                thresholds[key] = min(max(thresholds[key], round(limit, 3)), 1 - PROBABILITY_STEP)
    return raise_to_parent_thresholds(thresholds, tasks[0].taxonomy)


def raise_to_parent_thresholds(thresholds: Mapping[str, float], taxonomy: Taxonomy) -> dict[str, float]:
    """Return thresholds with which a present fine tag implies a present parent."""
    parents = dict(
        zip(taxonomy.keys, (taxonomy.keys[index] for index in taxonomy.coarse_indices), strict=True)
    )
    return {key: max(value, thresholds.get(parents[key], 0)) for key, value in thresholds.items()}
