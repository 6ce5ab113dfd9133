import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from tests.support.labelled import make_dataset
from trainer.scoring.precision import (
    compute_average_precision,
    compute_bootstrap_interval,
    compute_tag_scores,
    fit_thresholds,
)


def generate_noisy_scores(clip_count, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.random(clip_count) < 0.3
    return truth, (truth + rng.normal(0, 0.8, clip_count)).round(1)


def test_average_precision_matches_scikit_learn_with_ties():
    truth, scores = generate_noisy_scores(200)
    assert compute_average_precision(truth, scores) == pytest.approx(average_precision_score(truth, scores))


def test_bootstrap_interval_covers_population_score_and_narrows():
    population_score = compute_average_precision(*generate_noisy_scores(100_000))
    small = np.array([compute_bootstrap_interval(*generate_noisy_scores(100, seed)) for seed in range(20)])
    assert np.mean((small[:, 0] <= population_score) & (population_score <= small[:, 1])) >= 0.85
    assert np.ptp(compute_bootstrap_interval(*generate_noisy_scores(1600))) < np.diff(small).mean() / 3


def test_tag_scores_omit_untrained_tags_and_are_none_without_positives():
    tag_scores = compute_tag_scores(
        make_dataset([[1, 0, 1], [0, 0, 0]]), np.array([[0.9, 0.1, np.nan], [0.2, 0.3, np.nan]])
    )
    assert [(tag.key, tag.average_precision) for tag in tag_scores] == [
        ("coarse.tag0", 1),
        ("coarse.tag1", None),
    ]


def test_threshold_separates_classes_or_defaults_with_few_positives():
    targets = [[1, 1]] + [[1, 0]] * 5 + [[0, 0]] * 6
    scores = np.repeat([[0.3, 0.3], [0.1, 0.1]], 6, axis=0)
    assert fit_thresholds(make_dataset(targets), scores) == {"coarse.tag0": 0.2, "coarse.tag1": 0.5}


@pytest.mark.parametrize(("rate", "typical_score"), [(0.03, 0.01), (0.1, 0.15), (0.3, 0.01), (0.6, 0.7)])
def test_threshold_limits_false_positives_for_uninformative_scores(rate, typical_score):
    rng = np.random.default_rng(0)
    truth, scores = rng.random((300, 1)) < rate, typical_score * rng.uniform(0.7, 1.3, (300, 1))
    (threshold,) = fit_thresholds(make_dataset(truth), scores).values()
    assert threshold >= 0.1
    assert np.mean(scores[~truth] >= threshold) <= min(rate, 0.2)


def test_threshold_is_robust_to_one_low_scoring_positive():
    scores = np.array([0.9, 0.8, 0.8, 0.7, 0.012, *[0.008] * 20])[:, None]
    assert fit_thresholds(make_dataset([[1]] * 5 + [[0]] * 20), scores) == {"coarse.tag0": 0.356}
