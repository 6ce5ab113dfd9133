"""Pooling of graph outputs, shared by serving and the trainer's scoring."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray


def pool_windows(
    outputs: NDArray[np.float32], counts: Sequence[int], pooling: str, single_label: bool
) -> NDArray[np.float32]:
    """Pool (windows, keys) to (segments, keys), where segment i has the next `counts[i]` windows."""
    starts = list(accumulate(counts, initial=0))[:-1]
    if pooling == "max":
        pooled = np.maximum.reduceat(outputs, starts)
    else:
        pooled = np.exp(np.add.reduceat(np.log(np.maximum(outputs, 1e-30)), starts) / np.c_[counts])
    if single_label:
        pooled /= np.nansum(pooled, axis=1, keepdims=True)
    return np.asarray(pooled, np.float32)
