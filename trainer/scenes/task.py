"""Training tasks on mixed scenes, validated on held-out real clips."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import numpy as np

from sensord.domain.context import ContextEncoder
from sensord.domain.taxonomy import Taxonomy
from sensord.util.errors import DatasetError, SettingsError
from trainer.data.dataset import UNKNOWN, Clip, Dataset
from trainer.data.features import extract_features
from trainer.data.folds import partition_dataset
from trainer.data.read import read_dataset
from trainer.data.taxonomies import find_tag_columns, match_tags, read_taxonomy
from trainer.examples.task import NegativeSet, Task, ValidationSet
from trainer.examples.teacher_settings import validate_distillation_settings
from trainer.examples.teachers import TeacherEnsemble
from trainer.recipe import Recipe
from trainer.scenes.distillation_source import DistillationSource
from trainer.scenes.example_source import SceneSource
from trainer.scenes.labels import convert_labels
from trainer.scenes.layer import LayerRenderer
from trainer.scenes.library import Library, load_library
from trainer.scenes.mixer import Mixer
from trainer.scenes.settings import SceneSettings, validate_scene_settings
from trainer.scenes.split import split_library
from trainer.scenes.waveform import WaveformRenderer

CALIBRATION_SCENE_COUNT = 96


def build_scene_tasks(recipe: Recipe, data_directory: Path, cache_directory: Path) -> list[Task]:
    """Return one task per fold, then one without validation if `refit` is set or `held_out` is empty."""
    settings, front_end = validate_scene_settings(recipe.scenes or {}), recipe.front_end
    if recipe.folds > 1 and not settings.held_out:
        raise SettingsError("folds > 1 requires scenes.held_out, the labeled dataset to partition")
    taxonomy = read_taxonomy(recipe.taxonomy) if recipe.taxonomy else None
    library = load_library(settings, data_directory, front_end, taxonomy)
    unreported = {library.taxonomy.keys[i] for i in find_tag_columns(library.taxonomy, settings.unreported)}
    if not (tags := tuple(key for key in library.present_keys if key not in unreported)):
        raise DatasetError("insufficient training data: no event or background has a tag")
    folds = (
        read_held_out_folds(recipe, data_directory / settings.held_out, library.taxonomy)
        if settings.held_out
        else []
    )
    dataset_clips = read_dataset(data_directory / settings.held_out).clips if settings.held_out else ()
    teachers = TeacherEnsemble(
        validate_distillation_settings(recipe.distillation),
        data_directory,
        library.taxonomy,
        front_end.sample_rate,
    )
    recordings = (item.recording for item in library.items)
    waveforms = WaveformRenderer(recordings, LayerRenderer(front_end), max(settings.decay_s))

    def build_fold_task(dataset: Dataset | None) -> Task:
        training, held_out = split_library(library, settings, dataset_clips, dataset.clips if dataset else ())
        validation = (
            ValidationSet(dataset, extract_features(dataset.clips, front_end, cache_directory))
            if dataset
            else None
        )
        task = _build_task(recipe, Mixer(training, settings, front_end), tags, validation)
        task = replace(
            task,
            negative_sets=_build_negative_sets(held_out, settings),
            min_threshold=settings.min_threshold,
            background_clips=_group_background_clips(training, settings),
        )
        if not (teachers.teachers and teachers.settings.share):
            return task
        assert isinstance(task.source, SceneSource)
        source = DistillationSource(task.source, waveforms, teachers)
        return replace(task, source=source, data_hash=task.data_hash + teachers.hash)

    return list(map(build_fold_task, [*folds, None] if recipe.refit or not folds else folds))


def _group_background_clips(library: Library, settings: SceneSettings) -> dict[str, Sequence[Clip]]:
    """Group the library's files by their first false-positive limit, with the remaining pools as "other"."""
    pool_names: dict[str, set[str]] = {}
    for name, limit in settings.false_positives.items():
        pool_names[name] = set(limit.kinds).difference(*pool_names.values())
    pool_names["other"] = {pool.name for pool in library.pools}.difference(*pool_names.values())
    return {name: library.to_dataset(names).clips for name, names in pool_names.items()}


def _build_negative_sets(held_out: Library, settings: SceneSettings) -> dict[str, NegativeSet]:
    negative_sets = {}
    for name, limit in settings.false_positives.items():
        if unknown_kinds := set(limit.kinds) - {*settings.events, *settings.backgrounds}:
            raise SettingsError(
                f"false_positives.{name} names unknown pools: {', '.join(sorted(unknown_kinds))}"
            )
        if dataset := held_out.to_dataset(limit.kinds):
            dataset.labels[:, find_tag_columns(dataset.taxonomy, limit.exempt)] = UNKNOWN
            negative_sets[name] = NegativeSet(dataset, limit.rate)
    return negative_sets


def read_held_out_folds(recipe: Recipe, directory: Path, taxonomy: Taxonomy) -> list[Dataset]:
    """Return each fold's validation clips. With several folds, every non-test clip is in exactly one."""
    dataset = read_dataset(directory)
    dataset = dataset.select_rows([clip.split != "test" for clip in dataset.clips])
    clips = tuple(replace(clip, split="train") if recipe.folds > 1 else clip for clip in dataset.clips)
    labels = convert_labels(dataset, taxonomy)
    # A category that the dataset lacks was never checked in its clips, so it is not scored.
    categories = np.array(taxonomy.coarse_indices)
    labeled_categories = categories[np.array(match_tags(dataset.taxonomy, taxonomy))]
    labels[:, ~np.isin(categories, labeled_categories)] = UNKNOWN
    dataset = Dataset(taxonomy, clips, labels)
    return [dataset.select_rows(rows) for _, rows in partition_dataset(dataset, recipe.folds, recipe.seed)]


def _build_task(
    recipe: Recipe, mixer: Mixer, tags: tuple[str, ...], validation: ValidationSet | None
) -> Task:
    if not (library := mixer.library).backgrounds:
        raise DatasetError("no training background remains after holding out the validation clips")
    contexts = [item.recording.clip.context for pool in library.backgrounds for item in pool.items]
    encoder = ContextEncoder()
    if recipe.context != "none":
        encoder = ContextEncoder.from_contexts(contexts, recipe.context)
    label_stride = recipe.network.time_stride if recipe.network.frame_output else 0
    source, rng = SceneSource(mixer, encoder, label_stride), np.random.default_rng(recipe.seed)
    examples = [source.draw_example(recipe.front_end.frames, rng) for _ in range(CALIBRATION_SCENE_COUNT)]
    features = np.stack([example.features for example in examples])
    # Hashing the features covers the synthetic sounds and the mixing, which the file hashes do not.
    digest = sha256(features.round().tobytes())
    digest.update(b"".join(item.recording.hash.encode() + item.labels.tobytes() for item in library.items))
    if validation:
        digest.update("".join(validation.features.hashes).encode() + validation.dataset.targets.tobytes())
    clip_hashes = tuple(sorted({item.recording.hash for item in library.items} - {""}))
    task = Task(library.taxonomy, source, tags, clip_hashes, digest.hexdigest(), encoder)
    return replace(task, validation=validation, calibration_features=features)
