"""Writing scenes as labeled audio files in SONYC-UST's layout."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
from rich.console import Console
from rich.progress import track

from sensord.settings.tables import merge_tables
from trainer.data.dataset import UNKNOWN, Clip, Dataset
from trainer.data.locate import find_label_files
from trainer.data.taxonomies import read_taxonomy
from trainer.data.write import write_dataset
from trainer.recipe import Recipe
from trainer.scenes.library import Library, load_library
from trainer.scenes.mixer import Mixer
from trainer.scenes.settings import validate_scene_settings
from trainer.scenes.waveform import render_scene

log = logging.getLogger(__name__)


def add_scene_sources(recipe: Recipe, events: Sequence[Path], backgrounds: Sequence[Path]) -> Recipe:
    """Return `recipe`, or an ensemble's first member, with a pool for each path in its [scenes] table."""
    while recipe.members:
        recipe = recipe.members[0]
    event_pools = {str(path): {"clips": [str(path.absolute())]} for path in events}
    background_pools = {}
    for path in backgrounds:
        is_labeled = find_label_files(path) if path.is_dir() else path.suffix.lower() == ".csv"
        background_pools[str(path)] = {"clips": [str(path.absolute())], "tags": None if is_labeled else []}
    table = {"events": event_pools, "backgrounds": background_pools}
    return recipe.model_copy(update={"scenes": merge_tables(table, recipe.scenes or {})})


def write_scenes(recipe: Recipe, root: Path, directory: Path, count: int, held_out_share: float) -> Dataset:
    """Mix `count` scenes from the clips under `root`. The two splits share no source recording."""
    settings, front_end = validate_scene_settings(recipe.scenes or {}), recipe.front_end
    taxonomy = read_taxonomy(recipe.taxonomy) if recipe.taxonomy else None
    library = load_library(settings, root, front_end, taxonomy)
    libraries = _split_library(library) if held_out_share else {"train": library}
    mixers = {split: Mixer(subset, settings, front_end) for split, subset in libraries.items()}
    train_count = count - round(count * held_out_share) if "validate" in mixers else count
    (directory / "audio").mkdir(parents=True, exist_ok=True)
    clips, rows, console = [], [], Console(stderr=True)
    indices = track(range(count), "Mixing", console=console, transient=True, disable=not console.is_terminal)
    for index in indices:
        split = "train" if index < train_count else "validate"
        rng = np.random.default_rng([recipe.seed, index])
        scene = mixers[split].draw_scene(front_end.frames, rng)
        path = directory / "audio" / f"scene-{recipe.seed}-{index:06}.flac"
        soundfile.write(
            path, render_scene(scene, mixers[split].renderer, rng), front_end.sample_rate, "PCM_16"
        )
        clips.append(Clip(path.name, path, split, scene.background.group, scene.background.context))
        rows.append(scene.labels)
    # A tag that no recording has was never annotated, so it is UNKNOWN rather than ABSENT.
    labels = np.where(np.isin(library.taxonomy.keys, library.present_keys), np.array(rows), UNKNOWN)
    write_dataset(dataset := Dataset(library.taxonomy, tuple(clips), labels), directory)
    return dataset


def _split_library(library: Library) -> dict[str, Library]:
    clips = (item.recording.clip for item in library.items)
    training, held_out = library.split_by_group([clip for clip in clips if clip.split == "validate"])
    if all(part.backgrounds and (part.events or not library.events) for part in (training, held_out)):
        return {"train": training, "validate": held_out}
    log.warning("There are too few recordings for a validate split, so every scene is in the train split.")
    return {"train": library}
