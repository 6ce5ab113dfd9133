"""The chunks of a WAV file, including streamed and truncated ones that libsndfile would silently misread."""

import struct
from collections.abc import Iterator

from sensord.audio.pcm import PcmReader
from sensord.audio.reader import AudioReader
from sensord.domain.pcm import PcmFormat

UNKNOWN_LENGTH = 0x7FFF0000  # Encoders that write to a pipe store 0, or a length of at least this.
MAX_CHUNK_COUNT = 64
FORMAT_CHUNK = struct.Struct("<HHIIHH")
PLAIN_ENCODINGS = {(1, 16): "s16le", (3, 32): "f32le"}  # By format tag and bits per sample.


def iter_wav_chunks(data: memoryview) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name, the offset of the content, and the declared length of each chunk."""
    start = 12
    for _ in range(MAX_CHUNK_COUNT):
        if start + 8 > len(data):
            return
        name, length = struct.unpack_from("<4sI", data, start)
        yield name, start + 8, length
        start += 8 + length + length % 2


def open_plain_wav(data: memoryview) -> AudioReader | None:
    """Open 16-bit or float WAV without libsndfile, whose I/O callbacks hold the GIL. Else return None."""
    pcm = None
    for name, start, length in iter_wav_chunks(data) if bytes(data[:4]) == b"RIFF" else ():
        if name == b"fmt " and FORMAT_CHUNK.size <= length <= len(data) - start:
            tag, channel_count, rate, _, frame_bytes, bits = FORMAT_CHUNK.unpack_from(data, start)
            encoding = PLAIN_ENCODINGS.get((tag, bits)) if 8 * frame_bytes == channel_count * bits else None
            pcm = PcmFormat(encoding, rate, channel_count) if encoding else None
        elif name == b"data" and pcm:
            reader = PcmReader(data[start : start + length] if length else data[start:], pcm)
            reader.truncated = len(data) - start < length < UNKNOWN_LENGTH
            return reader
    return None


def repair_wav_header(data: memoryview) -> tuple[bytes, bool]:
    """Return a corrected header if the stored data length is 0, and whether the file is truncated."""
    for name, start, length in iter_wav_chunks(data):
        if name == b"data":
            actual = min(len(data) - start, 2**32 - 1)
            header = b"" if length else bytes(data[: start - 4]) + struct.pack("<I", actual)
            return header, actual < length < UNKNOWN_LENGTH
    return b"", False
