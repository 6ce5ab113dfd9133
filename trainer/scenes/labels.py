"""Labels of scenes and of their recordings. Each is ABSENT, PRESENT or UNKNOWN."""

from collections.abc import Sequence

import numpy as np

from sensord.domain.taxonomy import SONYC, Taxonomy, propagate_to_parents
from trainer.data.dataset import ABSENT, PRESENT, UNKNOWN, Dataset, Labels
from trainer.data.table import normalize_name
from trainer.data.taxonomies import (
    build_tag_index,
    find_tag_columns,
    get_categories,
    get_tag_names,
    match_tags,
)


def combine_labels(first: Labels, second: Labels) -> Labels:
    """Return the labels of a mixture: PRESENT overrides UNKNOWN, which overrides ABSENT."""
    return np.where(np.fmax(first, second) == PRESENT, PRESENT, np.maximum(first, second))


def merge_taxonomies(datasets: Sequence[Dataset], added_tags: Sequence[str] = ()) -> Taxonomy:
    """Extend the first two-level taxonomy, or else SONYC's if any name matches it, with the other names."""
    names = {normalize_name(name): name for dataset in datasets for name in get_tag_names(dataset.taxonomy)}
    base = next((dataset.taxonomy for dataset in datasets if dataset.taxonomy.fine), None)
    if base is None and names and not names.keys() & build_tag_index(SONYC).keys():
        return Taxonomy.from_names(dict.fromkeys([*names.values(), *added_tags]))
    base = base or SONYC
    names |= {normalize_name(name): name for name in added_tags}
    new_names = [name for normalized, name in names.items() if normalized not in build_tag_index(base)]
    first_code = 1 + max((int(code) for code in base.coarse if code.isdecimal()), default=0)
    new_tags = {str(code): name for code, name in enumerate(new_names, first_code)}
    return Taxonomy(coarse=base.coarse | new_tags, fine=base.fine)


def make_labels(taxonomy: Taxonomy, names: Sequence[str], value: float) -> Labels:
    """Return (keys,) labels with `value` for `names` and ABSENT for unrelated tags."""
    labels = np.zeros((1, len(taxonomy.keys)), np.float32)
    labels[:, find_tag_columns(taxonomy, names)] = value
    return np.asarray(_apply_hierarchy(labels, taxonomy)[0])


def convert_labels(dataset: Dataset, taxonomy: Taxonomy) -> Labels:
    """Return the dataset's labels as (clips, taxonomy.keys). Tags that the dataset lacks are ABSENT."""
    find_tag_columns(taxonomy, get_tag_names(dataset.taxonomy))  # Raises unless every tag has a match.
    source = np.select([dataset.present, dataset.mask & (dataset.labels == 0)], [PRESENT, ABSENT], UNKNOWN)
    source[source[:, dataset.taxonomy.coarse_indices] == ABSENT] = ABSENT  # Children of an absent parent.
    labels = np.zeros((len(dataset), len(taxonomy.keys)), np.float32)
    labels[:, np.array(match_tags(dataset.taxonomy, taxonomy))] = source
    return _apply_hierarchy(labels, taxonomy)


def _apply_hierarchy(labels: Labels, taxonomy: Taxonomy) -> Labels:
    """Like `expand_labels`, but UNKNOWN also propagates both ways, and an only child equals its parent."""
    propagate_to_parents(labels, taxonomy)
    for category in get_categories(taxonomy):
        parent, children_absent = labels[:, category.column], (labels[:, category.fine] == ABSENT).all(axis=1)
        parent[(parent == ABSENT) & ~children_absent] = UNKNOWN
        labels[np.ix_((parent != ABSENT) & children_absent, category.fine)] = UNKNOWN
        if len(category.fine) == 1:
            labels[:, category.fine[0]] = parent
    return labels
