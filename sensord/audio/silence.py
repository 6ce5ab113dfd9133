"""Iqbal et al.'s silence removal, which splits a clip into its non-silent sections."""

import numpy as np
from numpy.typing import NDArray

from sensord.audio.decode import Audio

FRAME_S = 0.02
THRESHOLD_DBFS, TRANSIENT_THRESHOLD_DBFS = -48, -56
TRANSIENT_S, TRANSIENT_RANGE_DB = 0.5, 30
MIN_GAP_S = MARGIN_S = 0.5


def split_on_silence(audio: Audio) -> list[Audio]:
    """Return non-silent sections at least 500 ms apart, with 500 ms margins, or else the whole clip."""
    size = round(FRAME_S * audio.sample_rate)
    frames = audio.samples[: len(audio.samples) // size * size].reshape(-1, size)
    envelope_db = 10 * np.log10(frames.var(axis=1) + 1e-20)

    starts, ends = _find_runs(envelope_db > envelope_db.max() - TRANSIENT_RANGE_DB)
    is_transient = (ends - starts).max() < round(TRANSIENT_S / FRAME_S)
    starts, ends = _find_runs(envelope_db > (TRANSIENT_THRESHOLD_DBFS if is_transient else THRESHOLD_DBFS))
    if not len(starts):
        return [audio]

    is_gap = starts[1:] - ends[:-1] >= round(MIN_GAP_S / FRAME_S)
    margin = round(MARGIN_S / FRAME_S)
    return [
        Audio(audio.samples[max(start - margin, 0) * size : (end + margin) * size], audio.sample_rate)
        for start, end in zip(starts[np.r_[True, is_gap]], ends[np.r_[is_gap, True]], strict=True)
    ]


def _find_runs(mask: NDArray[np.bool_]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the start and end indices of each run of true values."""
    changes = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return changes[::2], changes[1::2]
