"""Fine-tuning each member of a model on new labels, with self-distillation against forgetting."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sensord.domain.taxonomy import map_columns
from sensord.model.archive import ModelFile, read_model, write_model
from sensord.model.manifest import Member
from sensord.model.tagger import Tagger
from sensord.settings.tables import merge_tables
from trainer.data.dataset import ABSENT, UNKNOWN, Dataset, Labels
from trainer.examples.task import Task, build_clip_task
from trainer.examples.teacher_targets import (
    Recording,
    TeacherTargets,
    compute_teacher_targets,
    get_window_duration_s,
)
from trainer.export.member import export_member
from trainer.recipe import Recipe, validate_recipe
from trainer.retrain.labels import find_supervised_tags
from trainer.retrain.rehearsal import make_rehearsal_recordings
from trainer.training.initialize import initialize_network
from trainer.training.loop import train_network

log = logging.getLogger(__name__)

# For a tag with few positives, negative labels apply only above this probability: all would suppress it.
MIN_FALSE_POSITIVE_PROBABILITY = 0.2
TARGET_MIXTURE_COUNT, MAX_MIXTURES_PER_CLIP = 300, 8
TEACHER_FILE = "start.zip"
# These apply only to the initial training. The weights already include its logit shift.
INITIAL_TRAINING_KEYS = {"scenes", "pretrain", "folds", "refit", "distillation", "logit_shift", "thresholds"}


def train_candidate(
    incumbent: ModelFile,
    training: Dataset,
    recordings: Sequence[Recording],
    overrides: Mapping[str, Any],
    work_directory: Path,
) -> ModelFile:
    """Fine-tune on `training`, whose audio is `recordings`. An ensemble's head is not retrained."""
    old = incumbent.manifest
    tags = tuple(key for key in training.taxonomy.keys if key in {*old.tags, *find_supervised_tags(training)})
    # Captured and external clips get separate mixture budgets, so a large external dataset cannot dominate.
    clip_counts = Counter(bool(clip.capture) for clip in training.clips)
    budgets = [round(TARGET_MIXTURE_COUNT / clip_counts[bool(clip.capture)]) for clip in training.clips]
    recordings = [
        replace(recording, mixture_count=min(budget, MAX_MIXTURES_PER_CLIP))
        for recording, budget in zip(recordings, budgets, strict=True)
    ]
    members, files = [], {old.head: incumbent.files[old.head]} if old.head else {}
    for index, member in enumerate(old.members):
        if len(old.members) > 1:
            log.info("Network %d of %d.", index + 1, len(old.members))
        _write_member_model(incumbent, member, work_directory / TEACHER_FILE)
        recipe = _build_recipe(member, work_directory / TEACHER_FILE, overrides)
        task = _build_task(recipe, training, recordings, tags, work_directory)
        network = train_network(recipe, task, work_directory / "checkpoints").network
        # A small dataset overfits quickly. Averaging with the initial weights preserves generalization.
        initial_network = initialize_network(recipe, task)
        for weight, initial_weight in zip(network.parameters(), initial_network.parameters(), strict=True):
            weight.data.lerp_(initial_weight.data, 0.5)
        exported = export_member(network, recipe, task, f"member-{index}")
        members.append(exported.member)
        files |= exported.files
    manifest = old.model_copy(update={"taxonomy": training.taxonomy, "tags": tags, "members": tuple(members)})
    return ModelFile(manifest, files, manifest.name)


def compute_targets(examples: TeacherTargets, training: Dataset) -> Labels:
    """Return (examples, keys): reliable labels, else the teacher's probabilities, else UNKNOWN."""
    labels, probabilities = examples.assign_labels(training), examples.teacher_probabilities
    is_supervised = np.isin(training.taxonomy.keys, find_supervised_tags(training))
    is_false_positive = (labels == ABSENT) & (probabilities >= MIN_FALSE_POSITIVE_PROBABILITY)
    labels[(labels == ABSENT) & ~is_supervised & ~is_false_positive] = UNKNOWN
    unmixed = np.where(np.isnan(labels), probabilities, labels)
    # A mixture is at least its components' labels and, where labels apply, at most their targets.
    upper_bound = unmixed[examples.component_indices].max(axis=1)
    lower_bound = np.nan_to_num(labels)[examples.component_indices].max(axis=1)
    has_false_positive = is_false_positive[examples.component_indices].any(axis=1)
    is_bounded = (is_supervised | has_false_positive) & ~np.isnan(upper_bound)
    mixed = np.where(is_bounded, np.fmin(probabilities, upper_bound), probabilities)
    mixed = np.where(lower_bound > 0, np.fmax(lower_bound, mixed), mixed)
    return np.where(examples.is_unmixed[:, None], unmixed, mixed)


def _write_member_model(model: ModelFile, member: Member, path: Path) -> None:
    files = {name: model.files[name] for name in (member.cpu_graph, member.gpu_graph, member.weights)}
    write_model(path, model.manifest.model_copy(update={"members": (member,), "head": None}), files)


def _build_recipe(member: Member, teacher_path: Path, overrides: Mapping[str, Any]) -> Recipe:
    table = {key: value for key, value in member.recipe.items() if key not in INITIAL_TRAINING_KEYS}
    table |= {"init": teacher_path, "context": member.context.encoding}
    return validate_recipe(merge_tables(table, overrides))


def _build_task(
    recipe: Recipe, training: Dataset, recordings: Sequence[Recording], tags: tuple[str, ...], directory: Path
) -> Task:
    teacher = Tagger(read_model(directory / TEACHER_FILE, include_weights=False))
    contexts, taxonomy = [recording.context for recording in recordings], training.taxonomy
    rehearsal = make_rehearsal_recordings(contexts, get_window_duration_s(recipe.front_end))
    examples = compute_teacher_targets(teacher, [*recordings, *rehearsal], recipe.front_end, directory)
    probabilities = map_columns(examples.teacher_probabilities, teacher.manifest.taxonomy.keys, taxonomy.keys)
    examples = replace(examples, teacher_probabilities=probabilities)
    targets = compute_targets(examples, training)
    dataset = examples.to_dataset(taxonomy, targets, teacher.manifest.single_label)
    return build_clip_task(recipe, dataset, examples.features, tags, None)
