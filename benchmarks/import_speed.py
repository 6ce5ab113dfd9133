"""Compare `sensord import` with `sensord tag` on a simulated SD card, and on one ten times the size.

python -m benchmarks.import_speed [FILE_COUNT]

The card has a 30 s, 48 kHz recording for each hour. The default of 168 files is one week.
"""

import os
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from redis import Redis

from sensord.synth.ambience import synthesize_street_ambience
from tests.support.servers import run_redis
from tests.support.sounds import encode_audio

RATE, FILE_S = 48_000, 30


def create_card(directory: Path, file_count: int) -> Path:
    """Return a directory of hard links to one recording, named with their times."""
    samples = synthesize_street_ambience(np.random.default_rng(0), FILE_S, RATE) / 10
    (recording := directory / "recording").write_bytes(encode_audio(samples, RATE))
    (card := directory / "card").mkdir()
    for index in range(file_count):
        (card / f"{datetime.now(UTC) - timedelta(hours=index + 1):%Y%m%d_%H}0000.WAV").hardlink_to(recording)
    return card


def measure_command(*arguments: object) -> tuple[float, float, float]:
    """Return the wall-clock seconds, the CPU seconds and the peak memory in MB of a sensord command."""
    start_s = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "sensord", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, arguments
    return time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main(week_file_count: int) -> None:
    print(f"{'command':10} {'segments':>8} {'wall s':>7} {'CPU s':>6} {'Redis CPU s':>11} {'peak MB':>8}")
    for file_count in (week_file_count, 10 * week_file_count):
        with tempfile.TemporaryDirectory() as directory, run_redis() as redis:
            card, client = create_card(Path(directory), file_count), Redis.from_url(redis.url)
            options = card, "--seconds", 10, "--timezone", "UTC", "--device", "cpu"
            importing = "import", *options, "--sensor", "moth", "--redis-url", redis.url
            commands = {"tag": ("tag", *options), "import": importing, "--replace": (*importing, "--replace")}
            for name, arguments in commands.items():
                before = client.info("cpu")
                wall_s, cpu_s, peak_mb = measure_command(*arguments)
                redis_s = sum(
                    client.info("cpu")[key] - before[key] for key in ("used_cpu_sys", "used_cpu_user")
                )
                usage = f"{wall_s:7.1f} {cpu_s:6.1f} {redis_s:11.1f} {peak_mb:8.0f}"
                print(f"{name:10} {file_count * FILE_S // 10:8} {usage}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 168)
