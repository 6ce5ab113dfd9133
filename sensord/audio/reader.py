"""The interface that the decoders share, and the limits on the layout of audio."""

import io
from abc import ABC, abstractmethod

from sensord.audio.damage import Samples
from sensord.domain.pcm import ENCODING_EXAMPLES
from sensord.util.errors import SegmentRejectedError

MAX_CHANNELS = 8
MIN_RATE_HZ, MAX_RATE_HZ = 4_000, 384_000
DROPOUTS_TAG = "SENSORD_DROPOUTS_MS"  # An Ogg comment with START-END pairs, such as 810-1010,2310-2510.
UNDECODABLE_MESSAGE = (
    "not WAV, FLAC, Ogg, MP3, AAC, MP4, WebM or another supported format, or corrupt; "
    f"headerless PCM needs `sample_rate`, and an `encoding` such as {ENCODING_EXAMPLES}"
)


class AudioReader(ABC):
    """A sequential decoder. A frame is one sample of every channel."""

    header_frame_count = 0  # 0 if the header has no exact length.
    min_frame_count = 0  # With fewer frames, the data only resembled this format.
    truncated = False  # Final once the last block has been read.
    has_headroom = False  # Whether the samples are stored as floats, which may exceed full scale.
    is_lossy = False
    has_codec_padding = False  # Whether the encoder's delay and padding are decoded as audio.
    declared_dropouts_s: tuple[tuple[float, float], ...] = ()  # From a comment that `encode_audio` wrote.

    def __init__(self, sample_rate: int, channel_count: int) -> None:
        if not MIN_RATE_HZ <= sample_rate <= MAX_RATE_HZ:
            detail = f"the sample rate is {sample_rate} Hz; expected 4 to 384 kHz"
            raise SegmentRejectedError("bad_sample_rate", detail)
        if not 1 <= channel_count <= MAX_CHANNELS:
            detail = f"found {channel_count} channels; expected 1 to {MAX_CHANNELS}"
            raise SegmentRejectedError("bad_channels", detail)
        self.sample_rate, self.channel_count = sample_rate, channel_count

    @abstractmethod
    def read_block(self, frame_count: int) -> Samples:
        """Return the next (frames, channels) with full scale at 1. Only the last block is shorter."""

    @abstractmethod
    def close(self) -> None: ...


class BufferFile(io.RawIOBase):
    """A zero-copy file over `data`. `header` overlays its start, and `size` may exceed its length."""

    def __init__(self, data: memoryview, header: bytes = b"", size: int = 0) -> None:
        self._data, self._header, self._position = data, header, 0
        self._end = max(size, len(data))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def count_remaining_bytes(self) -> int:
        return len(self._data) - self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._end)[whence] + offset)
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if len(self._data) < self._position < self._end:  # The decoder probes the reported end for a tag.
            buffer[:] = bytes(len(buffer))
            return len(buffer)
        span = slice(self._position, self._position + len(buffer))
        chunk, overlay = self._data[span], self._header[span]
        buffer[: len(chunk)] = chunk
        buffer[: len(overlay)] = overlay
        self._position += len(chunk)
        return len(chunk)
