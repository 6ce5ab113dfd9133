"""Refitting only the output layer, with the model's background embeddings as rehearsal data."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit

from sensord.model.archive import ModelFile
from sensord.util.parallel import map_in_parallel
from trainer.data.dataset import Dataset
from trainer.examples.teacher_targets import Recording, get_window_duration_s
from trainer.export.background import Background
from trainer.export.dense_layers import Embedder, read_output_layer, replace_output_layer
from trainer.pipelines.add_tag import SITE_KIND, fit_tag
from trainer.retrain.labels import find_supervised_tags
from trainer.retrain.promotion import find_background_regressions
from trainer.retrain.rehearsal import make_rehearsal_recordings
from trainer.training.linear_probe import Embeddings, Matrix, Whitening, fit_layer

# Per tag, in units of one label's loss.
PENALTY = 3.0
DETECTION_WEIGHT, OTHER_WEIGHT = 4.0, 50.0  # Of all background clips with the tag, and of all without it.
MISS_WEIGHT = 6.0  # Of a positive label.
# A negative is lowered only to this output, where the threshold is 0.5. Lowering all would suppress the tag.
NEGATIVE_TARGET = 0.02
CHANGE_SHARES = (0.2, 0.4, 0.6, 0.8, 1.0)


def adapt_output_layer(
    incumbent: ModelFile, background: Background, training: Dataset, recordings: Sequence[Recording]
) -> ModelFile:
    """Return a candidate with the incumbent's trunk and thresholds. `recordings` is `training`'s audio."""
    embedder, manifest, keys = Embedder(incumbent), incumbent.manifest, training.taxonomy.keys

    def embed_recording(recording: Recording) -> Matrix:
        return np.vstack(
            [embedder.embed_audio(audio, recording.context) for audio in recording.read_segments()]
        )

    clips = map_in_parallel(embed_recording, recordings, "Embedding")
    contexts, window_s = (
        [item.context for item in recordings],
        get_window_duration_s(manifest.members[0].front_end),
    )
    synthetic_clips = map_in_parallel(
        embed_recording, make_rehearsal_recordings(contexts, window_s), "Rehearsal"
    )
    layer, rows = read_output_layer(incumbent, training.taxonomy), [keys.index(key) for key in manifest.tags]
    thresholds = {key: manifest.get_threshold(key) for key in manifest.tags}
    labels = np.where(training.mask, training.labels, np.nan)
    cutoffs = logit(np.clip(list(thresholds.values()), 0.001, 0.999)).astype(np.float32)
    layer[rows] = refit_tags(
        layer[rows],
        cutoffs,
        Embeddings.from_clips(clips),
        labels[:, rows],
        background.add_clips(synthetic_clips, "synthetic"),
    )
    for key in find_supervised_tags(training):
        if key not in thresholds:
            row = keys.index(key)
            examples = [[clip] for clip, label in zip(clips, labels[:, row], strict=True) if label >= 0.5]
            negatives = [clip for clip, label in zip(clips, labels[:, row], strict=True) if label == 0]
            fitted = fit_tag(examples, background.add_clips(negatives, SITE_KIND))
            layer[row], thresholds[key] = fitted.weights, fitted.threshold
    return replace_output_layer(incumbent, layer, training.taxonomy, thresholds)


def refit_tags(
    layer: Matrix, cutoffs: Matrix, clips: Embeddings, labels: Matrix, background: Background
) -> Matrix:
    """Return `layer` (tags, size + 1) refitted to `labels` (clips, tags), in which NaN is unknown.

    `cutoffs` are the logits of the thresholds. On the background, the targets are the layer's own outputs.
    """
    shift = np.zeros_like(layer)
    shift[:, -1] = cutoffs  # The loss then has its decision boundary at the threshold.
    own_outputs = expit(background.embeddings.compute_logits(layer - shift))
    # Balancing protects the recall of a tag whose labels are all negative, however rare it is.
    is_detected = own_outputs >= 0.5
    detection_weights = DETECTION_WEIGHT / is_detected.sum(0).clip(DETECTION_WEIGHT)
    _, kind_indices, kind_counts = np.unique(background.kinds, return_inverse=True, return_counts=True)
    other_weights = OTHER_WEIGHT / (len(kind_counts) * kind_counts[kind_indices, None])
    background_weights = np.where(is_detected, detection_weights, other_weights)
    label_weights = np.where(np.isnan(labels), 0, np.where(labels >= 0.5, MISS_WEIGHT, 1))
    negative_targets = np.minimum(expit(clips.compute_logits(layer - shift)), NEGATIVE_TARGET)
    refitted = fit_layer(
        layer - shift,
        Embeddings.concatenate([clips, background.embeddings]),
        np.concatenate([np.fmax(labels, negative_targets), own_outputs]),
        np.concatenate([label_weights, background_weights]).astype(np.float32),
        Whitening.from_embeddings(background.embeddings),
        PENALTY,
    )
    change = (refitted + shift - layer) * np.any(~np.isnan(labels), axis=0).reshape(-1, 1)
    return _limit_change(layer - shift, change, background) + shift


def _limit_change(layer: Matrix, change: Matrix, background: Background) -> Matrix:
    """Apply the largest share of each tag's change that passes the promotion checks on the background."""
    before, limited = background.embeddings.compute_logits(layer), layer.copy()
    for share in CHANGE_SHARES:
        after = background.embeddings.compute_logits(layer + share * change)
        for row in range(len(layer)):
            if not find_background_regressions([""], before[:, [row]], after[:, [row]], background.kinds):
                limited[row] = layer[row] + share * change[row]
    return limited


def compute_background_margins(model: ModelFile, background: Background, keys: Sequence[str]) -> Matrix:
    """Return each background clip's logit for each of `keys`, relative to the tag's threshold."""
    manifest = model.manifest
    layer = read_output_layer(model, manifest.taxonomy)[[manifest.taxonomy.keys.index(key) for key in keys]]
    cutoffs = logit([manifest.get_threshold(key) for key in keys])
    return np.asarray(background.embeddings.compute_logits(layer) - cutoffs, np.float32)
