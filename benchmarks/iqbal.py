"""Reproduce Iqbal et al.'s Tables 4 and 5, and ablate their noisy-label steps, on ESC-50 with label noise.

    python -m benchmarks.iqbal ESC50_DIR WORK_DIR [KEY=VALUE]...

Prints the tables of docs/explanation/iqbal.md. KEY=VALUE applies to every recipe. An interrupted run resumes.
"""

import logging
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from sensord.domain.taxonomy import Taxonomy
from sensord.util.cpu import configure_worker_process
from trainer.commands.predict import run_predict
from trainer.commands.relabel import run_relabel
from trainer.commands.stack import run_stack
from trainer.commands.train import run_train
from trainer.data.dataset import Dataset
from trainer.data.read import read_dataset, read_labels
from trainer.data.write import write_dataset
from trainer.scoring.predictions import read_predictions
from trainer.scoring.ranking import compute_reciprocal_ranks

# The small step count requires a smaller batch size and a higher learning rate than the paper's.
REDUCED_OVERRIDES = ["width=0.125", "folds=2", "batch_size=16", "learning_rate=0.002"]
# A stride in the first convolution, instead of the last pooling, reduces the MACs to a quarter.
REDUCED_OVERRIDES += ["network.stem=2", "network.pools=[2, 2, 2, 2, 1]"]
EPOCHS = {"a": 10, "b": 6}  # Similar step counts, because configuration B has more chunks.
NETWORKS = ("vgg13", "gcnn", "crnn", "gcrnn")
CLIPS_PER_CLASS, TEST_FOLD, UNVERIFIED_FRACTION, MISLABELED_FRACTION = 40, 5, 0.6, 0.3
REPEAT_COUNT = 1


def read_clean_dataset(esc50: Path) -> Dataset:
    """Return the classes with all 40 clips. Fold 5 is the test split, and shares no source with training."""
    dataset = read_dataset(esc50)
    is_complete = dataset.targets.sum(axis=0) == CLIPS_PER_CLASS
    taxonomy = Taxonomy.from_names(np.compress(is_complete, list(dataset.taxonomy.coarse.values())).tolist())
    test_groups = {clip.group for clip in dataset.clips if clip.fold == TEST_FOLD}
    is_leakage_free = np.array(
        [clip.fold == TEST_FOLD or clip.group not in test_groups for clip in dataset.clips]
    )
    dataset = dataset.select_rows(is_leakage_free & dataset.present[:, is_complete].any(axis=1))
    clips = tuple(
        replace(clip, split="test" if clip.fold == TEST_FOLD else "train") for clip in dataset.clips
    )
    return Dataset(taxonomy, clips, dataset.labels[:, is_complete], single_label=True)


def add_label_noise(truth: Dataset) -> Dataset:
    """Mark 60% of the training labels as unverified, and assign a random wrong class to 30% of those."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(truth.get_split_rows("train"))
    unverified = rows[: round(UNVERIFIED_FRACTION * len(rows))]
    targets = truth.targets.copy()
    for row in unverified[: round(MISLABELED_FRACTION * len(unverified))]:
        targets[row] = np.roll(targets[row], rng.integers(1, targets.shape[1]))
    clips = tuple(replace(clip, verified=row not in unverified) for row, clip in enumerate(truth.clips))
    return replace(truth, clips=clips).replace_targets(targets)


class Experiment:
    def __init__(self, esc50: Path, work_directory: Path, assignments: list[str]) -> None:
        self.work_directory, self.assignments = work_directory, assignments
        self.truth = read_clean_dataset(esc50)
        self.noisy_dataset = add_label_noise(self.truth)
        self.noisy_directory = write_dataset(self.noisy_dataset, work_directory / "noisy").parent
        self.verified_dataset = self.noisy_dataset.select_rows(
            [clip.verified and clip.split == "train" for clip in self.noisy_dataset.clips]
        )
        self.test_dataset = self.truth.select_rows(self.truth.get_split_rows("test"))

    def train_recipe(self, name: str, recipe: str, data: Path, *assignments: str) -> Path:
        directory = self.work_directory / name
        if not (directory / "test.csv").exists():
            overrides = [*REDUCED_OVERRIDES, f"epochs={EPOCHS[recipe[-1]]}"]
            run_train(
                recipe,
                data,
                directory,
                [*overrides, *self.assignments, *assignments],
                cache=self.work_directory / "features",
            )
            run_predict(directory, data, directory / "test.csv", "test")
        return directory

    def stack_runs(self, name: str, runs: list[Path]) -> Path:
        directory = self.work_directory / name
        if not (directory / "test.csv").exists():
            run_stack(runs, self.noisy_directory, directory)
            run_predict(directory, self.noisy_directory, directory / "test.csv", "test")
        return directory

    def relabel_dataset(self, name: str, runs: list[Path], confidence: float | None) -> Path:
        directory = self.work_directory / name
        if not directory.exists():
            run_relabel(runs, self.noisy_directory, directory, confidence=confidence)
        return directory

    def compute_ranks(self, runs: list[Path], file: str) -> np.ndarray:
        """Return each clip's reciprocal rank (its term of MAP@3) for the mean of the runs' predictions."""
        clips = self.test_dataset if file == "test.csv" else self.verified_dataset
        predictions = [
            read_predictions(run / file, clips.taxonomy).align_rows(clips.names, self.truth.names)
            for run in runs
        ]
        return compute_reciprocal_ranks(clips.targets.argmax(axis=1), np.mean(predictions, axis=0))


def compare_systems(experiment: Experiment) -> tuple[list[Path], list[str]]:
    single_runs = {
        f"{network.upper()}, {config.upper()}": experiment.train_recipe(
            name, name, experiment.noisy_directory
        )
        for config in "ab"
        for network in NETWORKS
        for name in [f"iqbal-{network}-{config}"]
    }
    members = list(single_runs.values())
    systems = {name: [run] for name, run in single_runs.items()} | {
        "arithmetic mean of 8": members,
        "4-model stack": [experiment.stack_runs("stack-4", [run for run in members if "-gc" in run.name])],
        "8-model stack": [experiment.stack_runs("stack-8", members)],
    }
    lines = ["| system | training set | the same, averaging predictions | test set |", "|---|---|---|---|"]
    for name, runs in systems.items():
        scores = [
            experiment.compute_ranks(runs, file) if (runs[0] / file).exists() else None
            for file in ("out_of_fold.csv", "out_of_fold_epochs.csv", "test.csv")
        ]
        lines.append(
            f"| {name} | {' | '.join('' if ranks is None else f'{ranks.mean():.3f}' for ranks in scores)} |"
        )
    standard_error = scores[-1].std() / np.sqrt(len(experiment.test_dataset))
    verified_count, test_count = len(experiment.verified_dataset), len(experiment.test_dataset)
    counts = f"{verified_count} verified training clips, {test_count} test clips"
    return members, [*lines, "", f"{counts}; standard error on the test set {standard_error:.3f}.", ""]


def compare_noisy_label_steps(experiment: Experiment, member_runs: list[Path]) -> list[str]:
    steps = {
        "none": (experiment.noisy_directory, "unverified_weight=1"),
        "weights": (experiment.noisy_directory,),
        "relabel": (experiment.relabel_dataset("relabelled", member_runs, None),),
        "relabel-all": (experiment.relabel_dataset("relabelled-all", member_runs, 0),),
    }
    true_classes, noisy_classes = (
        dataset.targets.argmax(axis=1) for dataset in (experiment.truth, experiment.noisy_dataset)
    )
    lines = [
        "| steps | wrong labels | corrected | corrupted | promoted (wrongly) | test MAP@3 by seed | mean |",
        "|---" * 7 + "|",
    ]
    for name, (data, *assignments) in steps.items():
        labels = read_labels(data)
        new_classes, promoted = (
            labels.targets.argmax(axis=1),
            np.array([clip.weight == 1 for clip in labels.clips]),
        )
        counts = [
            new_classes != true_classes,
            (noisy_classes != true_classes) & (new_classes == true_classes),
            (noisy_classes == true_classes) & (new_classes != true_classes),
        ]
        runs = [
            member_runs[0]
            if (name, variant) == ("weights", 0)
            else experiment.train_recipe(
                f"{name}-{variant}", "iqbal-vgg13-a", data, *assignments, f"variant={variant}"
            )
            for variant in range(REPEAT_COUNT)
        ]
        scores = [experiment.compute_ranks([run], "test.csv").mean() for run in runs]
        lines.append(
            f"| {name} | {' | '.join(str(count.sum()) for count in counts)} "
            f"| {promoted.sum()} ({np.sum(promoted & (new_classes != true_classes))}) "
            f"| {', '.join(f'{score:.3f}' for score in scores)} | {np.mean(scores):.3f} |"
        )
    return lines


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trainer").setLevel(logging.INFO)
    configure_worker_process()
    experiment = Experiment(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
    members, systems = compare_systems(experiment)
    print("\n".join([*systems, *compare_noisy_label_steps(experiment, members)]))


if __name__ == "__main__":
    main()
