import numpy as np
import pytest

from sensord.domain.taxonomy import Taxonomy
from tests.support.labelled import make_dataset
from trainer.pipelines.relabel import LabelChange, RelabelPolicy, relabel_clips


def make_noisy_dataset(signal_strength, clips=2000, classes=10):
    """Return true classes, a dataset with 30% noise in its unverified labels, and model probabilities."""
    rng = np.random.default_rng(0)
    truth, verified = rng.integers(classes, size=clips), rng.random(clips) < 0.4
    wrong = ~verified & (rng.random(clips) < 0.3)
    labels = (truth + wrong * rng.integers(1, classes, size=clips)) % classes
    probabilities = np.exp(2 * (signal_strength * np.eye(classes)[truth] + rng.normal(size=(clips, classes))))
    dataset = make_dataset(np.eye(classes)[labels], single_label=True, verified=verified)
    return truth, dataset, probabilities / probabilities.sum(axis=1, keepdims=True)


def count_label_errors(dataset, truth):
    return np.count_nonzero(dataset.targets.argmax(axis=1) != truth)


def test_relabel_replaces_or_promotes_only_unverified_labels():
    dataset = make_dataset([[1, 0]] * 5, single_label=True, verified=[True, False, False, False, False])
    probabilities = np.array([[0.1, 0.9], [0.1, 0.9], [0.7, 0.3], [0.6, 0.4], [np.nan, np.nan]])
    revised, changes = relabel_clips(dataset, probabilities, RelabelPolicy())
    assert revised.targets.argmax(axis=1).tolist() == [0, 1, 0, 0, 0]
    assert revised.compute_weights(0.7) == pytest.approx([1, 0.9, 1, 0.9, 0.7])
    assert revised.verified.tolist() == dataset.verified.tolist()
    assert changes == [
        LabelChange("1.wav", "replaced", "tag0", "tag1", 0.9),
        LabelChange("2.wav", "promoted", "tag0", "tag0", 0.7),
    ]


def test_relabel_corrects_noisy_labels_with_accurate_model():
    truth, dataset, probabilities = make_noisy_dataset(signal_strength=3.5)
    assert (
        count_label_errors(relabel_clips(dataset, probabilities, RelabelPolicy())[0], truth)
        < count_label_errors(dataset, truth) / 3
    )


def test_relabel_adds_no_errors_with_weak_model_unless_confidence_is_zero():
    truth, dataset, probabilities = make_noisy_dataset(signal_strength=1)
    assert (
        count_label_errors(relabel_clips(dataset, probabilities, RelabelPolicy())[0], truth)
        <= count_label_errors(dataset, truth) * 1.01
    )
    assert (
        count_label_errors(relabel_clips(dataset, probabilities, RelabelPolicy(confidence=0))[0], truth)
        > count_label_errors(dataset, truth) * 2
    )


def test_relabel_revises_tags_independently_and_keeps_undetected_rare_tag():
    rng = np.random.default_rng(0)
    truth, verified = rng.random((3000, 2)) < [0.3, 0.03], rng.random(3000) < 0.4
    labels = truth.copy()
    labels[:, 0] ^= ~verified & (rng.random(3000) < np.where(truth[:, 0], 0.3, 0.13))
    probabilities = np.c_[
        1 / (1 + np.exp(3 - 6 * truth[:, 0] + rng.normal(0, 1.5, 3000))), rng.random(3000) * 0.05
    ]
    revised, changes = relabel_clips(make_dataset(labels, verified=verified), probabilities, RelabelPolicy())
    assert np.sum(revised.present[:, 0] != truth[:, 0]) < np.sum(labels[:, 0] != truth[:, 0]) / 3
    np.testing.assert_array_equal(revised.present[:, 1], labels[:, 1])
    assert {change.kind for change in changes} == {"added", "removed", "promoted"}


def test_relabel_adds_parent_of_added_tag_and_keeps_unknown_labels():
    taxonomy = Taxonomy(coarse={"1": "alert", "2": "dog"}, fine={"1-1": "horn"})
    dataset = make_dataset([[0, -1, 0]], taxonomy, verified=[False])
    revised, _ = relabel_clips(dataset, np.array([[0.6, 0.99, 0.8]]), RelabelPolicy())
    assert revised.get_tags(0) == ["coarse.alert", "fine.horn"]
    assert not revised.labeled[0, 1]
