"""Ablate each of Liu's methods over several seeds, on mixed scenes with simulated annotators.

    trainer mix starter --data DATA --out scenes --count 1200 --validate 0.3
    python -m benchmarks.liu_methods scenes --out methods

Training uses three simulated annotators' votes. Scores use the true labels of the validate split, which
is not used for model selection: every run keeps its last epoch. Repeat the command to resume.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from sensord.util.cpu import configure_worker_process
from trainer.data.dataset import Dataset
from trainer.data.read import read_dataset
from trainer.data.taxonomies import get_categories
from trainer.ensemble.fuse import fuse_predictions
from trainer.examples.task import build_dataset_tasks
from trainer.recipe import Fusion, load_recipe
from trainer.scoring.scores import compute_scores
from trainer.training import distributed
from trainer.training.inference import compute_clip_probabilities, compute_logits
from trainer.training.loop import train_network

ANNOTATOR_COUNT = 3
FALSE_NEGATIVE_RATE, FALSE_POSITIVE_RATE = 0.3, 0.015  # Per annotator and coarse tag.
# Table 1's tower does not converge in a minute of CPU time, so this uses the `edge` network at half width
# and with a quarter of the frames.
SMALL_OVERRIDES = [
    "width=0.5",
    "epochs=14",
    "batch_size=16",
    "best_epochs=0",
    "context=none",
    "network.towers=2",
]
SMALL_OVERRIDES += ["front_end.window=2048", "front_end.hop=2000", "front_end.frames=160"]
BASELINE_OVERRIDES = ["mixup=0", "target_threshold=0"]
THRESHOLD_OVERRIDES = ["target_threshold=0.3", "drop_empty=true"]
BASELINE = "two towers, soft targets"
# Each method's recipe overrides, and its baseline.
METHODS = {
    BASELINE: ([], None),
    "mixup": (["mixup=1"], BASELINE),
    "thresholded targets": (THRESHOLD_OVERRIDES, BASELINE),
    "loss monitor": ([*THRESHOLD_OVERRIDES, "loss_monitor=true"], "thresholded targets"),
    "one tower": (["network.towers=1"], BASELINE),
}
COLUMNS = [(level, kind) for level in ("coarse", "fine") for kind in ("macro_auprc", "micro_auprc")]


def simulate_annotators(truth: Dataset, rng: np.random.Generator) -> Dataset:
    """Replace the train labels with the annotators' mean. An error on a coarse tag affects its children."""
    votes = np.repeat(truth.targets[None], ANNOTATOR_COUNT, 0)
    for column, category in enumerate(get_categories(truth.taxonomy)):
        children = [child for child in category.children if truth.targets[:, child].any()]
        for vote in votes:
            random_values, present = rng.random(len(truth)), truth.targets[:, column] > 0
            vote[np.ix_(present & (random_values < FALSE_NEGATIVE_RATE), [column, *children])] = 0
            false_positive_rows = np.flatnonzero(~present & (random_values < FALSE_POSITIVE_RATE))
            vote[false_positive_rows, column] = 1
            if children:
                vote[false_positive_rows, rng.choice(children, len(false_positive_rows))] = 1
    targets, train_rows = truth.targets.copy(), truth.get_split_rows("train")
    targets[train_rows] = (votes.mean(0) * truth.labeled)[train_rows]
    return truth.replace_targets(targets)


def run_method(truth: Dataset, method, seed, assignments, output_directory):
    """Train once. Return the held-out predictions for each fusion, and the loss monitor's exclusions."""
    recipe = load_recipe("edge", [*BASELINE_OVERRIDES, *assignments, *METHODS[method][0], f"seed={seed}"])
    (task,) = build_dataset_tasks(
        recipe, simulate_annotators(truth, np.random.default_rng(seed)), output_directory / "features"
    )
    trained = train_network(recipe, replace(task, validation=None), output_directory / "checkpoints")
    network, results = trained.network.to(distributed.get_device()), {}
    logits = compute_logits(network, task.build_validation_source(), 64)
    for network.hierarchy.fusion in get_args(Fusion):
        results[network.hierarchy.fusion] = compute_clip_probabilities(network, logits, recipe, task)
    true_targets = truth.targets[[truth.names.index(name) for name in task.training_dataset.names]]
    is_mislabeled = (task.training_dataset.present != (true_targets > 0)).any(1)
    is_excluded = np.isin(
        np.arange(len(is_mislabeled)),
        task.source.clip_indices[trained.excluded_indices[-1]] if trained.excluded_indices else [],
    )
    return results | {"wrong": is_mislabeled, "dropped": is_excluded}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    configure_worker_process()
    truth = read_dataset(args.scenes)
    held_out, seeds = truth.select_rows(truth.get_split_rows("validate")), range(args.seeds)
    runs = {
        (m, seed): run_method(truth, m, seed, SMALL_OVERRIDES + args.set, args.out)
        for seed in seeds
        for m in METHODS
    }

    def score_predictions(predictions):
        return np.array(
            [
                [compute_scores(held_out, probabilities)[level][kind] for level, kind in COLUMNS]
                for probabilities in predictions
            ]
        )

    table = {method: score_predictions(runs[method, seed]["bound"] for seed in seeds) for method in METHODS}
    baselines = {method: baseline for method, (_, baseline) in METHODS.items()}
    for fusion in get_args(Fusion)[1:]:
        table[name := f"coarse and fine fusion: {fusion}"] = score_predictions(
            runs[BASELINE, seed][fusion] for seed in seeds
        )
        baselines[name] = BASELINE
    systems = (np.stack([runs[method, seed]["bound"] for method in METHODS], 1) for seed in seeds)
    fused = (
        fuse_predictions(probabilities, [1] * len(METHODS), truth.taxonomy, False)
        for probabilities in systems
    )
    table["geometric mean of the five"], baselines["geometric mean of the five"] = (
        score_predictions(fused),
        BASELINE,
    )
    table["class frequencies alone"] = score_predictions(
        [np.tile(truth.targets.mean(0), (len(held_out), 1))] * 2
    )

    print("| system | baseline |", " | ".join(f"{level} {kind[:5]}" for level, kind in COLUMNS), "|")
    print("|---" * (2 + len(COLUMNS)) + "|")
    for name, values in table.items():
        baseline = baselines.get(name)
        reported, sign = (values - table[baseline], "+") if baseline else (values, "")
        cells = (
            f"{mean:{sign}.3f} ± {sd:.3f}"
            for mean, sd in zip(reported.mean(0), reported.std(0, ddof=1), strict=True)
        )
        print(f"| {name} | {baseline or ''} |", " | ".join(cells), "|")
    for seed in seeds:
        is_mislabeled, is_excluded = (runs["loss monitor", seed][key] for key in ("wrong", "dropped"))
        print(
            f"Seed {seed}: {is_mislabeled.sum()} of {len(is_mislabeled)} clips are mislabeled. "
            f"In its last epoch the monitor excluded {is_excluded.sum()}, "
            f"{(is_mislabeled & is_excluded).sum()} of them mislabeled."
        )


if __name__ == "__main__":
    main()
