"""Time each of the trainer's steps, excluding startup, at a typical size and at ten times that size.

python -m benchmarks.trainer_steps DIR_OF_10_S_CLIPS
"""

import contextlib
import io
import itertools
import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile

from sensord.domain.taxonomy import SONYC
from sensord.util.files import find_audio_files
from trainer.cli import app
from trainer.data.features import extract_features
from trainer.data.read import read_dataset, read_labels
from trainer.data.table import write_table
from trainer.data.taxonomies import get_tag_titles
from trainer.ensemble.stack import predict_out_of_fold
from trainer.ensemble.stacker import fit_stacker
from trainer.recipe import load_recipe
from trainer.scoring.predictions import write_predictions

AUDIO_CLIP_COUNT = 150
CLIP_COUNT, ROW_COUNT, SCORED_COUNT = 18_510, 62_022, 4_308  # SONYC-UST's sizes.
STACKED_COUNT, MODEL_COUNT = 2_000, 4


def write_labels(path, clips, row_count, scored_count):
    """Write all 78 columns with random labels. Unlike in SONYC-UST, every validation clip is verified."""
    rng, titles = np.random.default_rng(0), get_tag_titles(SONYC)
    header = ["split", "sensor_id", "audio_filename", "annotator_id", "borough", "block"]
    header += ["latitude", "longitude", "year", "week", "day", "hour"]
    header += [f"{title}_presence" for title in titles] + [f"{title}_proximity" for title in titles[8:]]
    table = []
    for row, present in enumerate((rng.random((row_count, len(titles))) < 0.1).astype(int).tolist()):
        clip = row % clips
        id_cells = [
            "validate" if clip < scored_count else "train",
            clip % 44,
            f"{clip}.wav",
            row // scored_count,
        ]
        table.append(
            [*id_cells, 1, 541, 40.73033, -73.9987, 2019, 31, 3, 19, *present, *[-1] * len(SONYC.fine)]
        )
    write_table(path, header, table)


def run_trainer(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        assert not app(list(map(str, arguments)), standalone_mode=False)


def measure_call(function, *arguments):
    start_s = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_s


def measure_audio_steps(directory, count, sources):
    (directory / "audio").mkdir()
    write_labels(directory / "annotations.csv", count, count, count // 5)
    for index, (samples, rate) in zip(range(count), itertools.cycle(sources)):
        soundfile.write(directory / f"audio/{index}.wav", np.roll(samples, index), rate)
    clips, front_end, run = (
        read_dataset(directory).clips,
        load_recipe("edge", []).front_end,
        directory / "run",
    )
    yield (
        f"features, {AUDIO_CLIP_COUNT} clips",
        measure_call(extract_features, clips, front_end, run / "features"),
    )
    run_trainer("train", "edge", "--data", directory, "--out", run, "--set", "epochs=1")
    yield "an `edge` epoch on them", json.loads((run / "run.json").read_text())["history"][0]["seconds"]
    predict_arguments = (
        "predict",
        run / "model.zip",
        "--data",
        directory,
        "--out",
        directory / "predicted.csv",
    )
    yield "`predict` on them", measure_call(run_trainer, *predict_arguments)


def measure_table_steps(directory, scale):
    rng, labels = np.random.default_rng(1), directory / "labels.csv"
    write_labels(labels, CLIP_COUNT * scale, ROW_COUNT * scale, SCORED_COUNT * scale)
    names, files = (
        [f"{clip}.wav" for clip in range(SCORED_COUNT * scale)],
        [directory / f"{n}.csv" for n in range(MODEL_COUNT)],
    )
    for file in files:
        write_predictions(file, names, SONYC, rng.random((len(names), len(SONYC.keys))))
    yield (
        f"`evaluate`, {SCORED_COUNT:,} clips",
        measure_call(run_trainer, "evaluate", files[0], "--annotations", labels),
    )
    fuse_arguments = "fuse", *files, "--annotations", labels, "--out", directory / "fused.csv"
    yield (
        f"`fuse` of {MODEL_COUNT} such files, with fitted weights",
        measure_call(run_trainer, *fuse_arguments),
    )
    dataset = read_labels(labels).select_rows(np.arange(STACKED_COUNT * scale))
    members = dataset.targets[:, None] * 0.3 + 0.7 * rng.random((len(dataset), MODEL_COUNT, len(SONYC.keys)))
    fit_arguments = members, dataset, np.ones(len(dataset)), 1
    stack_s = measure_call(predict_out_of_fold, *fit_arguments) + measure_call(fit_stacker, *fit_arguments)
    yield f"`stack`'s regressions, {MODEL_COUNT} models on {STACKED_COUNT:,} clips", stack_s


def main():
    sources = [soundfile.read(file, dtype="int16") for file in find_audio_files([Path(sys.argv[1])])]
    durations = defaultdict(list)
    for scale in 1, 10:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            for step, duration_s in [
                *measure_audio_steps(directory, AUDIO_CLIP_COUNT * scale, sources),
                *measure_table_steps(directory, scale),
            ]:
                durations[step].append(f"{duration_s:.2f}")
    print("| step | s | s at ten times the size |\n|---|---|---|")
    for step, times in durations.items():
        print("|", " | ".join([step, *times]), "|")


if __name__ == "__main__":
    main()
