"""Measure a sensor's Redis memory and network bandwidth, and the effect of Opus on its tags.

python -m benchmarks.sizing redis CLIPS_DIR [MODEL_FILE]
python -m benchmarks.sizing codecs CLIPS_DIR
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from redis import Redis

from sensord.audio.decode import decode, read_segments
from sensord.audio.encode import encode_audio
from sensord.domain.entry import build_entry
from sensord.domain.timezones import DAY_MS
from sensord.model.tagger import Tagger
from sensord.settings import Settings
from sensord.store.keys import RedisKeys
from sensord.store.reader import Reader
from sensord.store.writer import Writer
from sensord.util.files import find_audio_files
from tests.support.daemon import SENSORD_COMMAND
from tests.support.servers import run_redis

SEGMENT_MS, MAX_CLIP_COUNT, SENSOR_ID = 10_000, 200, "sensor-0041"


def measure_redis_memory(directory: str, model: str | None = None) -> None:
    """Write one day of a sensor, whose segments are drawn from the tagged clips in `directory`."""
    rng, keys, tagger = random.Random(0), RedisKeys(), Tagger.load(model, device="cpu")
    paths = rng.sample(paths := find_audio_files([Path(directory)]), min(len(paths), MAX_CLIP_COUNT))
    measurements = [tagger.measure_batch([tagger.preprocess_audio(decode(p.read_bytes()))])[0] for p in paths]
    day = round(time.time() * 1000) // DAY_MS - 1
    entries = [
        build_entry(
            rng.choice(measurements),
            sensor_id=SENSOR_ID,
            segment_id=rng.randbytes(16).hex(),
            identity=str(time_ms),
            recorded_at=time_ms,
            received_at=time_ms + SEGMENT_MS,
            timezone="America/New_York",
            duration_s=SEGMENT_MS / 1000,
            model=tagger.model_id,
            thresholds=tagger.manifest.thresholds,
            calibration_db=120,
            latitude=40.72951,
            longitude=-73.99652,
        )
        for time_ms in range(day * DAY_MS, (day + 1) * DAY_MS, SEGMENT_MS)
    ]
    with run_redis() as server, Writer(settings := Settings(redis_url=server.url)) as writer:
        writer.write_outcomes(entries)
        with Redis.from_url(server.url) as client, Reader(server.url) as reader:
            event_count = sum(1 for _ in reader.events(SENSOR_ID))
            print(f"{len(paths)} clips, {len(tagger.keys)} tags, {event_count / 24:.0f} events per hour")
            for name, key, count, days in (
                ("entry", keys.get_entries_key(SENSOR_ID), len(entries), settings.entry_days),
                ("entry's details", keys.get_details_key(SENSOR_ID), len(entries), settings.entry_days),
                (
                    "deduplication marker",
                    keys.get_markers_key(SENSOR_ID),
                    len(entries),
                    settings.session_days + 1,
                ),
                ("hour's sums", keys.get_summaries_key(SENSOR_ID, day), 24, settings.summary_days),
                (
                    "hour's distributions",
                    keys.get_distributions_key(SENSOR_ID, day),
                    24,
                    settings.summary_days,
                ),
                ("hour's events", keys.get_events_key(SENSOR_ID, day), 24, settings.event_days),
            ):
                size_bytes = client.memory_usage(key, samples=0) or 0
                print(f"{name}: {size_bytes / count:.0f} bytes, {size_bytes * days / 1e6:.1f} MB per sensor")
        with tempfile.NamedTemporaryFile(suffix=".csv.gz") as file:
            subprocess.run(
                [*SENSORD_COMMAND, "export", "--redis-url", server.url, "--out", file.name], check=True
            )
            print(f"archived entry: {Path(file.name).stat().st_size / len(entries):.0f} bytes")


def compare_codecs(directory: str) -> None:
    """Compare each codec's size, tags and level with those of the original clips."""
    tagger = Tagger.load(device="cpu")
    clips = [audio for path in find_audio_files([Path(directory)]) for _, audio in read_segments(path)]
    thresholds = np.array([tagger.manifest.get_threshold(key) for key in tagger.keys])

    def compute_tags_and_levels(audios: list) -> tuple[np.ndarray, np.ndarray]:
        results = tagger.measure_batch([tagger.preprocess_audio(audio) for audio in audios])
        tags = [list(result.tags.values()) for result in results]
        return np.array(tags), np.array([result.levels.laeq_dbfs for result in results])

    tags, levels = compute_tags_and_levels(clips)
    print(f"{len(clips)} clips, {tagger.model_id}, {(tags >= thresholds).sum()} tags present")
    for codec in ("flac", "opus"):
        start_s = time.process_time()
        files = [encode_audio(audio, codec) for audio in clips]
        cpu_ms = 1000 * (time.process_time() - start_s) / len(clips)
        bytes_per_s = sum(map(len, files)) / sum(audio.duration_s for audio in clips)
        new_tags, new_levels = compute_tags_and_levels([decode(file) for file in files])
        change, before, after = abs(new_tags - tags), tags >= thresholds, new_tags >= thresholds
        print(
            f"{codec}: {bytes_per_s / 125:.1f} kbit/s, {bytes_per_s * 30 * 86400 / 1e9:.1f} GB in 30 days, "
            f"{cpu_ms:.0f} ms per clip to encode; probabilities change by {change.mean():.3f} on average "
            f"and {np.quantile(change, 0.99):.3f} at the 99th percentile; "
            f"{(before & ~after).sum()} tags lost and {(after & ~before).sum()} gained; "
            f"LAeq changes by {(new_levels - levels).mean():+.2f} dB "
            f"on average and {abs(new_levels - levels).max():.2f} dB at most"
        )


if __name__ == "__main__":
    {"redis": measure_redis_memory, "codecs": compare_codecs}[sys.argv[1]](*sys.argv[2:])
