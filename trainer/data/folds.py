"""Grouped, stratified validation splits: no sensor or source recording spans two folds."""

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sensord.util.errors import DatasetError
from trainer.data.dataset import PRESENT, Dataset
from trainer.data.table import normalize_name

log = logging.getLogger(__name__)

RowIndices = NDArray[np.intp]
HOLD_OUT_ONE_IN = 5


def partition_dataset(dataset: Dataset, fold_count: int, seed: int) -> list[tuple[RowIndices, RowIndices]]:
    """Return the training and validation rows of each fold. Test clips are in neither.

    A single fold validates on the validate split, or on a fifth of the train split if there is none.
    Multiple folds partition only the train split, which reserves the validate split for the ensemble.
    """
    train, validate = dataset.get_split_rows("train"), dataset.get_split_rows("validate")
    if len(train) < 2:
        raise DatasetError(f"training needs at least 2 clips in the train split, found {len(train)}")
    if not (dataset.labels[train] < PRESENT).any():
        tags = ", ".join(dataset.trainable_keys)
        raise DatasetError(
            f"every training clip has {tags}: add clips of other sounds, or use `trainer add-tag`"
        )
    if fold_count == 1 and len(validate):
        return [(train, validate)]
    training = dataset.select_rows(train)
    folds = assign_folds(training, fold_count, seed) if fold_count > 1 else _assign_holdout(training, seed)
    return [(train[folds != fold], train[folds == fold]) for fold in range(fold_count)]


def assign_folds(dataset: Dataset, fold_count: int, seed: int) -> RowIndices:
    """Return each clip's fold index. Predefined folds apply if their count matches and no group is split."""
    groups = get_group_indices(dataset)
    if (group_count := groups.max() + 1) < fold_count:
        raise DatasetError(
            f"{fold_count} folds need {fold_count} sensors or source recordings, found {group_count}"
        )
    predefined = [clip.fold for clip in dataset.clips]
    preserves_groups = len(set(zip(groups, predefined, strict=True))) == group_count
    if None not in predefined and len(set(predefined)) == fold_count and preserves_groups:
        return np.unique(np.array(predefined), return_inverse=True)[1]
    return _assign_balanced_folds(dataset, groups, fold_count, seed)


def get_group_indices(dataset: Dataset) -> RowIndices:
    """Return each clip's group index. Names are normalized, so "North" and "north" cannot cause leakage."""
    keys = [normalize_name(clip.group) or row for row, clip in enumerate(dataset.clips)]
    index_by_key = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    return np.array([index_by_key[key] for key in keys], np.intp)


def mark_leaking_clips(dataset: Dataset) -> Dataset:
    """Set `may_leak` for clips without a group, or whose group training cannot exclude."""
    groups = [normalize_name(clip.group) for clip in dataset.clips]
    training_groups = {groups[row] for row in dataset.get_split_rows("train")}
    clips = tuple(
        replace(clip, may_leak=True)
        if not group or (len(training_groups) == 1 if clip.split == "train" else group in training_groups)
        else clip
        for clip, group in zip(dataset.clips, groups, strict=True)
    )
    return replace(dataset, clips=clips)


def _assign_holdout(dataset: Dataset, seed: int) -> RowIndices:
    groups = get_group_indices(dataset)
    if not groups.any():
        log.warning("All clips come from one source, so the validation score overestimates generalization.")
        groups = np.arange(len(dataset))
    folds = _assign_balanced_folds(dataset, groups, min(HOLD_OUT_ONE_IN, groups.max() + 1), seed)
    # Group sizes can vary widely, so hold out the fold that is closest to the target size.
    closest_fold = abs(np.bincount(folds) - len(dataset) / HOLD_OUT_ONE_IN).argmin()
    return np.where(folds == closest_fold, 0, 1)


def _assign_balanced_folds(dataset: Dataset, groups: RowIndices, fold_count: int, seed: int) -> RowIndices:
    """Assign groups greedily, largest first, to the fold with the smallest share of the group's tags."""
    verified = dataset.verified[:, None]
    tags = np.hstack([dataset.present & verified, dataset.present & ~verified])
    counts = np.zeros((groups.max() + 1, 2 + tags.shape[1]))
    np.add.at(counts, groups, np.hstack([verified, ~verified, tags]))
    shares = counts / counts.sum(axis=0).clip(1)
    shares[:, :2] *= np.sqrt(tags.any(axis=0).sum() or 1)  # Weight the two clip counts like all tags.

    shuffled = np.random.default_rng(seed).permutation(len(shares))
    fold_shares = np.zeros((fold_count, shares.shape[1]))
    fold_by_group = np.zeros(len(shares), np.intp)
    for group in shuffled[np.argsort(-np.linalg.norm(shares[shuffled], axis=1), kind="stable")]:
        fold_by_group[group] = fold = np.lexsort((fold_shares.sum(axis=1), fold_shares @ shares[group]))[0]
        fold_shares[fold] += shares[group]
    return fold_by_group[groups]
