"""Decoding of headerless PCM."""

import io
from functools import cache

import numpy as np
import soundfile

from sensord.audio.damage import Samples
from sensord.audio.reader import AudioReader
from sensord.domain.pcm import PcmFormat, SampleFormat
from sensord.util.errors import SegmentRejectedError


class PcmReader(AudioReader):
    """Reads whole frames, and ignores a partial one at the end."""

    def __init__(self, data: memoryview, pcm: PcmFormat) -> None:
        if pcm.sample_rate is None:
            raise SegmentRejectedError(
                "no_sample_rate", "headerless PCM needs `sample_rate`; it has no default"
            )
        super().__init__(pcm.sample_rate, pcm.channels)
        self._format, self._frame_bytes = pcm.sample_format, pcm.frame_bytes
        self.header_frame_count = len(data) // self._frame_bytes
        self.has_headroom = self._format.kind == "float"
        self._remaining = data[: self.header_frame_count * self._frame_bytes]

    def read_block(self, frame_count: int) -> Samples:
        size = frame_count * self._frame_bytes
        data, self._remaining = self._remaining[:size], self._remaining[size:]
        return convert_to_float(data, self._format).reshape(-1, self.channel_count)

    def close(self) -> None:
        self._remaining = memoryview(b"")


def convert_to_float(data: memoryview, sample_format: SampleFormat) -> Samples:
    """Return the samples with full scale at 1."""
    kind, size, order = sample_format.kind, sample_format.size_bytes, sample_format.byte_order
    if kind in ("alaw", "mulaw"):
        return _build_expansion_table(kind)[np.frombuffer(data, np.uint8)]
    if kind == "float":
        with np.errstate(over="ignore", invalid="ignore"):  # The caller rejects values that are not finite.
            return np.frombuffer(data, f"{order}f{size}").astype(np.float32)
    if size == 3:
        widened = np.zeros((len(data) // 3, 4), np.uint8)
        widened[:, slice(1, 4) if order == "<" else slice(3)] = np.frombuffer(data, np.uint8).reshape(-1, 3)
        integers = widened.view(f"{order}i4")[:, 0]
    else:
        integers = np.frombuffer(data, f"{order}i{size}")
    if sample_format.padding_bits:
        integers = integers << sample_format.padding_bits
    min_value = np.iinfo(integers.dtype).min
    if kind == "unsigned":
        integers = integers ^ min_value
    return np.asarray(np.multiply(integers, np.float32(-1 / min_value), dtype=np.float32))


@cache
def _build_expansion_table(kind: str) -> Samples:
    """Return G.711's value for each of the 256 codes."""
    layout = {
        "samplerate": 8000,
        "channels": 1,
        "format": "RAW",
        "subtype": "ALAW" if kind == "alaw" else "ULAW",
    }
    return np.asarray(soundfile.read(io.BytesIO(bytes(range(256))), dtype="float32", **layout)[0])
