"""Finds the first frame of an MP3 or AAC (ADTS) stream. Neither has a file header or a long signature."""

import re
from typing import Literal

StreamKind = Literal["mp3", "aac"]

MAX_SEARCH_BYTES = 2**14  # Twice the largest frame.
MIN_FRAME_COUNT = 5  # Headerless PCM has sync words by chance, but not at the stated frame distances.
SYNC_PATTERN = re.compile(rb"\xff(?=[\xe2\xe3\xf0-\xf3\xf8-\xfb])")
MPEG1_KBITS_PER_S = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
MPEG2_KBITS_PER_S = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
MPEG1_RATES_HZ = (44_100, 48_000, 32_000)
HEADER_BYTES = 7


def get_id3_size(data: memoryview) -> int:
    """Return the size of the ID3 tag at the start of `data`, or 0."""
    if bytes(data[:3]) != b"ID3":
        return 0
    return 10 + sum(byte << 7 * index for index, byte in enumerate(reversed(data[6:10])))


def find_first_frame(data: memoryview) -> tuple[StreamKind, int] | None:
    """Return the kind of stream and the offset of its first complete frame, or None for other data."""
    start = get_id3_size(data)
    for match in SYNC_PATTERN.finditer(data, start, start + MAX_SEARCH_BYTES):
        if _has_consecutive_frames(data, offset := match.start()):
            return "mp3" if data[offset + 1] & 0x06 else "aac", offset
    return None


def _has_consecutive_frames(data: memoryview, offset: int) -> bool:
    sync = data[offset : offset + 2]
    for index in range(MIN_FRAME_COUNT):
        header = data[offset : offset + HEADER_BYTES]
        if (
            len(header) < HEADER_BYTES
            or header[:2] != sync
            or (size := _get_frame_size(header)) < HEADER_BYTES
        ):
            return index > 1 and offset == len(data)
        offset += size
    return True


def _get_frame_size(header: memoryview) -> int:
    """Return the size in bytes of an ADTS or Layer III frame, or 0 if its header is invalid."""
    if not header[1] & 0x06:
        return int.from_bytes(header[3:6]) >> 5 & 0x1FFF if header[2] >> 2 & 15 < 13 else 0
    version, rate_index = header[1] >> 3 & 3, header[2] >> 2 & 3
    kbits_per_s = (MPEG1_KBITS_PER_S if version == 3 else MPEG2_KBITS_PER_S)[header[2] >> 4]
    if rate_index == 3 or not kbits_per_s:
        return 0
    # MPEG-2 halves both the sample rate and the samples per frame. MPEG-2.5 halves the sample rate again.
    return 144_000 * kbits_per_s * (1 if version else 2) // MPEG1_RATES_HZ[rate_index] + (header[2] >> 1 & 1)
