import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from tests.support.labelled import make_dataset
from trainer.ensemble.stack import predict_out_of_fold
from trainer.ensemble.stacker import fit_stacker


@pytest.mark.parametrize("class_indices", [[0, 1, 2, 3], [0, 2, 3], [1, 3]])
def test_stacker_matches_scikit_learn_with_class_and_sample_weights(class_indices):
    rng = np.random.default_rng(0)
    classes = rng.choice([*class_indices, class_indices[0], class_indices[0]], 200)
    members, weights = rng.random((200, 2, 4)) + np.eye(4)[classes, None], rng.choice([0.7, 1], 200)
    stacker = fit_stacker(members, make_dataset(np.eye(4)[classes], single_label=True), weights)
    features = members.reshape(200, -1)
    reference = LogisticRegression(class_weight="balanced").fit(features, classes, weights)
    np.testing.assert_allclose(
        stacker.predict_probabilities(members)[:, class_indices], reference.predict_proba(features), atol=1e-5
    )


def test_stacker_selects_informative_model_and_preserves_prior():
    rng = np.random.default_rng(0)
    truth = rng.random((1000, 3)) < [0.5, 0.1, 0.05]
    members = rng.random((1000, 2, 3))
    members[:, 0, 0], members[:, 1, 1] = truth[:, 0], truth[:, 1]
    members[:, 0, 1] = np.nan
    stacked = fit_stacker(members, make_dataset(truth), np.ones(1000)).predict_probabilities(members)
    np.testing.assert_array_equal(stacked[:, :2] > 0.5, truth[:, :2])
    assert stacked[:, 2].mean() == pytest.approx(truth[:, 2].mean(), rel=0.2)


def test_stacker_saturates_for_constant_labels():
    stacked = fit_stacker(
        np.ones((2, 1, 3)), make_dataset([[0, 1, -1]] * 2), np.ones(2)
    ).predict_probabilities(np.ones((1, 1, 3)))
    np.testing.assert_allclose(stacked, [[0, 1, 0]], atol=1e-6)


def test_out_of_fold_predictions_have_no_leakage():
    rng = np.random.default_rng(0)
    classes, members = rng.integers(2, size=100), rng.random((100, 100, 2))
    dataset, weights = make_dataset(np.eye(2)[classes], single_label=True), np.ones(100)
    assert (
        np.mean(
            fit_stacker(members, dataset, weights).predict_probabilities(members).argmax(axis=1) == classes
        )
        > 0.95
    )
    assert np.mean(predict_out_of_fold(members, dataset, weights, c=1).argmax(axis=1) == classes) < 0.65
