"""Training a candidate, evaluating it on the held-out clips, and writing it with thresholds and a report."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sensord.domain.entry import DEFAULT_THRESHOLD
from sensord.domain.taxonomy import map_columns
from sensord.model.archive import CARD_FILENAME, ModelFile
from sensord.model.card import extract_license
from sensord.model.manifest import Manifest
from sensord.model.tagger import Tagger
from trainer.data.dataset import Dataset, concatenate_datasets
from trainer.data.runs import REPORT_FILE
from trainer.examples.teacher_targets import Recording, get_window_duration_s
from trainer.export.background import read_background
from trainer.export.model import save_model
from trainer.pipelines.add_tag import DEFAULT_FALSE_POSITIVE_RATE
from trainer.pipelines.predict import predict_clips
from trainer.retrain import promotion
from trainer.retrain.adapt import adapt_output_layer, compute_background_margins
from trainer.retrain.finetune import train_candidate
from trainer.retrain.history import CANDIDATE_FILE, WORK_DIRECTORY
from trainer.retrain.rehearsal import probe_models
from trainer.scoring.precision import MIN_CLIPS_PER_CLASS, Floats, fit_thresholds, iter_tag_predictions
from trainer.scoring.report import write_report
from trainer.scoring.scores import describe_leakage

INITIAL_CARD_FILE = "init/card.md"


def make_candidate(
    incumbent: ModelFile,
    training: Dataset,
    recordings: Sequence[Recording],
    held_out: Dataset,
    overrides: Mapping[str, Any] | None,
    censored_tags: Collection[str],
    directory: Path,
) -> promotion.PromotionDecision:
    """Write the candidate and its report to `directory`. Capture filters out clips with `censored_tags`.

    `overrides` is the fine-tuning recipe, or None to refit only the output layer, which needs a background.
    """
    background = read_background(incumbent) if overrides is None else None
    if background:
        candidate = adapt_output_layer(incumbent, background, training, recordings)
    else:
        try:
            candidate = train_candidate(
                incumbent, training, recordings, overrides or {}, directory / WORK_DIRECTORY
            )
        finally:  # Spectrograms must not remain on disk after their clips are purged.
            shutil.rmtree(directory / WORK_DIRECTORY, ignore_errors=True)

    taggers, keys, old = [Tagger(incumbent), Tagger(candidate)], training.taxonomy.keys, incumbent.manifest
    before, after = (predict_clips(tagger, held_out.clips).probabilities for tagger in taggers)
    training_probabilities = predict_clips(taggers[1], training.clips).probabilities
    window_s = get_window_duration_s(old.members[0].front_end)
    old_probes, new_probes = probe_models(taggers, [clip.context for clip in held_out.clips], window_s)
    before, old_probes = (map_columns(values, old.taxonomy.keys, keys) for values in (before, old_probes))

    decision = _measure_gain(held_out, before, after, old)
    tags = tuple(key for key in keys if key in {*old.tags, *decision.added_tags})
    after[:, np.isin(keys, tags, invert=True)] = np.nan
    thresholds = {key: candidate.manifest.get_threshold(key) for key in tags}
    if not background:
        thresholds |= _refit_thresholds(held_out, after, training, training_probabilities, censored_tags, old)
    update = {
        "name": f"{old.name.removesuffix('-retrained')}-retrained",
        "tags": tags,
        "thresholds": {key: thresholds[key] for key in tags},
        "training_clips": tuple(sorted({*old.training_clips, *(item.hash for item in recordings)})),
    }
    manifest = candidate.manifest.model_copy(update=update)

    errors = promotion.count_errors(
        held_out, _detect_tags(before, keys, old), _detect_tags(after, keys, manifest), tags
    )
    failed_checks = [
        *decision.failed_checks,
        *promotion.check_training_fit(training, training_probabilities),
        *promotion.find_tag_regressions(held_out, before, after),
        *promotion.find_false_positive_regressions(errors),
        *promotion.find_forgotten_tags(held_out, old_probes, new_probes),
    ]
    if background:
        old_margins, new_margins = (
            compute_background_margins(m, background, old.tags) for m in (incumbent, candidate)
        )
        failed_checks += promotion.find_background_regressions(
            old.tags, old_margins, new_margins, background.kinds
        )
    else:
        # A tag with positives may rightly start to detect the synthetic sounds of its own kind.
        unscored = np.setdiff1d(
            np.flatnonzero(np.isin(keys, old.tags)), promotion.find_scorable_columns(held_out)
        )
        old_hits, new_hits = (
            _detect_tags(p, keys, m)[:, unscored] for p, m in ((old_probes, old), (new_probes, manifest))
        )
        failed_checks += promotion.find_detection_increases(
            [keys[i] for i in unscored], old_hits, new_hits, "synthetic sounds"
        )

    method = "with its output layer refitted" if background else "fine-tuned"
    note = (
        f"This model is {incumbent.id}, {method} on {len(training)} labeled clips. "
        f"The card of the model before any retraining is {INITIAL_CARD_FILE}."
    )
    files = {name: content for name, content in candidate.files.items() if not name.endswith(CARD_FILENAME)}
    files |= _select_inherited_cards(incumbent, manifest.name)
    save_model(
        directory / CANDIDATE_FILE, manifest, files, [note], extract_license(incumbent), (held_out, after)
    )
    write_report(directory / REPORT_FILE, manifest.name, held_out, after, baselines={incumbent.id: before})
    return replace(
        decision, failed_checks=tuple(failed_checks), errors=errors, warning=describe_leakage(held_out)
    )


def _measure_gain(
    held_out: Dataset, before: Floats, after: Floats, incumbent: Manifest
) -> promotion.PromotionDecision:
    """Test for better ranking, else for fewer false positives. Captured clips are used if they suffice."""
    rows, keys = np.array([bool(clip.capture) for clip in held_out.clips]), held_out.taxonomy.keys
    if promotion.describe_held_out_shortage(held_out.select_rows(rows)):
        rows[:] = True
    is_new = np.isin(keys, incumbent.tags, invert=True)
    scorable_columns = promotion.find_scorable_columns(held_out.select_rows(rows))
    lacks_new_tag = is_new[np.setdiff1d(promotion.find_scorable_columns(held_out), scorable_columns)].any()
    ranked = rows | (lacks_new_tag or not len(scorable_columns))
    decision = promotion.compare_models(held_out.select_rows(ranked), before[ranked], after[ranked])
    if not decision.failed_checks:
        return decision
    # Both use the incumbent's thresholds, because the candidate's may be fitted on these clips.
    old_hits, new_hits = (_detect_tags(values[rows], keys, incumbent) & ~is_new for values in (before, after))
    cause = promotion.check_false_positive_reduction(held_out.select_rows(rows), old_hits, new_hits)
    return replace(decision, failed_checks=(*decision.failed_checks, cause) if cause else ())


def _detect_tags(probabilities: Floats, keys: Sequence[str], manifest: Manifest) -> promotion.Mask:
    """Return which of the (clips, keys) probabilities are present at the manifest's thresholds."""
    thresholds = np.array([manifest.get_threshold(key) for key in keys])
    return np.asarray(probabilities.astype(float).round(3) >= thresholds)


def _refit_thresholds(
    held_out: Dataset,
    held_out_probabilities: Floats,
    training: Dataset,
    training_probabilities: Floats,
    censored_tags: Collection[str],
    incumbent: Manifest,
) -> dict[str, float]:
    """Return thresholds for a fine-tuned model: fitted on the held-out clips if possible, else on all."""
    clips = concatenate_datasets([held_out, training])
    probabilities = np.concatenate([held_out_probabilities, training_probabilities])
    thresholds = fit_random_sample_thresholds(clips, probabilities, censored_tags)
    thresholds |= fit_random_sample_thresholds(held_out, held_out_probabilities, censored_tags)
    # A new tag has seen few kinds of negatives, so its false positive rate on the site's clips is limited.
    is_captured = np.array([bool(clip.capture) for clip in clips.clips])
    for column, key in enumerate(clips.taxonomy.keys):
        scores = probabilities[is_captured & ~clips.present[:, column], column]
        if key not in incumbent.tags and len(scores) and not np.isnan(scores).any():
            limit = float(np.quantile(scores, 1 - DEFAULT_FALSE_POSITIVE_RATE, method="higher")) + 0.001
            thresholds[key] = max(thresholds.get(key, DEFAULT_THRESHOLD), min(round(limit, 3), 1))
    return thresholds


def fit_random_sample_thresholds(
    dataset: Dataset, probabilities: Floats, censored_tags: Collection[str]
) -> dict[str, float]:
    """Fit thresholds on the randomly captured clips, the only unbiased sample of each tag's prevalence."""
    keys = dataset.taxonomy.keys
    coarse_keys = {key: keys[index] for key, index in zip(keys, dataset.taxonomy.coarse_indices, strict=True)}
    rows = np.array([clip.capture == "random" for clip in dataset.clips])
    sample = dataset.select_rows(rows), probabilities[rows]
    thresholds = fit_thresholds(*sample)
    return {
        key: thresholds[key]
        for key, truth, _ in iter_tag_predictions(*sample)
        if min(truth.sum(), (~truth).sum()) >= MIN_CLIPS_PER_CLASS
        and {key, coarse_keys[key]}.isdisjoint(censored_tags)
    }


def _select_inherited_cards(incumbent: ModelFile, candidate_name: str) -> dict[str, bytes]:
    """Move the original model's cards under init/. Later retrainings keep them without nesting further."""
    cards = {name: content for name, content in incumbent.files.items() if name.endswith(CARD_FILENAME)}
    if INITIAL_CARD_FILE in cards and incumbent.manifest.name == candidate_name:
        return {name: content for name, content in cards.items() if name != CARD_FILENAME}
    return {f"init/{name}": content for name, content in cards.items()}
