import numpy as np
import pytest

from sensord.domain.taxonomy import Taxonomy
from tests.support.labelled import make_dataset
from trainer.retrain import promotion
from trainer.retrain.candidate import fit_random_sample_thresholds
from trainer.retrain.promotion import (
    compare_models,
    describe_held_out_shortage,
    find_forgotten_tags,
    find_tag_regressions,
)

VOICE_TAXONOMY = Taxonomy(coarse={"1": "voice"}, fine={"1-1": "talk", "1-2": "shout"})


def simulate_dataset(seed, clips=60, tags=4, group_size=6):
    """Return a dataset and a function that simulates predictions, with errors correlated within groups."""
    rng, groups = np.random.default_rng(seed), np.arange(clips) // group_size
    truth = rng.random((clips, tags)) < 0.3

    def simulate_model(separation):
        noise = rng.normal(size=(clips, tags)) + rng.normal(size=(clips, tags))[groups]
        return 1 / (1 + np.exp(-(separation * (truth - 0.5) + noise)))

    return make_dataset(truth, group=[f"group {group}" for group in groups]), simulate_model


def test_compare_models_limits_false_pass_rate_for_equal_models():
    simulations = (simulate_dataset(seed) for seed in range(200))
    passes = sum(
        not compare_models(clips, simulate_model(1.5), simulate_model(1.5)).failed_checks
        for clips, simulate_model in simulations
    )
    assert passes <= 14  # 5% of 200 is 10.


def test_compare_models_passes_better_candidate():
    clips, simulate_model = simulate_dataset(0)
    decision = compare_models(clips, simulate_model(1), simulate_model(4))
    assert not decision.failed_checks
    assert 0 < decision.gain_lower_bound < decision.after - decision.before


def test_compare_models_ignores_calibration_change():
    clips, simulate_model = simulate_dataset(0)
    before = simulate_model(2)
    assert compare_models(clips, before, before**2).failed_checks == (
        "mean average precision changes by +0.000, below the minimum of 0.005",
    )


def test_find_tag_regressions_reports_tag_despite_mean_gain():
    clips, simulate_model = simulate_dataset(0)
    before, after = simulate_model(2), simulate_model(6)
    after[:, 2] = simulate_model(0)[:, 2]
    [regression] = find_tag_regressions(clips, before, after)
    assert regression.startswith("coarse.tag2 falls from")


def test_find_tag_regressions_reports_false_positives_of_absent_tag():
    clips = make_dataset(np.zeros((20, 1)))
    assert find_tag_regressions(clips, np.full((20, 1), 0.1), np.full((20, 1), 0.5)) == [
        "the mean squared error of coarse.tag0 rises by 0.24"
    ]


def test_find_forgotten_tags_reports_reduced_probe_response():
    clips, before = make_dataset(np.zeros((20, 2))), np.full((5, 2), 0.8)
    assert find_forgotten_tags(clips, before, before * [0.9, 0.5]) == [
        "coarse.tag1 retains 50% of its probe response"
    ]


def test_find_forgotten_tags_caps_expected_response_at_scored_parent():
    clips, before = make_dataset([[1, -1, -1], [0, 0, 0]] * 10, VOICE_TAXONOMY), np.full((5, 3), 0.9)
    assert find_forgotten_tags(clips, before, np.tile([0.5, 0.5, 0.2], (5, 1))) == [
        "fine.shout retains 40% of its probe response"
    ]


def test_compare_models_adds_new_tag_only_if_it_beats_parent():
    talk, shout = np.arange(60) % 4 == 0, np.arange(60) % 4 == 1
    clips = make_dataset(np.c_[talk | shout, talk, shout], VOICE_TAXONOMY)
    parent = 0.1 + 0.8 * (talk | shout)
    before = np.c_[parent, np.full((60, 2), np.nan)]
    assert compare_models(clips, before, np.c_[parent, parent * talk, parent]).added_tags == ("fine.talk",)


@pytest.mark.parametrize(
    ("clips", "cause"),
    [
        (make_dataset([[0], [1]] * 3), "needs 12 held-out clips and has 6"),
        (make_dataset([[0], [1]] * 10, group=["one hour"] * 20), "its 20 clips are from 1"),
    ],
)
def test_describe_held_out_shortage_reports_cause(clips, cause):
    assert cause in describe_held_out_shortage(clips)


def fit_voice_thresholds(reasons, censored_tags=()):
    """The optimal threshold is 0.2 for random clips and 0.8 for uncertain clips."""
    talk = np.arange(len(reasons)) % 2
    clips = make_dataset(np.c_[talk, talk, 0 * talk], VOICE_TAXONOMY, capture=reasons)
    scores = np.where(np.array(reasons) == "random", 0.1, 0.7) + 0.2 * talk
    return fit_random_sample_thresholds(clips, np.tile(scores[:, None], 3), censored_tags)


def test_fit_random_sample_thresholds_uses_only_random_clips():
    assert fit_voice_thresholds(["random"] * 20 + ["uncertain"] * 60) == {
        "coarse.voice": 0.2,
        "fine.talk": 0.2,
    }
    assert fit_voice_thresholds(["uncertain"] * 30 + [""] * 30) == {}


def test_fit_random_sample_thresholds_skips_censored_tags():
    assert fit_voice_thresholds(["random"] * 20, censored_tags=["coarse.voice"]) == {}


def make_detections(*counts, clip_count=40):
    return np.arange(clip_count)[:, None] < np.array(counts)


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        ((2, 10), None),
        ((0, 9), None),
        ((0, 8), "true positives from 10 to 8"),
        ((9, 10), "not statistically significant"),
        ((2, 9), "true positives from 10 to 9"),
        ((10, 10), "10 to 10"),
    ],
)
def test_check_false_positive_reduction_needs_significance_and_limits_lost_recall(after, cause):
    held_out = make_dataset(make_detections(0, 10))
    result = promotion.check_false_positive_reduction(
        held_out, make_detections(10, 10), make_detections(*after)
    )
    assert cause in result if cause else result is None


def test_false_positive_increase_fails_for_tag_without_positives():
    held_out = make_dataset(make_detections(0, 0, clip_count=148))
    before, after = make_detections(1, 1, clip_count=148), make_detections(14, 3, clip_count=148)
    errors = promotion.count_errors(held_out, before, after, held_out.taxonomy.keys)
    assert promotion.find_false_positive_regressions(errors) == [
        "false positives of coarse.tag0 rise from 1 to 14 of 148 held-out clips"
    ]


def test_find_background_regressions_reports_new_and_lost_detections():
    before, after = (
        4 * make_detections(*counts, clip_count=148) - 2 for counts in ((1, 40, 60), (14, 20, 70))
    )
    assert promotion.find_background_regressions(
        ["saw", "dog", "engine"], before, after, np.full(148, "streets")
    ) == [
        "detections of saw rise from 1 to 14 of 148 background clips (streets)",
        "dog keeps 20 of its 40 confident detections in the background clips",
    ]
