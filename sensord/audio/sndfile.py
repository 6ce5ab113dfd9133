"""Decoding through libsndfile, including streamed and truncated files that it would silently misread."""

import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from sensord.audio.damage import Samples
from sensord.audio.frame_sync import get_id3_size
from sensord.audio.reader import DROPOUTS_TAG, AudioReader, BufferFile
from sensord.audio.wav import repair_wav_header
from sensord.util.errors import SegmentRejectedError

# libsndfile supports more, but some have signatures so short that headerless PCM matches them by chance.
SUPPORTED_FORMATS = {"WAV", "WAVEX", "RF64", "W64", "FLAC", "OGG", "MP3", "AIFF"}
FLAC_BIT_DEPTHS = (8, 16, 24)
MAX_MP3_BYTES_PER_S, MP3_MAX_BIT_RATE_RATIO, MP3_TAG_BYTES = 48_000, 40, 4096
MP3_FRAME_SAMPLES = 1152
DROPOUTS_PATTERN, MAX_OGG_PAGE_BYTES = re.compile(rb"%b=([0-9,-]+)" % DROPOUTS_TAG.encode()), 2**16


class _SequentialFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        return False  # Otherwise each read ends with a seek, which fails on FLAC of unknown length.


class _SndfileReader(AudioReader):
    max_coded_frame_bytes = 0  # How far the decoder may rewind from the end if the last frame is truncated.

    def __init__(self, file: _SequentialFile, count_remaining_bytes: Callable[[], int]) -> None:
        super().__init__(file.samplerate, file.channels)
        self._file, self._count_remaining_bytes = file, count_remaining_bytes
        self._position, self._at_eof = 0, False
        subtype, self._is_mp3 = file.subtype, file.format == "MP3"
        self.has_headroom, self.is_lossy = (
            subtype in ("FLOAT", "DOUBLE"),
            self._is_mp3 or file.format == "OGG",
        )
        # libsndfile converts 16-bit samples to floats several times slower than numpy.
        self._dtype = np.int16 if subtype == "PCM_16" else np.float32

    def read_block(self, frame_count: int) -> Samples:
        shape = (
            0 if self._at_eof else min(frame_count, self._file.frames - self._position),
            self.channel_count,
        )
        block = self._read_into(np.empty(shape, self._dtype))
        return np.multiply(block, np.float32(2**-15)) if self._dtype is np.int16 else block

    def close(self) -> None:
        self._file.close()

    def _read_into(self, out: NDArray[Any]) -> NDArray[Any]:
        """Read into `out`, (frames, channels), and return the filled part."""
        start = self._position
        step = MP3_FRAME_SAMPLES if self._is_mp3 else len(out)  # An MP3 error discards the read.
        while not self._at_eof and len(remaining := out[self._position - start :][:step]):
            try:
                count = len(self._file.read(out=remaining))
            except soundfile.LibsndfileError as error:
                # An error at the end of the data means that the last coded frame is truncated.
                if self._count_remaining_bytes() > self.max_coded_frame_bytes or not self._file.tell():
                    detail = f"the audio is corrupt ({error.error_string})"
                    raise SegmentRejectedError("undecodable", detail) from None
                self.truncated = self._at_eof = True
                count = self._file.tell() - self._position
            self._position += count
            self._at_eof |= count < len(remaining)
        return out[: self._position - start]


def open_sndfile(data: memoryview, fd: int | None = None) -> AudioReader | None:
    """Return a reader, or None if libsndfile does not support the data. `fd` is the same data on disk."""
    magic = bytes(data[:4])
    if magic == b"fLaC" and (int.from_bytes(data[20:22]) >> 4 & 31) + 1 not in FLAC_BIT_DEPTHS:
        return None
    header, truncated = repair_wav_header(data) if magic == b"RIFF" else (b"", False)
    is_mp3 = magic.startswith((b"ID3", b"\xff"))
    # libsndfile stops such an MP3 at a length estimated from the file size and the first frame's bit rate.
    is_length_estimated = is_mp3 and not _has_mp3_length_header(data)
    try:
        if fd is not None and not header and not is_mp3:
            # Decoders read a few kB at a time; through Python, each read would wait for the GIL.
            os.lseek(fd, 0, os.SEEK_SET)
            file = _SequentialFile(os.dup(fd))  # libsndfile closes the duplicate, even if opening fails.
            reader = _SndfileReader(file, lambda: len(data) - os.lseek(fd, 0, os.SEEK_CUR))
        else:
            buffer = BufferFile(
                data, header, len(data) * (MP3_MAX_BIT_RATE_RATIO if is_length_estimated else 1)
            )
            reader = _SndfileReader(file := _SequentialFile(buffer), buffer.count_remaining_bytes)
    except soundfile.LibsndfileError:
        return None
    if file.format not in SUPPORTED_FORMATS:
        reader.close()
        return None
    reader.truncated, reader.has_codec_padding = truncated, is_length_estimated
    if magic == b"OggS" and (comment := DROPOUTS_PATTERN.search(data, 0, MAX_OGG_PAGE_BYTES)):
        pairs = re.findall(rb"([0-9]{1,6})-([0-9]{1,6})", comment[1])
        reader.declared_dropouts_s = tuple((int(start) / 1000, int(end) / 1000) for start, end in pairs)
    if magic == b"fLaC":  # The maximum block size, at 24 bits and uncompressed.
        reader.max_coded_frame_bytes = int.from_bytes(data[10:12]) * reader.channel_count * 3
    reader.header_frame_count = 0 if is_length_estimated or file.frames >= 2**62 else file.frames
    if magic[0] == 0xFF:  # PCM that starts with an MP3 sync word decodes to too few frames for its size.
        reader.min_frame_count = (len(data) - MP3_TAG_BYTES) * reader.sample_rate // MAX_MP3_BYTES_PER_S
    return reader


def _has_mp3_length_header(data: memoryview) -> bool:
    """Return whether the first frame after any ID3 tag is a Xing or Info header, which has a frame count."""
    start = get_id3_size(data)
    return any(name in bytes(data[start : start + 48]) for name in (b"Xing", b"Info"))
