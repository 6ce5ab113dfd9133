import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensord.domain.taxonomy import Taxonomy
from tests.support.labelled import make_dataset
from trainer.scoring.official import compute_official_scores
from trainer.scoring.scores import compute_primary_metric, compute_scores

ALERT = Taxonomy(coarse={"1": "alert"}, fine={"1-1": "horn", "1-2": "siren", "1-X": "other"})


def compute_reference_counts(truth, predicted):
    """Return the true positives, false positives and false negatives of one clip's horn, siren and X."""
    (*tags, other), (*predictions, predicted_other) = truth, predicted
    tp = sum(t and s for t, s in zip(tags, predictions, strict=True))
    fn = sum(tags) - tp
    if other:
        return tp + (not tp and any(predicted)), 0, fn + (not any(tags) and not any(predicted))
    return tp, sum(predictions) - tp + (predicted_other and not any(tags) and not all(predictions)), fn


@given(st.integers(0, 10_000))
def test_official_scores_match_brute_force_over_thresholds(seed):
    rng = np.random.default_rng(seed)
    truth = np.vstack([[1, 1, 0, 0], rng.random((12, 4)) < 0.3]).astype(bool)
    scores = rng.choice([0, 0.005, 0.01, 0.2, 0.5, 0.6, 0.9, 1], truth.shape)
    points = []
    for threshold in sorted({*scores[:, 1:3][scores[:, 1:3] >= 0.01], 1}, reverse=True):
        rows = zip(truth[:, 1:].tolist(), (scores[:, 1:] >= threshold).tolist(), strict=True)
        tp, fp, fn = np.sum([compute_reference_counts(*row) for row in rows], axis=0)
        points.append((tp / max(tp + fn, 0.5), tp / max(tp + fp, 0.5)))
    recall, precision = zip((0, 1), *sorted(points, key=lambda point: point[0]), (1, 0), strict=True)
    result = compute_official_scores(make_dataset(truth, ALERT), scores, "fine")
    assert result["macro_auprc"] == result["micro_auprc"] == pytest.approx(np.trapezoid(precision, recall))


def test_tag_without_positives_is_excluded_from_macro_average():
    result = compute_scores(
        make_dataset([[1, 0], [0, 0], [1, 0]]), np.array([[0.9, 0.2], [0.1, 0.3], [0.8, 0.1]])
    )["coarse"]
    assert result["class_auprc"] == {"tag0": result["macro_auprc"], "tag1": None}


def test_unlabeled_tag_is_not_false_positive():
    scores = np.array([[0.9], [0.8], [0.95], [0.1]])
    assert compute_scores(make_dataset([[1], [1], [-1], [0]]), scores)["coarse"]["micro_f1"] == 1


def test_scores_use_verified_clips_unless_none_exist():
    targets, scores = np.eye(4), np.array([[0.4, 0.3, 0.2, 0.1]] * 4)
    result = compute_scores(make_dataset(targets, single_label=True, verified=[False] * 4), scores)
    assert (result["map3"], result["accuracy"]) == pytest.approx(((1 + 1 / 2 + 1 / 3 + 0) / 4, 1 / 4))
    assert (
        compute_primary_metric(
            make_dataset(targets, single_label=True, verified=[True, True, False, False]), scores
        )
        == 0.75
    )


def test_untrained_class_scores_zero_map3():
    assert compute_scores(make_dataset([[0, 1]], single_label=True), np.array([[1, np.nan]]))["map3"] == 0
