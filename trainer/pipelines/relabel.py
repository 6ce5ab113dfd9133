"""Iqbal et al.'s pseudo-labeling and promotion, from out-of-fold predictions.

The paper notes that pseudo-labels help only while the model's error rate is below the label noise rate. The
verified clips give the minimum confidence at which that holds, and only labels above it are replaced.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sensord.domain.taxonomy import propagate_to_parents
from sensord.model.archive import read_model
from sensord.util.errors import DatasetError, SensordError
from trainer.data.dataset import Dataset
from trainer.data.read import read_dataset
from trainer.data.runs import MODEL_FILE
from trainer.data.table import write_table
from trainer.data.taxonomies import get_tag_names
from trainer.data.write import write_dataset
from trainer.scoring.predictions import read_out_of_fold

Array = NDArray[np.floating]

CHANGES_FILE, CHANGES_COLUMNS = "changes.csv", ["audio_filename", "change", "old", "new", "probability"]
MIN_VERIFIED_COUNT = 10  # Clips, or positives and negatives of one tag, needed to estimate a threshold.


@dataclass(frozen=True)
class RelabelPolicy:
    noise_rate: float = 0.3  # The assumed fraction of incorrect unverified labels.
    confidence: float | None = None  # A fixed threshold for replacing a label; None estimates it.
    promotion_threshold: float = 0.7
    weight: float = 0.9  # The loss weight of unverified clips that are not promoted.
    all_unverified: bool = False  # Whether to treat every training clip as unverified.


@dataclass(frozen=True)
class LabelChange:
    clip: str
    kind: str  # "replaced", "added", "removed" or "promoted".
    old: str
    new: str
    probability: float


def relabel_dataset(
    runs: Sequence[Path], data_path: Path, output_directory: Path, policy: RelabelPolicy
) -> tuple[int, list[LabelChange]]:
    """Write the revised dataset and CHANGES_FILE. Return the number of unverified clips and the changes."""
    if output_directory.exists() and any(output_directory.iterdir()):
        raise SensordError(f"{output_directory} is not empty; relabel overwrites nothing, so change --out")
    manifest = read_model(runs[0] / MODEL_FILE, include_weights=False).manifest
    dataset = read_dataset(data_path, manifest.taxonomy)
    if policy.all_unverified:
        clips = (replace(clip, verified=False) if clip.split == "train" else clip for clip in dataset.clips)
        dataset = replace(dataset, clips=tuple(clips))
    rows = dataset.get_split_rows("train")
    if not (unverified_count := int(np.count_nonzero(~dataset.verified[rows]))):
        raise DatasetError("all training clips are verified; add a 0/1 `verified` column or pass --doubt-all")

    probabilities = np.full(dataset.targets.shape, np.nan)
    probabilities[rows] = np.mean([read_out_of_fold(run, dataset.select_rows(rows)) for run in runs], axis=0)
    revised, changes = relabel_clips(dataset, probabilities, policy)

    table = ((item.clip, item.kind, item.old, item.new, round(item.probability, 3)) for item in changes)
    write_table(output_directory / CHANGES_FILE, CHANGES_COLUMNS, table)
    write_dataset(revised, output_directory)
    return unverified_count, changes


def relabel_clips(
    dataset: Dataset, probabilities: Array, policy: RelabelPolicy
) -> tuple[Dataset, list[LabelChange]]:
    """Revise the unverified clips. `probabilities` is (clips, keys), NaN without an out-of-fold prediction.

    A promoted clip gets the weight of a verified clip, but does not become ground truth for scoring.
    """
    is_eligible = ~dataset.verified & ~np.isnan(probabilities).all(axis=1)
    proposed = (_replace_classes if dataset.single_label else _revise_tags)(dataset, probabilities, policy)
    targets = np.where(is_eligible[:, None], proposed, dataset.targets).astype(np.float32)

    # The lowest probability that the models give to any label of a clip.
    agreement = np.where(dataset.present, probabilities, 1 - probabilities)
    agreement = np.fmin.reduce(np.where(dataset.mask, agreement, np.nan), axis=1)
    is_changed = (targets != dataset.targets).any(axis=1)
    is_promoted = is_eligible & ~is_changed & (agreement >= policy.promotion_threshold)

    clips = tuple(
        replace(clip, weight=1.0 if is_promoted[row] else policy.weight) if is_eligible[row] else clip
        for row, clip in enumerate(dataset.clips)
    )
    changes = list[LabelChange]()
    for row in np.flatnonzero(is_changed).tolist():
        changes += _describe_changes(dataset, row, targets[row], probabilities[row])
    for row in np.flatnonzero(is_promoted).tolist():
        tags = "; ".join(dict.fromkeys(np.compress(dataset.present[row], get_tag_names(dataset.taxonomy))))
        changes.append(LabelChange(dataset.names[row], "promoted", tags, tags, float(agreement[row])))
    return replace(dataset.replace_targets(targets), clips=clips), changes


def _replace_classes(dataset: Dataset, probabilities: Array, policy: RelabelPolicy) -> Array:
    is_verified = dataset.verified & ~np.isnan(probabilities).all(axis=1)
    classes, confidence = np.nan_to_num(probabilities).argmax(axis=1), np.fmax.reduce(probabilities, axis=1)
    threshold = policy.promotion_threshold if policy.confidence is None else policy.confidence
    if policy.confidence is None and is_verified.sum() >= MIN_VERIFIED_COUNT:
        # The expected gain: a correct prediction fixes a wrong label, and a wrong one corrupts a correct one.
        is_correct = dataset.present[np.arange(len(dataset)), classes]
        gains = np.where(is_correct, policy.noise_rate, policy.noise_rate - 1)
        threshold = _find_best_threshold(confidence[is_verified], gains[is_verified])
    one_hot = np.eye(probabilities.shape[1])[classes]
    return np.where((confidence >= threshold)[:, None], one_hot, dataset.targets)


def _revise_tags(dataset: Dataset, probabilities: Array, policy: RelabelPolicy) -> Array:
    """Add and remove each tag independently. Removal requires verified clips, or it would erase rare tags."""
    targets = dataset.targets.copy()
    for column, scores in enumerate(probabilities.T):
        is_present, is_known = dataset.present[:, column], dataset.mask[:, column]
        is_verified = dataset.verified & is_known & ~np.isnan(scores)
        truth, verified_scores = is_present[is_verified], scores[is_verified]
        add_threshold, remove_threshold = policy.promotion_threshold, -np.inf
        if min(truth.sum(), (~truth).sum()) >= MIN_VERIFIED_COUNT:
            # Assume a false negative rate of `noise_rate`, and an equal number of false positives.
            fn_rate = policy.noise_rate
            fp_rate = min(fn_rate * truth.sum() / (~truth).sum(), fn_rate)
            add_threshold = _find_best_threshold(verified_scores, np.where(truth, fn_rate, fp_rate - 1))
            remove_threshold = -_find_best_threshold(-verified_scores, np.where(truth, fn_rate - 1, fp_rate))
        if policy.confidence is not None:
            add_threshold = max(policy.confidence, 0.5)
        targets[is_known & ~is_present & (scores >= add_threshold), column] = 1
        targets[is_present & (scores <= remove_threshold) & (scores < add_threshold), column] = 0

    # An added fine tag adds its parent, and a removed coarse tag removes its children.
    propagate_to_parents(is_added := targets > dataset.targets, dataset.taxonomy)
    targets[is_added & dataset.labeled] = 1
    targets[(targets < dataset.targets)[:, list(dataset.taxonomy.coarse_indices)]] = 0
    return targets


def _find_best_threshold(scores: Array, gains: Array) -> float:
    """Return the threshold that maximizes the total gain, or infinity if that gain is below one label."""
    negated_scores, score_indices = np.unique(-scores, return_inverse=True)
    total_gains = np.cumsum(np.bincount(score_indices, gains))
    return float(-negated_scores[total_gains.argmax()]) if total_gains.max() >= 1 else np.inf


def _describe_changes(dataset: Dataset, row: int, new: Array, probabilities: Array) -> Iterator[LabelChange]:
    name, old = dataset.names[row], dataset.targets[row]
    if dataset.single_label:
        tags, column = get_tag_names(dataset.taxonomy), new.argmax()
        yield LabelChange(name, "replaced", tags[old.argmax()], tags[column], float(probabilities[column]))
        return
    for column in np.flatnonzero(old != new):
        key = dataset.taxonomy.keys[column]
        change = ("added", "", key) if new[column] else ("removed", key, "")
        yield LabelChange(name, *change, float(probabilities[column]))
