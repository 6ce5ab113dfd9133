"""WAV files with the metadata that field recorders write."""

import struct

from tests.support.sounds import encode_audio


def build_chunk(name, content):
    return name + struct.pack("<I", len(content)) + content + bytes(len(content) % 2)


def build_wav(samples, rate=8000, before=b"", after=b""):
    """Return a 16-bit WAV file with extra chunks before and after its data."""
    wav = encode_audio(samples, rate)
    return build_chunk(b"RIFF", wav[8:36] + before + wav[36:] + after)


def build_audiomoth_chunk(time_text):
    comment = f"Recorded at {time_text} by AudioMoth 0123456789ABCDEF at medium gain.".encode()
    return build_chunk(b"LIST", b"INFO" + build_chunk(b"ICMT", comment.ljust(384, b"\0")))


def build_guano_chunk(timestamp):
    return build_chunk(b"guan", f"GUANO|Version: 1.0\nTimestamp: {timestamp}\nMake: Test\n".encode())


def build_bext_chunk(date, time, time_reference=0):
    return build_chunk(
        b"bext", (bytes(320) + (date + time).encode() + struct.pack("<Q", time_reference)).ljust(602, b"\0")
    )
