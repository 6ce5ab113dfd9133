"""Liu's loss monitor, which detects probably mislabeled examples as outliers of the loss."""

import math

import numpy as np

from trainer.examples.sources import BoolArray, FloatArray, IndexArray

OUTLIER_Z_SCORE = 3
MAD_TO_STD = 1.4826
MIN_OUTLIER_LOSS = math.log(2)  # Below this loss, the network gives the label a probability above 0.5.
MIN_GROUP_SIZE = 5


def select_high_loss_examples(
    losses: FloatArray, targets: FloatArray, mask: BoolArray, max_fraction: float
) -> IndexArray:
    """Return the indices to exclude from an epoch, by descending excess loss. Arrays are (examples, keys).

    `losses` must be computed without mixup, which would attribute a wrong label to both examples of a pair.
    Losses are compared only within one tag and label value, because every positive of a rare tag has a high
    loss. At most `max_fraction` of all examples, and of each tag's positives, are selected.
    """
    is_positive = (targets >= 0.5) & mask
    excess = np.zeros(len(losses))
    for column in range(losses.shape[1]):
        for group in (is_positive[:, column], mask[:, column] & ~is_positive[:, column]):
            if group.sum() >= MIN_GROUP_SIZE:
                median = np.median(group_losses := losses[group, column])
                limit = median + OUTLIER_Z_SCORE * MAD_TO_STD * np.median(abs(group_losses - median))
                excess[group] = np.maximum(excess[group], group_losses - max(limit, MIN_OUTLIER_LOSS))

    tag_quotas, selected = (max_fraction * is_positive.sum(0)).astype(int), list[int]()
    for index in np.argsort(-excess, kind="stable")[: np.count_nonzero(excess)]:
        if len(selected) + 1 <= max_fraction * len(losses) and (tag_quotas >= is_positive[index]).all():
            tag_quotas -= is_positive[index]
            selected.append(index)
    return np.array(selected, np.intp)
