"""The retraining pipeline: read labels, train a candidate, evaluate it, and promote it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sensord.capture.directory import CaptureDirectory, find_opted_out_sensors
from sensord.domain.taxonomy import Taxonomy
from sensord.model.archive import ModelFile, read_model
from sensord.settings import Settings
from sensord.util.errors import DatasetError, ModelFileError
from trainer.data.dataset import Dataset
from trainer.examples.teacher_targets import Recording, load_recordings
from trainer.export.background import BACKGROUND_FILENAME
from trainer.recipe import load_recipe
from trainer.retrain.history import CANDIDATE_FILE, LastAttempt, open_history
from trainer.retrain.labels import find_supervised_tags, hash_labels, read_retraining_labels
from trainer.retrain.promotion import MIN_HELD_OUT_CLIP_COUNT, PromotionDecision, describe_held_out_shortage

log = logging.getLogger(__name__)

MIN_TRAINING_CLIP_COUNT, MIN_SITE_CLIP_COUNT = 15, 50
MAX_CAPTURE_DELAY_S = 3600  # Between tagging a clip and storing it.
# Every attempt is another significance test, so repeating it for each new label would inflate false passes.
MIN_NEW_LABEL_FRACTION, MAX_REQUIRED_NEW_LABEL_COUNT = 0.1, 50


@dataclass(frozen=True)
class RetrainingResult:
    message: str
    decision: PromotionDecision | None = None  # None if no candidate was trained.


def run_retraining(
    settings: Settings,
    data_paths: Sequence[Path] = (),
    *,
    taxonomy: Taxonomy | None = None,
    assignments: Sequence[str] = (),
    promote: bool = True,
    force: bool = False,
) -> RetrainingResult:
    """Retrain the live model on the captures and `data_paths`. `force` skips the check for new labels."""
    recipe = load_recipe("_retrain", assignments)
    overrides = recipe.model_dump(exclude_unset=True, exclude={"name", "description", "members"})
    with open_history(settings) as history:
        incumbent = read_model(history.live_model_path)
        _warn_if_not_served(incumbent, history.live_model_path, CaptureDirectory(settings.captures_dir))
        taxonomy = _resolve_taxonomy(incumbent, taxonomy)
        opted_out = find_opted_out_sensors(settings)
        dataset = read_retraining_labels(settings.captures_dir, data_paths, taxonomy, opted_out)
        label_hashes, attempt = hash_labels(dataset), history.read_last_attempt()
        if not force and (shortage := _describe_new_label_shortage(label_hashes, attempt, incumbent.id)):
            return RetrainingResult(f"{shortage} since the last retraining. Nothing was changed.")
        training, recordings, held_out = _split_labels(dataset, incumbent)
        if shortage := _describe_label_shortage(len(dataset), training, held_out):
            return RetrainingResult(f"{shortage} Nothing was changed.")
        # Fine-tuning changes the trunk, which invalidates the background embeddings.
        is_fine_tuning = bool(assignments) or BACKGROUND_FILENAME not in incumbent.files
        if is_fine_tuning:
            _check_negatives_for_new_tags(incumbent, training, held_out)

        from trainer.retrain.candidate import make_candidate  # Loads torch, which most runs do not need.

        method = "Fine-tuning" if is_fine_tuning else "Refitting the output layer of"
        log.info("%s %s on %d clips; %d are held out.", method, incumbent.id, len(training), len(held_out))
        censored_tags = () if settings.capture.allow_speech else settings.capture.speech_tags
        candidate_path = history.directory / CANDIDATE_FILE
        decision = make_candidate(
            incumbent,
            training,
            recordings,
            held_out,
            overrides if is_fine_tuning else None,
            censored_tags,
            history.directory,
        )
        candidate_id = read_model(candidate_path, include_weights=False).id
        if decision.failed_checks:
            reasons = "; ".join(decision.failed_checks)
            message = f"The candidate is rejected: {reasons}. {incumbent.id} stays live."
        elif promote:
            history.promote_model(candidate_path, incumbent.id)
            message = f"Promoted {candidate_id} to {settings.model_path}. `trainer rollback` undoes it."
        else:
            message = f"The candidate, {candidate_path}, would be promoted. {incumbent.id} stays live."
        if promote:
            history.write_last_attempt(label_hashes, frozenset({incumbent.id, candidate_id}))
    return RetrainingResult(message, decision)


def _warn_if_not_served(incumbent: ModelFile, path: Path, captures: CaptureDirectory) -> None:
    for clip in captures.list_clips()[-1:]:
        model_age_s = clip.captured_at / 1000 - path.stat().st_ctime
        if clip.model != incumbent.id and model_age_s > MAX_CAPTURE_DELAY_S:
            log.warning("The daemon seems to serve %s, not %s; specify its --model.", clip.model, path)


def _resolve_taxonomy(incumbent: ModelFile, requested: Taxonomy | None) -> Taxonomy:
    manifest = incumbent.manifest
    if requested is None or requested == manifest.taxonomy:
        return manifest.taxonomy
    if missing_keys := [key for key in manifest.tags if key not in requested.keys]:
        raise DatasetError(f"the taxonomy lacks tags that {incumbent.id} outputs: {', '.join(missing_keys)}")
    if manifest.head:
        raise ModelFileError("an ensemble's taxonomy is fixed; convert it with `trainer distill` first")
    return requested


def _split_labels(dataset: Dataset, incumbent: ModelFile) -> tuple[Dataset, list[Recording], Dataset]:
    """Return the training clips, their audio, and the verified held-out clips that no model trained on."""
    dataset = dataset.select_rows([clip.split != "test" for clip in dataset.clips])
    recordings, trained_hashes = load_recordings(dataset.clips), set(incumbent.manifest.training_clips)
    held_out_rows = {
        recordings[row].hash: row
        for row in dataset.get_split_rows("validate")
        if recordings[row].hash not in trained_hashes and dataset.verified[row]
    }
    rows = [row for row in dataset.get_split_rows("train") if recordings[row].hash not in held_out_rows]
    held_out = dataset.select_rows(list(held_out_rows.values()))
    return dataset.select_rows(rows), [recordings[row] for row in rows], held_out


def _describe_new_label_shortage(hashes: frozenset[str], attempt: LastAttempt, model_id: str) -> str | None:
    new_count, old_count = len(hashes - attempt.label_hashes), len(attempt.label_hashes)
    required_count = min(math.ceil(MIN_NEW_LABEL_FRACTION * old_count), MAX_REQUIRED_NEW_LABEL_COUNT)
    if model_id not in attempt.model_ids or new_count >= required_count:
        return None
    return f"Only {new_count} of the {required_count} new labels required" if new_count else "No new labels"


def _describe_label_shortage(label_count: int, training: Dataset, held_out: Dataset) -> str | None:
    cause = describe_held_out_shortage(held_out)
    if len(training) < MIN_TRAINING_CLIP_COUNT:
        cause = f"training needs {MIN_TRAINING_CLIP_COUNT} clips and has {len(training)}"
    if not cause:
        return None
    unused_count = label_count - len(training) - len(held_out)
    has_enough = len(training) >= MIN_TRAINING_CLIP_COUNT and len(held_out) >= MIN_HELD_OUT_CLIP_COUNT
    return (
        f"Too few {'sources' if has_enough else 'labels'}: {cause}. Of {label_count} labeled clips, "
        f"{len(training)} are for training, {len(held_out)} are held out, and {unused_count} are unused: in "
        "a test split or a gap between splits, unverified, duplicated, or held out but already trained on. "
        "Captures are split by recording time, so label clips from throughout a day."
    )


def _check_negatives_for_new_tags(incumbent: ModelFile, training: Dataset, held_out: Dataset) -> None:
    new_tags = [key for key in find_supervised_tags(training) if key not in incumbent.manifest.tags]
    captured_count = sum(bool(clip.capture) for clip in (*training.clips, *held_out.clips))
    is_new_to_taxonomy = not set(new_tags) <= set(incumbent.manifest.taxonomy.keys)
    if is_new_to_taxonomy and captured_count < MIN_SITE_CLIP_COUNT:
        raise DatasetError(
            f"fine-tuning needs {MIN_SITE_CLIP_COUNT} labeled captures to limit the false positives of "
            f"{', '.join(new_tags)}, and has {captured_count}; label more, or use `trainer add-tag`"
        )
