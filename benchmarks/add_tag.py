"""`trainer add-tag` with 20 examples: recall on other source recordings, and false positives on streets.

    python -m benchmarks.add_tag RUN DATA [--classes clapping snoring vacuum_cleaner]

RUN has model.zip and folds/model.zip, and DATA is the starter's data directory. The starter trains on every
street clip, so false positives are measured with each cross-validation network, on the sensors that neither
it nor its background embeddings contain.
"""

import argparse
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from sensord.model.archive import ModelFile, read_model, write_model
from sensord.model.tagger import Tagger
from sensord.util.errors import DatasetError
from trainer.data.dataset import Clip, Dataset
from trainer.data.read import read_dataset
from trainer.export.background import BACKGROUND_FILENAME, add_background
from trainer.pipelines.add_tag import add_tag
from trainer.pipelines.predict import predict_clips
from trainer.recipe import load_recipe, validate_recipe
from trainer.scenes.settings import SceneSettings
from trainer.scenes.split import assign_split
from trainer.scenes.task import read_held_out_folds

EXAMPLE_COUNT = 20
RESERVED_CLASSES = ("clapping", "snoring", "vacuum_cleaner")  # The starter never trains on these.
EVENT_DATASETS = ("esc50", "urbansound8k")
NATURE_DATASETS = ("outdoor/esc50", "outdoor/fsc22", "outdoor/soundscapes")

read_cached_dataset = cache(read_dataset)


def list_labeled_clips(
    data: Path, *splits: str, names: Sequence[str] = (*EVENT_DATASETS, *NATURE_DATASETS)
) -> list[tuple[str, Clip]]:
    """Return (class name, clip) for the clips of the named datasets in the starter's `splits`."""
    settings = SceneSettings.model_validate(load_recipe("starter", []).scenes)
    datasets: list[Dataset] = [read_cached_dataset(data / name) for name in names]
    return [
        (dataset.get_tags(row)[0].partition(".")[2], clip)
        for dataset in datasets
        for row, clip in enumerate(dataset.clips)
        if assign_split(clip.group, settings) in splits
    ]


def write_with_background(
    model: ModelFile, path: Path, data: Path, streets: Sequence[Clip], excluded: Collection[str]
) -> Path:
    clips_by_kind = {"streets": streets} | {
        kind: [clip for name, clip in list_labeled_clips(data, "train", names=names) if name not in excluded]
        for kind, names in (("events", EVENT_DATASETS), ("nature", NATURE_DATASETS))
    }
    write_model(path, model.manifest, model.files)
    add_background(path, clips_by_kind)
    return path


def ensure_background(model_path: Path, data: Path, directory: Path) -> Path:
    """Return `model_path`, or a copy with background embeddings if it has none."""
    if BACKGROUND_FILENAME in (model := read_model(model_path)).files:
        return model_path
    streets = read_cached_dataset(data / "sonyc").clips
    return write_with_background(model, directory / "with-background.zip", data, streets, RESERVED_CLASSES)


def iter_folds(run: Path, data: Path, streets: Sequence[Clip]) -> Iterator[tuple[ModelFile, set[str]]]:
    """Yield each fold's network as a model, with the sensors that it holds out."""
    if not (run / "folds/model.zip").exists():
        print(
            "Without folds/model.zip, the network has trained on the scored streets, but the probe has not."
        )
        sensors = sorted({clip.group for clip in streets})
        yield from ((read_model(run / "model.zip"), set(sensors[fold::3])) for fold in range(3))
        return
    model = read_model(run / "folds/model.zip")
    recipe = validate_recipe(model.manifest.members[0].recipe)
    held_out = read_held_out_folds(recipe, data / "sonyc", model.manifest.taxonomy)
    for member, dataset in zip(model.manifest.members, held_out, strict=True):
        manifest = model.manifest.model_copy(update={"members": (member,), "head": None})
        yield ModelFile(manifest, model.files, model.id), {clip.group for clip in dataset.clips}


def split_examples(clips: Sequence[Clip]) -> tuple[list[Clip], list[Clip]]:
    """Return the examples, and the clips of the other source recordings. At least 8 remain for testing."""
    examples = sorted(clips, key=lambda clip: (clip.group, clip.name))[: min(EXAMPLE_COUNT, len(clips) - 8)]
    return examples, [clip for clip in clips if clip.group not in {example.group for example in examples}]


def count_detections(tagger: Tagger, key: str, clips: Sequence[Clip]) -> np.ndarray:
    """Return [tagged clips, all clips]."""
    probabilities = predict_clips(tagger, clips).probabilities[:, tagger.manifest.taxonomy.keys.index(key)]
    return np.array([(probabilities.round(3) >= tagger.manifest.get_threshold(key)).sum(), len(clips)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--classes", nargs="+", default=RESERVED_CLASSES)
    arguments = parser.parse_args()
    run, data, excluded = arguments.run, arguments.data, {*RESERVED_CLASSES, *arguments.classes}
    streets = read_cached_dataset(data / "sonyc").clips
    clips = list_labeled_clips(data, "train", "validation", "test")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, folds = Path(temporary_directory), []
        model_path = ensure_background(run / "model.zip", data, directory)
        for index, (model, sensors) in enumerate(iter_folds(run, data, streets)):
            seen = [clip for clip in streets if clip.group not in sensors]
            path = write_with_background(model, directory / f"{index}.zip", data, seen, excluded)
            folds.append((path, [clip for clip in streets if clip.group in sensors]))

        def extend_model(path: Path, name: str, examples: Sequence[Clip]) -> Tagger:
            add_tag(read_model(path), name, [clip.path for clip in examples], [], directory / "out.zip")
            return Tagger.load(directory / "out.zip", "cpu")

        print("| class | examples | recall | unseen streets tagged | CPU seconds |\n|---|---|---|---|---|")
        for name in arguments.classes:
            examples, unseen = split_examples([clip for label, clip in clips if label == name])
            key, start_s = f"coarse.{name}", time.process_time()
            try:
                tagger, cpu_s = extend_model(model_path, name, examples), time.process_time() - start_s
                found = count_detections(tagger, key, unseen)
                tagged = np.sum(
                    [count_detections(extend_model(p, name, examples), key, c) for p, c in folds], 0
                )
            except DatasetError as error:
                print(f"| {name} | {len(examples)} | {error} | | |", flush=True)
                continue
            print(
                f"| {name} | {len(examples)} | {found[0]} of {found[1]} "
                f"| {tagged[0]} of {tagged[1]} | {cpu_s:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
