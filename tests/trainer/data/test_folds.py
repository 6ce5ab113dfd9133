import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensord.util.errors import DatasetError
from tests.support.labelled import make_dataset
from trainer.data.folds import assign_folds, get_group_indices, partition_dataset


def test_assign_folds_balances_verified_clips_and_classes():
    rng = np.random.default_rng(0)
    classes, verified = rng.integers(10, size=600), rng.random(600) < 0.4
    groups = [f"{label}-{rng.integers(30)}" for label in classes]
    folds = assign_folds(make_dataset(np.eye(10)[classes], verified=verified, group=groups), 5, seed=0)
    assert np.ptp(np.bincount(folds[verified])) <= 2
    assert np.ptp(np.bincount(folds)) <= 3
    assert all(
        np.ptp(np.bincount(folds[verified & (classes == label)], minlength=5)) <= 3 for label in range(10)
    )


@given(
    st.lists(st.sampled_from("abcdefgh"), min_size=3).filter(lambda g: len(set(g)) >= 3), st.integers(0, 9)
)
def test_partition_dataset_holds_out_each_clip_once_without_group_leakage(groups, seed):
    dataset = make_dataset(np.random.default_rng(seed).integers(2, size=(len(groups), 3)), group=groups)
    partitions = partition_dataset(dataset, 3, seed)
    assert sorted(np.concatenate([held_out for _, held_out in partitions])) == list(range(len(groups)))
    for train, held_out in partitions:
        assert len(held_out)
        assert not {groups[row] for row in train} & {groups[row] for row in held_out}


def test_assign_folds_keeps_predefined_folds_unless_they_split_a_group():
    predefined = [1, 1, 1, 2]
    assert assign_folds(make_dataset(np.zeros((4, 1)), fold=predefined), 2, 0).tolist() == [0, 0, 0, 1]
    regrouped = assign_folds(make_dataset(np.zeros((4, 1)), fold=predefined, group="aabb"), 2, 0)
    assert regrouped[2] == regrouped[3]


def test_partition_dataset_uses_validate_split_and_excludes_test_clips():
    dataset = make_dataset(np.zeros((4, 1)), split=["train", "test", "validate", "train"])
    assert [rows.tolist() for rows in partition_dataset(dataset, 1, 0)[0]] == [[0, 3], [2]]
    assert {row for part in partition_dataset(dataset, 2, 0) for rows in part for row in rows} == {0, 3}


def test_partition_dataset_holds_out_a_fifth_without_validate_split():
    ((train, held_out),) = partition_dataset(
        make_dataset(np.zeros((50, 1)), group="a" * 39 + "b" * 9 + "cd"), 1, 0
    )
    assert (len(train), len(held_out)) == (41, 9)


def test_partition_dataset_with_one_group_warns_and_rejects_multiple_folds(caplog):
    dataset = make_dataset(np.zeros((10, 1)), group="a" * 10)
    assert len(partition_dataset(dataset, 1, 0)[0][1]) == 2
    assert "one source" in caplog.text
    with pytest.raises(DatasetError, match="5 folds need 5 sensors"):
        partition_dataset(dataset, 5, 0)


def test_get_group_indices_normalizes_names():
    groups = ["North gate", "north_gate", "south", "", ""]
    assert get_group_indices(make_dataset([[1]] * 5, group=groups)).tolist() == [0, 0, 1, 2, 3]
