"""Measure the memory and speed of one `edge` epoch on a generated dataset of SONYC-UST's full size.

    python -m benchmarks.liu_scale DIR

The set has 18,510 clips of 10 s and 62,022 rows of labels. Each clip is noise with a tone for each tag, as
8-bit WAV to keep it to 6 GB of disk. The features take another 1.5 GB. Linux only.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import soundfile

from sensord.domain.taxonomy import SONYC
from trainer.data.taxonomies import get_tag_titles

SPLIT_SIZES = {"train": 13_538, "validate": 4_308, "test": 664}
ROW_COUNT, ANNOTATOR_COUNT, SENSOR_COUNT = 62_022, 3, 56
SAMPLE_RATE, SAMPLES_PER_CLIP = 32_000, 320_000


def generate_dataset(directory):
    rng, clip_count = np.random.default_rng(0), sum(SPLIT_SIZES.values())
    (directory / "audio").mkdir(parents=True, exist_ok=True)
    noise = rng.normal(0, 2000, SAMPLES_PER_CLIP + 100 * clip_count).astype(np.int16)
    tones = (2000 * np.sin(np.outer(np.geomspace(0.03, 2, len(SONYC.fine)), np.arange(SAMPLE_RATE)))).astype(
        np.int16
    )
    context = ["latitude", "longitude", "year", "week", "day", "hour"]
    rows = [["split", "sensor_id", "audio_filename", "annotator_id", *context]]
    rows[0] += [f"{title}_presence" for title in get_tag_titles(SONYC)]
    for index, split in enumerate(np.repeat(list(SPLIT_SIZES), list(SPLIT_SIZES.values()))):
        fine, sensor = rng.random(len(SONYC.fine)) < 0.06, index * SENSOR_COUNT // clip_count
        tags = np.concatenate([np.bincount(SONYC.parent_indices, fine) > 0, fine])
        samples = noise[100 * index :][:SAMPLES_PER_CLIP].copy()
        samples[rng.integers(SAMPLES_PER_CLIP - SAMPLE_RATE) :][:SAMPLE_RATE] += tones[fine].sum(0, np.int16)
        soundfile.write(directory / "audio" / f"{index}.wav", samples, SAMPLE_RATE, "PCM_U8")
        context_values = [
            40.7 + sensor / 1000,
            -74 + sensor / 900,
            *rng.integers((2016, 1, 0, 0), (2020, 53, 7, 24)),
        ]
        verified = index >= clip_count - (ROW_COUNT - ANNOTATOR_COUNT * clip_count)
        for annotator in range(not verified, ANNOTATOR_COUNT + 1):
            presence = tags & (rng.random(len(tags)) > 0.2) if annotator else tags
            rows.append([split, sensor, f"{index}.wav", annotator, *context_values, *presence.astype(int)])
    assert len(rows) - 1 == ROW_COUNT
    with (directory / "annotations.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    if not (directory / "data/annotations.csv").exists():
        generate_dataset(directory / "data")
    arguments = [
        "train",
        "edge",
        "--data",
        directory / "data",
        "--out",
        directory / "run",
        "--set",
        "epochs=1",
    ]
    process = psutil.Popen([sys.executable, "-m", "trainer", *arguments], stdin=subprocess.DEVNULL)
    # Record the CPU time at which each stage's file appears. Unlike wall time, it is independent of load.
    stages = {"start-up and features": "features/*/index.json", "epoch": "checkpoints/*/state.pt"}
    stage_end_s, peak_kb, cpu_s = {}, 0, 0.0
    while process.status() != psutil.STATUS_ZOMBIE:
        cpu_s = sum(process.cpu_times()[:2])
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak_kb = max([peak_kb, *(int(line.split()[1]) for line in status.splitlines() if "VmHWM" in line)])
        stage_end_s = {
            stage: cpu_s for stage, file in stages.items() if any((directory / "run").glob(file))
        } | stage_end_s
        time.sleep(0.5)
    if process.wait():
        sys.exit("training failed")
    features_s, epoch_s = (
        stage_end_s["start-up and features"],
        stage_end_s["epoch"] - stage_end_s["start-up and features"],
    )
    (row,) = json.loads((directory / "run/run.json").read_text())["history"]
    print(f"Peak resident memory of the whole run: {peak_kb / 1e6:.2f} GB")
    print(f"Start-up and features: {features_s:.0f} s of CPU")
    print(f"Epoch and validation: {epoch_s:.0f} s of CPU, {row['examples'] / epoch_s:.0f} clips per second")
    print(f"Export, scores and report: {cpu_s - stage_end_s['epoch']:.0f} s of CPU")


if __name__ == "__main__":
    main()
