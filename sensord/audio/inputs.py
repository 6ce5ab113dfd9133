"""The Python API's audio inputs: whole files, and sample arrays."""

import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from sensord.audio.decode import Audio, Samples, decode_segments, decode_whole, map_file
from sensord.audio.pcm import PcmReader
from sensord.domain.pcm import PcmFormat


def load_audio(path: str | os.PathLike[str]) -> tuple[Samples, int]:
    """Return a file of any duration as mono float32 samples with full scale at 1, and its sample rate.

    Raises `OSError` if the file cannot be read, and `SegmentRejectedError` if it cannot be decoded.
    """
    with map_file(Path(path)) as open_reader:
        audio = decode_whole(open_reader, max_s=math.inf)
    return audio.samples, audio.sample_rate


def split_samples(samples: ArrayLike, sample_rate: float) -> Iterator[tuple[float, Audio]]:
    """Yield (start_s, audio) for an array, with the validation, downmix and segmentation of a file."""
    if not float(sample_rate).is_integer():
        raise ValueError(f"sample_rate must be a whole number of hertz, not {sample_rate!r}")
    frames = _convert_to_frames(samples)
    pcm = PcmFormat("pcm_f32le", int(sample_rate), channels=frames.shape[1])
    return decode_segments(partial(PcmReader, frames.ravel().view(np.uint8).data, pcm))


def _convert_to_frames(samples: ArrayLike) -> Samples:
    """Return contiguous little-endian float32 (frames, channels) with full scale at 1."""
    array = np.asarray(samples)
    if array.dtype.kind in "iu" and array.itemsize <= 4:
        full_scale = 2 ** (8 * array.itemsize - 1)
        array = array.astype(np.float32) / full_scale - (1 if array.dtype.kind == "u" else 0)
    elif array.dtype.kind != "f":  # No PCM format is 64 bits wide, so int64 implies no full scale.
        raise TypeError(
            f"samples must be floats with full scale at 1, or 8-, 16- or 32-bit PCM, not {array.dtype}"
        )
    if array.ndim not in (1, 2):
        raise ValueError(f"samples must have 1 or 2 dimensions, not the shape {array.shape}")
    if array.ndim == 1 or not array.size:
        array = array.reshape(-1, 1)
    elif array.shape[0] < array.shape[1]:  # Valid audio always has more frames than channels.
        array = array.T
    return np.ascontiguousarray(array, "<f4")
