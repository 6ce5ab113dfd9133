import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from sensord.domain.taxonomy import (
    Taxonomy,
    clip_to_parents,
    expand_labels,
    map_columns,
    propagate_to_parents,
)

# Columns: alert, dog, horn, siren. Dog has no children.
TAXONOMY = Taxonomy(coarse={"1": "alert", "2": "dog"}, fine={"1-1": "horn", "1-2": "siren"})


def test_coarse_indices_map_each_key_to_its_coarse_tag():
    assert TAXONOMY.coarse_indices == (0, 1, 0, 0)


def test_clip_to_parents_ignores_nan_parent():
    probabilities = np.array([[0.5, 0.1, 0.9, 0.2], [nan, 0.1, 0.9, nan]])
    clip_to_parents(probabilities, TAXONOMY)
    assert_array_equal(probabilities, [[0.5, 0.1, 0.5, 0.2], [nan, 0.1, 0.9, nan]])


def test_propagate_to_parents_uses_only_positive_children():
    labels = np.array([[0.2, 0, 0.6, nan], [nan, 0, 0, 0.4], [nan, 0, 0, 0], [0.9, 0, 0.3, 0]])
    propagate_to_parents(labels, TAXONOMY)
    assert_array_equal(labels[:, 0], [0.6, 0.4, nan, 0.9])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([0, 0, 1, 0], [1, 0, 1, 0]), ([1, 0, 0, 0], [1, 0, nan, nan]), ([0, 1, 0, 0], [0, 1, 0, 0])],
    ids=["child_only", "parent_only", "childless_parent"],
)
def test_expand_labels_applies_hierarchy_to_vector_and_matrix(labels, expected):
    for array in (np.array(labels, np.float32), np.array([labels], np.float32)):
        expand_labels(array, TAXONOMY)
        assert_array_equal(array.ravel(), expected)


def test_map_columns_reorders_by_key_and_fills_missing_keys_with_nan():
    mapped = map_columns(np.array([[1, 2, 3]], np.float32), ["a", "b", "c"], ["c", "d", "a"])
    assert_array_equal(mapped, np.array([[3, nan, 1]], np.float32), strict=True)
