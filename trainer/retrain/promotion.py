"""Promotion checks: a statistically significant gain over the incumbent, and no per-tag regression."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from trainer.data.dataset import Dataset
from trainer.data.folds import get_group_indices
from trainer.scoring.precision import Floats, compute_average_precision

MIN_CLASS_COUNT = 3  # Positives, and also negatives, required to score a tag.
MIN_HELD_OUT_CLIP_COUNT, MIN_GROUP_COUNT, MAX_GROUP_COUNT = 12, 4, 100
CONFIDENCE, NEW_TAG_CONFIDENCE = 0.95, 0.99
MIN_GAIN = 0.005  # In mean average precision.
MIN_TRAINING_ROC_AUC = 0.7
MAX_AVERAGE_PRECISION_DROP, MAX_SQUARED_ERROR_INCREASE, MIN_RETAINED_RESPONSE = 0.1, 0.05, 0.75  # Per tag.
MIN_PROBE_COUNT, MIN_PROBE_RESPONSE = 3, 0.3
# A tag's false positives may rise by the larger of this count and this fraction of its negatives.
MAX_FALSE_POSITIVE_INCREASE, MAX_FALSE_POSITIVE_RATE_INCREASE = 2, 0.02
# On unlabeled clips, its detections may rise by this fraction of the clips plus this fraction of themselves.
MAX_DETECTION_RATE_INCREASE, MAX_RELATIVE_DETECTION_INCREASE = 0.03, 0.2
# On a few dozen clips, any refit moves a borderline true positive, so a small loss is tolerated.
MAX_LOST_HIT_SHARE, FALSE_POSITIVES_PER_LOST_HIT = 0.1, 10
CONFIDENT_MARGIN, MIN_CONFIDENT_COUNT, MIN_RETAINED_DETECTIONS = 1.0, 10, 0.75  # The margin is in logits.

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class TagChange:
    """Average precision before and after. A new tag's baseline is its parent's output, or a constant."""

    key: str
    positive_count: int
    before: float
    after: float


@dataclass(frozen=True)
class TagErrors:
    """Errors on the held-out clips at each model's stored threshold, as (incumbent, candidate)."""

    key: str
    positive_count: int
    negative_count: int
    miss_counts: tuple[int, int]
    false_positive_counts: tuple[int, int]


@dataclass(frozen=True)
class PromotionDecision:
    tags: tuple[TagChange, ...]  # The scorable tags.
    added_tags: tuple[str, ...]  # New tags with a significant gain over their baseline.
    gain_lower_bound: float  # Of the mean over `tags`, at `CONFIDENCE`.
    failed_checks: tuple[str, ...]
    errors: tuple[TagErrors, ...] = ()
    warning: str = ""  # Set if the held-out split is ungrouped.

    @property
    def before(self) -> float:
        return float(np.mean([tag.before for tag in self.tags]))

    @property
    def after(self) -> float:
        return float(np.mean([tag.after for tag in self.tags]))


def find_scorable_columns(dataset: Dataset) -> NDArray[np.intp]:
    positives, negatives = dataset.mask & dataset.present, dataset.mask & ~dataset.present
    return np.flatnonzero(np.minimum(positives.sum(0), negatives.sum(0)) >= MIN_CLASS_COUNT)


def describe_held_out_shortage(held_out: Dataset) -> str | None:
    """Return why `held_out` is insufficient for comparing two models, or None if it suffices."""
    if len(held_out) < MIN_HELD_OUT_CLIP_COUNT:
        return f"the comparison needs {MIN_HELD_OUT_CLIP_COUNT} held-out clips and has {len(held_out)}"
    if (group_count := get_group_indices(held_out).max() + 1) < MIN_GROUP_COUNT:
        return (
            f"the comparison needs held-out clips from {MIN_GROUP_COUNT} groups (a source recording, or one "
            f"sensor's 50 minutes), and its {len(held_out)} clips are from {group_count}"
        )
    return None


def compare_models(held_out: Dataset, before: Floats, after: Floats) -> PromotionDecision:
    """Compare two models' (clips, keys) probabilities, which are NaN for tags that a model lacks.

    The metric is average precision, which depends only on ranking. Even shuffled labels convey each tag's
    prior, so a metric that is sensitive to calibration would report a gain for them.
    """
    taxonomy, samples = held_out.taxonomy, _build_jackknife_samples(held_out)
    tags, added_tags, gains = [], [], []
    for column in find_scorable_columns(held_out):
        if np.isnan(after[0, column]):
            continue
        is_new, truth = np.isnan(before[0, column]), held_out.present[:, column]
        baseline = np.nan_to_num(before[:, taxonomy.coarse_indices[column] if is_new else column])
        masks = samples & held_out.mask[:, column]
        old, new = (
            np.array([compute_average_precision(truth[rows], scores[rows]) for rows in masks])
            for scores in (baseline, after[:, column])
        )
        gain = np.nan_to_num(new - old)  # NaN where the omitted group has all the positives.
        if is_new:
            if _compute_lower_bound(gain, NEW_TAG_CONFIDENCE) <= 0:
                continue
            added_tags.append(taxonomy.keys[column])
        tags.append(TagChange(taxonomy.keys[column], int(truth.sum()), float(old[0]), float(new[0])))
        gains.append(gain)
    if not gains:
        cause = (
            f"no tag is both present and absent in {MIN_CLASS_COUNT} of the {len(held_out)} held-out clips"
        )
        return PromotionDecision((), (), 0, (cause,))
    mean_gain = np.mean(gains, axis=0)
    lower_bound, failed_checks = _compute_lower_bound(mean_gain, CONFIDENCE), []
    if mean_gain[0] < MIN_GAIN:
        failed_checks.append(
            f"mean average precision changes by {mean_gain[0]:+.3f}, below the minimum of {MIN_GAIN}"
        )
    elif lower_bound <= 0:
        failed_checks.append(
            f"the gain of {mean_gain[0]:.3f} in mean average precision is not statistically significant on "
            f"{len(held_out)} held-out clips"
        )
    return PromotionDecision(tuple(tags), tuple(added_tags), lower_bound, tuple(failed_checks))


def check_false_positive_reduction(held_out: Dataset, before: Mask, after: Mask) -> str | None:
    """Return why the (clips, keys) detections are not a significant reduction of false positives, or None.

    This gain needs no positives, and so applies to labels that only say that a tag is absent.
    """
    positives, negatives = held_out.mask & held_out.present, held_out.mask & ~held_out.present
    old, new = ((detections & negatives).sum(1) for detections in (before, after))
    samples = _build_jackknife_samples(held_out)
    summary = f"false positives go from {old.sum()} to {new.sum()}"
    if new.sum() >= old.sum():
        return summary
    if _compute_lower_bound(samples @ (old - new) / samples.sum(1), CONFIDENCE) <= 0:
        return f"{summary}, which is not statistically significant"
    old_hits, new_hits = ((detections & positives).sum() for detections in (before, after))
    tolerance = min(
        math.ceil(MAX_LOST_HIT_SHARE * old_hits), (old - new).sum() // FALSE_POSITIVES_PER_LOST_HIT
    )
    if old_hits - new_hits > tolerance:
        return f"{summary}, but true positives from {old_hits} to {new_hits}"
    return None


def count_errors(
    held_out: Dataset, before: Mask, after: Mask, tags: Collection[str]
) -> tuple[TagErrors, ...]:
    """Count the errors of the (clips, keys) detections, for each of `tags` that has labels."""
    errors = []
    for column, key in enumerate(held_out.taxonomy.keys):
        if key in tags and (rows := held_out.mask[:, column]).any():
            truth, old, new = (matrix[rows, column] for matrix in (held_out.present, before, after))
            misses = int((truth & ~old).sum()), int((truth & ~new).sum())
            false_positives = int((old & ~truth).sum()), int((new & ~truth).sum())
            errors.append(TagErrors(key, int(truth.sum()), int((~truth).sum()), misses, false_positives))
    return tuple(errors)


def find_false_positive_regressions(errors: Iterable[TagErrors]) -> list[str]:
    return [
        f"false positives of {tag.key} rise from {old} to {new} of {tag.negative_count} held-out clips"
        for tag in errors
        for old, new in [tag.false_positive_counts]
        if new - old > max(MAX_FALSE_POSITIVE_INCREASE, MAX_FALSE_POSITIVE_RATE_INCREASE * tag.negative_count)
    ]


def find_detection_increases(keys: Sequence[str], before: Mask, after: Mask, source: str) -> list[str]:
    """Describe each tag whose (clips, keys) detections on unlabeled clips rise beyond the limit."""
    tolerance = max(MAX_FALSE_POSITIVE_INCREASE, MAX_DETECTION_RATE_INCREASE * len(before))
    return [
        f"detections of {key} rise from {old} to {new} of {len(before)} {source}"
        for key, old, new in zip(keys, before.sum(0), after.sum(0), strict=True)
        if new - old > tolerance + MAX_RELATIVE_DETECTION_INCREASE * old
    ]


def find_background_regressions(
    keys: Sequence[str], before: Floats, after: Floats, kinds: NDArray[np.str_]
) -> list[str]:
    """Compare (background clips, keys) logits, which are relative to each model's thresholds."""
    regressions = []
    for kind in np.unique(kinds):
        detections = before[kinds == kind] >= 0, after[kinds == kind] >= 0
        regressions += find_detection_increases(keys, *detections, f"background clips ({kind})")
    for key, was_confident, margins in zip(keys, before.T >= CONFIDENT_MARGIN, after.T, strict=True):
        old, new = was_confident.sum(), (margins[was_confident] >= 0).sum()
        if old >= MIN_CONFIDENT_COUNT and new < MIN_RETAINED_DETECTIONS * old:
            regressions.append(f"{key} keeps {new} of its {old} confident detections in the background clips")
    return regressions


def find_tag_regressions(held_out: Dataset, before: Floats, after: Floats) -> list[str]:
    """Describe each incumbent tag whose average precision or squared error worsens beyond its limit."""
    regressions, scorable_columns = [], find_scorable_columns(held_out)
    for column in np.flatnonzero(~np.isnan(before[0]) & held_out.mask.any(0)):
        key, rows = held_out.taxonomy.keys[column], held_out.mask[:, column]
        truth, old, new = (matrix[rows, column] for matrix in (held_out.present, before, after))
        if column in scorable_columns:
            old_score, new_score = (compute_average_precision(truth, scores) for scores in (old, new))
            if old_score - new_score > MAX_AVERAGE_PRECISION_DROP:
                regressions.append(f"{key} falls from {old_score:.2f} to {new_score:.2f} average precision")
                continue
        if (increase := np.mean((new - truth) ** 2 - (old - truth) ** 2)) > MAX_SQUARED_ERROR_INCREASE:
            regressions.append(f"the mean squared error of {key} rises by {increase:.2f}")
    return regressions


def check_training_fit(training: Dataset, probabilities: Floats) -> list[str]:
    """Fail a candidate that does not fit its training labels, since they cannot have caused its gain."""
    roc_aucs = []
    for column in find_scorable_columns(training):
        rows = training.mask[:, column]
        truth, scores = training.present[rows, column], probabilities[rows, column]
        if not np.isnan(scores[0]):
            pair_count = truth.sum() * (~truth).sum()
            roc_aucs.append(stats.mannwhitneyu(scores[truth], scores[~truth]).statistic / pair_count)
    if not roc_aucs or np.mean(roc_aucs) >= MIN_TRAINING_ROC_AUC:
        return []
    return [
        f"mean ROC AUC on the training clips is {np.mean(roc_aucs):.2f}, "
        f"below the minimum of {MIN_TRAINING_ROC_AUC:.2f} (check for mislabeled clips)"
    ]


def find_forgotten_tags(held_out: Dataset, before: Floats, after: Floats) -> list[str]:
    """Describe each tag that `held_out` cannot score and whose (probes, keys) response drops too far."""
    regressions, scorable_columns, taxonomy = [], find_scorable_columns(held_out), held_out.taxonomy
    for column in np.setdiff1d(np.arange(before.shape[1]), scorable_columns):
        expected, parent = before[:, column], taxonomy.coarse_indices[column]
        if parent in scorable_columns:  # The parent is validated separately, and it caps its children.
            expected = np.minimum(expected, after[:, parent])
        rows = expected >= MIN_PROBE_RESPONSE
        if rows.sum() >= MIN_PROBE_COUNT:
            retained = after[rows, column].sum() / expected[rows].sum()
            if retained < MIN_RETAINED_RESPONSE:
                regressions.append(f"{taxonomy.keys[column]} retains {retained:.0%} of its probe response")
    return regressions


def _build_jackknife_samples(held_out: Dataset) -> Mask:
    """Return (1 + groups, clips). Row 0 is all clips. The others each omit a group of correlated clips."""
    groups = get_group_indices(held_out) % MAX_GROUP_COUNT
    return np.not_equal(groups, np.arange(-1, groups.max() + 1)[:, None])


def _compute_lower_bound(gain: Floats, confidence: float) -> float:
    """Return the one-sided confidence bound of `gain[0]` from its jackknife replicates, `gain[1:]`."""
    degrees_of_freedom = len(gain) - 2
    standard_error = np.sqrt(degrees_of_freedom * gain[1:].var())
    return float(gain[0] - stats.t.ppf(confidence, degrees_of_freedom) * standard_error)
