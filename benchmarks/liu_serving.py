"""Train Liu's systems, and compare what a real daemon serves with the members' fused prediction files.

    python -m benchmarks.liu_serving submission DATA --out DIR
    python -m benchmarks.liu_serving full-width DATA --out DIR
    python -m benchmarks.liu_serving torchrun DATA --out DIR

`submission` is liu-submission-1 at a sixteenth of its width, and `full-width` is liu-1 as in the paper.
`torchrun` trains on two processes twice, once with a SIGKILL and a resume, and compares the weights.
"""

import argparse
import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil

from sensord.model.archive import read_model
from tests.support.daemon import SensorClient, run_daemon
from tests.support.servers import run_broker, run_redis, wait_until
from tests.support.training import has_same_weights, read_weights, to_set_options
from trainer.cli import app
from trainer.data.read import read_clips
from trainer.recipe import load_recipe
from trainer.scoring.predictions import read_predictions

TORCHRUN_COMMAND = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
]
TORCHRUN_COMMAND += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run_trainer(*arguments):
    if app(list(map(str, arguments)), standalone_mode=False):
        sys.exit(1)


def write_validation_predictions(run_directory, data_directory):
    run_trainer(
        "predict",
        run_directory,
        "--data",
        data_directory,
        "--split",
        "validate",
        "--out",
        run_directory / "predicted.csv",
    )
    return run_directory / "predicted.csv"


def compare_with_daemon(model, data_directory, predictions_path):
    expected, clips = read_predictions(predictions_path), read_clips(data_directory, "validate")
    with (
        run_broker() as broker,
        run_redis() as redis,
        run_daemon(model=model, mqtt_url=broker.url, redis_url=redis.url) as daemon,
        SensorClient(broker.url) as sender,
    ):
        for clip in clips:
            context = {
                name: value for name, value in dataclasses.asdict(clip.context).items() if value is not None
            }
            sender.publish_message("1", clip.path.read_bytes(), segment_id=clip.name, **context)
        entries = {entry["segment_id"]: entry for entry in daemon.read_entries("1", len(clips))}
    served = np.array(
        [[float(entries[name].get(key, "nan")) for key in expected.taxonomy.keys] for name in expected.names]
    )
    assert np.array_equal(np.isnan(served), np.isnan(expected.probabilities))
    manifest = read_model(model).manifest
    print(manifest.name, *(member.cpu_precision for member in manifest.members), *manifest.tags)
    print(
        f"Largest difference over {len(clips)} clips: {np.nanmax(abs(served - expected.probabilities)):.6f}"
    )


def check_submission(data_directory, output_directory, assignments):
    options = to_set_options(["width=0.0625", "epochs=2", "batch_size=8", *assignments])
    run_trainer("train", "liu-submission-1", "--data", data_directory, "--out", output_directory, *options)
    recipe = load_recipe("liu-submission-1")
    files = [
        write_validation_predictions(output_directory / "members" / member.name, data_directory)
        for member in recipe.members
    ]
    run_trainer(
        "fuse",
        *files,
        "--weights",
        ",".join(map(str, recipe.weights)),
        "--out",
        output_directory / "fused.csv",
    )
    compare_with_daemon(output_directory / "model.zip", data_directory, output_directory / "fused.csv")


def check_full_width(data_directory, output_directory, assignments):
    run_trainer(
        "train",
        "liu-1",
        "--data",
        data_directory,
        "--out",
        output_directory,
        *to_set_options(["epochs=1", "batch_size=4", *assignments]),
    )
    towers = {
        name.split(".")[1]
        for name in read_weights(output_directory / "model.zip")
        if name.startswith("towers.")
    }
    print(f"Towers: {len(towers)}")
    compare_with_daemon(
        output_directory / "model.zip",
        data_directory,
        write_validation_predictions(output_directory, data_directory),
    )


def check_torchrun(data_directory, output_directory, assignments):
    options = to_set_options(["width=0.25", "epochs=4", "batch_size=16", "loss_monitor=true", *assignments])
    command = [
        *TORCHRUN_COMMAND,
        "-m",
        "trainer",
        "train",
        "edge",
        "--data",
        data_directory,
        "--cache",
        output_directory / "features",
        *options,
    ]
    launcher = psutil.Popen([*command, "--out", output_directory / "killed"])
    wait_until(
        lambda: launcher.poll() is not None or any(output_directory.glob("killed/checkpoints/*/state.pt")),
        3600,
    )
    for process in [*launcher.children(recursive=True), launcher]:
        process.kill()
    launcher.wait()
    assert not (output_directory / "killed/model.zip").exists()
    for name in ("killed", "uninterrupted"):
        subprocess.run([*command, "--out", output_directory / name], check=True)
    print(
        "Identical weights:",
        has_same_weights(
            *(read_weights(output_directory / name / "model.zip") for name in ("killed", "uninterrupted"))
        ),
    )


if __name__ == "__main__":
    checks = {"submission": check_submission, "full-width": check_full_width, "torchrun": check_torchrun}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    checks[args.check](args.data, args.out.absolute(), args.set)
