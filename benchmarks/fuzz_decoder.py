"""Fuzz `decode` with seeded mutations of a file in each format, under limits on memory and time.

python -m benchmarks.fuzz_decoder [SECONDS] [SEED]

Anything but finite audio or a rejection is a failure. Its input is saved in the working directory.
"""

import faulthandler
import random
import resource
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from sensord.audio.decode import decode
from sensord.util.errors import SegmentRejectedError
from tests.support.sounds import encode_audio, encode_with_ffmpeg, make_noise, make_tone

MEMORY_LIMIT_BYTES, TIME_LIMIT_S = 1024 * 2**20, 10
FFMPEG_FORMATS = [
    ("ipod", "aac"), ("ipod", "alac"), ("ismv", "aac"), ("adts", "aac"), ("mpegts", "aac"), ("mpegts", "ac3"),
    ("webm", "libopus"), ("matroska", "flac"), ("ogg", "flac"), ("wv", "wavpack"), ("tta", "tta"),
    ("caf", "alac"), ("avi", "mp2"), ("wav", "aac"), ("mp3", "libmp3lame"),
]  # fmt: skip
EXTREME_WORDS = [bytes(4), b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\x00\xff\xff\xff", b"\x00\x00\x00\x01"]


def create_seed_files() -> list[bytes]:
    samples = make_noise(0.3, rms=0.01) + make_tone(440, 0.3)
    files = [encode_with_ffmpeg(samples, *name) for name in FFMPEG_FORMATS]
    files.append(encode_with_ffmpeg(samples, "asf", "wmav2", b="64000"))
    return files + [encode_audio(samples, container=name) for name in ("WAV", "FLAC", "OGG", "AIFF")]


def mutate_file(seed_file: bytes, rng: random.Random) -> bytes:
    """Overwrite, insert, delete or truncate, mostly near the ends, where the headers and indexes are."""
    data = bytearray(seed_file)
    for _ in range(rng.randint(1, 6)):
        offset = rng.choice([rng.randrange(900), -rng.randrange(900), rng.randrange(2**16)]) % (
            len(data) or 1
        )
        length, replacement = rng.choices(
            [
                (1, rng.randbytes(1)),
                (4, rng.choice(EXTREME_WORDS)),
                (0, rng.randbytes(9)),
                (50, b""),
                (2**20, b""),
            ],
            weights=[8, 8, 1, 1, 1],
        )[0]
        data[offset : offset + length] = replacement
    return bytes(data)


def main(duration_s: float, seed: int) -> int:
    seed_files, rng, outcomes, slowest_s = create_seed_files(), random.Random(seed), Counter[str](), 0.0
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_LIMIT_BYTES,) * 2)
    faulthandler.enable()
    while time.process_time() < duration_s:
        data, start_s = mutate_file(rng.choice(seed_files), rng), time.process_time()
        faulthandler.dump_traceback_later(TIME_LIMIT_S, exit=True)
        try:
            outcome = "decoded" if np.isfinite(decode(data).samples).all() else "failure: not finite"
        except SegmentRejectedError as error:
            outcome = error.reason
        except Exception as error:
            outcome = f"failure: {error!r}"
        if outcome.startswith("failure") and not outcomes[outcome]:
            Path(f"fuzz-failure-{outcomes.total()}").write_bytes(data)
        outcomes[outcome] += 1
        slowest_s = max(slowest_s, time.process_time() - start_s)
    faulthandler.cancel_dump_traceback_later()
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(f"{outcomes.total():,} inputs; slowest {slowest_s:.2f} s; peak memory {peak_mb:.0f} MB")
    for outcome, count in outcomes.most_common():
        print(f"{count:8,}  {outcome}")
    return any(outcome.startswith("failure") for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]) if sys.argv[1:] else 60, int(sys.argv[2]) if sys.argv[2:] else 0))
