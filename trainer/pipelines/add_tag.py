"""Adding one tag to a model from a few examples: a linear probe on the frozen network's embeddings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import soxr
from numpy.typing import NDArray
from scipy.special import expit, logit

from sensord.audio.decode import Audio
from sensord.domain.taxonomy import Taxonomy
from sensord.model.archive import CARD_FILENAME, ModelFile, write_model
from sensord.model.card import LICENSE_HEADING, read_card
from sensord.model.tagger import Tagger
from sensord.synth import GENERATORS
from sensord.util.errors import DatasetError, ModelFileError, SensordError
from sensord.util.files import find_audio_files
from trainer.data.audio import read_audio_segments, require_all_read, try_read_files
from trainer.data.features import hash_file
from trainer.data.table import normalize_name
from trainer.export.background import Background, read_background
from trainer.export.dense_layers import (
    Embedder,
    describe_unsupported_model,
    read_output_layer,
    replace_output_layer,
)
from trainer.training.linear_probe import Embeddings, Matrix, Whitening, fit_layer

MIN_EXAMPLE_COUNT, MIN_BACKGROUND_COUNT = 5, 50
FOLD_COUNT = 5
PENALTY = 0.01
POSITIVE_WEIGHT = 0.25  # Of all examples together, relative to all of the background.
MIXTURE_SHARE = 0.2  # Of an example's weight.
MIN_RECALL = 0.5
DEFAULT_FALSE_POSITIVE_RATE = 0.01
SITE_KIND = "--background"
# These kinds are unlabeled isolated sounds, which may include the new tag's own.
ISOLATED_KINDS, ISOLATED_RATE_FACTOR, MAX_PRESUMED_POSITIVE_SHARE = ("events", "nature"), 3, 0.1
MIN_THRESHOLD, MAX_THRESHOLD = 0.3, 0.9

SAMPLE_RATE_HZ, MIXTURE_S = 32_000, 10
TARGET_MIXTURE_COUNT, MAX_MIXTURES_PER_EXAMPLE, NOISE_COUNT = 200, 10, 24
MIXTURE_SNR_DB, MIXTURE_SPEEDS = (3, 25), (0.88, 1.12)


@dataclass(frozen=True, eq=False)
class FittedTag:
    """The scores are cross-validated: no example or background clip is scored by a probe that saw it."""

    weights: Matrix  # (size + 1,), with the bias last.
    threshold: float
    is_detected: NDArray[np.bool_]  # (examples,)
    false_positive_counts: dict[str, tuple[int, int]]  # The tagged clips and all clips, by background kind.

    def describe_scores(self) -> list[str]:
        counts = {"Recall": (int(self.is_detected.sum()), len(self.is_detected))}
        counts |= {f"False positives on {kind}": pair for kind, pair in self.false_positive_counts.items()}
        return [
            f"{name}: {count} of {total} ({count / total:.1%})" for name, (count, total) in counts.items()
        ]


def add_tag(
    model: ModelFile,
    name: str,
    example_paths: Sequence[Path],
    background_paths: Sequence[Path],
    output_path: Path,
    false_positive_rate: float = DEFAULT_FALSE_POSITIVE_RATE,
) -> tuple[FittedTag, list[Path]]:
    """Write `model` with the tag coarse.`name`. Return the fit, and the examples that it missed."""
    if cause := describe_unsupported_model(model):
        raise ModelFileError(cause)
    taxonomy, key, embedder = _extend_taxonomy(model, name), f"coarse.{name}", Embedder(model)
    background = _load_background(model, embedder, background_paths)
    paths_by_hash, examples = _load_examples(embedder, example_paths)
    fitted = fit_tag(examples, background, false_positive_rate, _embed_noises(embedder))
    if fitted.is_detected.mean() < MIN_RECALL:
        raise DatasetError(
            f"no model was written: at a false positive rate of {false_positive_rate:.1%}, the tag finds "
            f"{fitted.is_detected.sum()} of the {len(examples)} examples, and the minimum is "
            f"{MIN_RECALL:.0%}. They are too varied, or resemble the background: add more examples of one "
            "kind of sound, or raise --false-positive-rate"
        )
    layer = read_output_layer(model, taxonomy)
    layer[taxonomy.keys.index(key)] = fitted.weights
    thresholds = {tag: model.manifest.get_threshold(tag) for tag in model.manifest.tags}
    extended = replace_output_layer(model, layer, taxonomy, thresholds | {key: fitted.threshold})
    _write_extended_model(extended, key, fitted, list(paths_by_hash), output_path)
    return fitted, [
        path for path, hit in zip(paths_by_hash.values(), fitted.is_detected, strict=True) if not hit
    ]


def fit_tag(
    examples: Sequence[Sequence[Matrix]],
    background: Background,
    false_positive_rate: float = DEFAULT_FALSE_POSITIVE_RATE,
    extra_negatives: Sequence[Matrix] = (),
) -> FittedTag:
    """Fit a probe and its threshold. Each example is a clip's embedding, then those of its augmentations."""
    positives = [clip for example in examples for clip in example]
    negatives = [
        background.embeddings,
        *([Embeddings.from_clips(extra_negatives)] if extra_negatives else []),
    ]
    embeddings = Embeddings.concatenate([Embeddings.from_clips(positives), *negatives])
    sizes, whitening = np.array(list(map(len, examples))), Whitening.from_embeddings(background.embeddings)
    is_positive = np.arange(len(embeddings)) < len(positives)
    # Folds are contiguous, because neighboring files are often cut from one recording.
    example_folds = np.arange(len(examples)) * FOLD_COUNT // len(examples)
    negative_folds = np.random.default_rng(0).permutation((~is_positive).sum()) % FOLD_COUNT
    folds = np.concatenate([np.repeat(example_folds, sizes), negative_folds])
    shares = [[1 - MIXTURE_SHARE, *[MIXTURE_SHARE / max(size - 1, 1)] * (size - 1)] for size in sizes]
    weights = np.full(len(embeddings), 1 / len(negative_folds))
    weights[is_positive] = np.concatenate(shares) * POSITIVE_WEIGHT / sum(map(sum, shares))

    background_rows = len(positives) + np.arange(len(background.kinds))
    example_rows = np.cumsum(sizes) - sizes

    layer, logits = _cross_validate(embeddings, is_positive, weights, folds, whitening)
    is_excluded = _find_presumed_positives(logits[background_rows], background.kinds, logits[example_rows])
    if is_excluded.any():
        weights[background_rows[is_excluded]] = 0
        layer, logits = _cross_validate(embeddings, is_positive, weights, folds, whitening)

    example_logits, background_logits = logits[example_rows], logits[background_rows]
    masks = {str(kind): background.kinds == kind for kind in np.unique(background.kinds)}
    cutoffs = (
        _find_cutoff(kind, background_logits[mask & ~is_excluded], false_positive_rate)
        for kind, mask in masks.items()
    )
    cutoff = max(logit(MIN_THRESHOLD), *cutoffs)
    cutoff += max(0, example_logits.min() - cutoff) / 2  # If the classes are separable, center the margin.
    threshold = round(min(float(expit(cutoff)), MAX_THRESHOLD), 3)
    layer[-1] += logit(threshold) - cutoff  # Probabilities are stored to three decimals, too few near 1.
    counts = {
        kind: (int((background_logits[mask] >= cutoff).sum()), int(mask.sum()))
        for kind, mask in masks.items()
    }
    return FittedTag(layer, threshold, example_logits >= cutoff, counts)


def _cross_validate(
    embeddings: Embeddings,
    is_positive: NDArray[np.bool_],
    weights: NDArray[np.floating],
    folds: NDArray[np.intp],
    whitening: Whitening,
) -> tuple[Matrix, NDArray[np.floating]]:
    """Return the mean of the folds' probes, (size + 1,), and each clip's out-of-fold logit."""
    initial = np.zeros((1, embeddings.steps.shape[1] + 1), np.float32)
    targets, layers, logits = is_positive.astype(np.float32)[:, None], [], np.zeros(len(embeddings))
    for fold in range(FOLD_COUNT):
        fold_weights = (weights * (folds != fold)).astype(np.float32)[:, None]
        layers.append(fit_layer(initial, embeddings, targets, fold_weights, whitening, PENALTY))
        logits[folds == fold] = embeddings.compute_logits(layers[-1])[folds == fold, 0]
    return np.mean(layers, axis=0)[0], logits


def _find_presumed_positives(
    logits: NDArray[np.floating], kinds: NDArray[np.str_], example_logits: NDArray[np.floating]
) -> NDArray[np.bool_]:
    """Return a mask of the isolated background sounds that are probably the new tag's own.

    Half of a class scores above its median, so its size is twice the count above the examples' median.
    """
    is_presumed = np.zeros(len(logits), bool)
    for rows in (np.flatnonzero(kinds == kind) for kind in ISOLATED_KINDS):
        count = min(
            2 * (logits[rows] > np.median(example_logits)).sum(), int(MAX_PRESUMED_POSITIVE_SHARE * len(rows))
        )
        is_presumed[rows[np.argsort(-logits[rows])[:count]]] = True
    return is_presumed


def _find_cutoff(kind: str, logits: NDArray[np.floating], rate: float) -> float:
    """Return a logit that a new clip exceeds with probability at most `rate`, or else the largest."""
    rate *= ISOLATED_RATE_FACTOR if kind in ISOLATED_KINDS else 1
    allowed_count = max(int(rate * (len(logits) + 1)) - 1, 0)
    return float(np.sort(logits)[::-1][allowed_count]) + 0.01


def _extend_taxonomy(model: ModelFile, name: str) -> Taxonomy:
    if not re.fullmatch(r"\w([\w -]{0,62}\w)?", name):
        raise SensordError(
            f"NAME must be 1 to 64 letters, digits, spaces or hyphens, such as leaf-blower, not {name!r}"
        )
    taxonomy = model.manifest.taxonomy
    for key in taxonomy.keys:
        if normalize_name(key.partition(".")[2]) == normalize_name(name):
            if key in model.manifest.tags:
                raise SensordError(
                    f"{model.id} already has {key}; `trainer retrain` improves an existing tag"
                )
            if key != f"coarse.{name}" or taxonomy.keys.index(key) in taxonomy.parent_indices:
                raise SensordError(f"the taxonomy of {model.id} reserves {key}; choose another NAME")
            return taxonomy
    code = max((int(code) for code in taxonomy.coarse if code.isdecimal()), default=0) + 1
    return Taxonomy(coarse=taxonomy.coarse | {str(code): name}, fine=taxonomy.fine)


def _load_background(model: ModelFile, embedder: Embedder, paths: Sequence[Path]) -> Background:
    def embed_segments(path: Path) -> list[Matrix]:
        return [embedder.embed_audio(segment) for segment in _split_audio(path)]

    files = require_all_read(try_read_files(embed_segments, find_audio_files(paths), "Background"))
    segments = [segment for segments in files for segment in segments]
    if background := read_background(model):
        return background.add_clips(segments, SITE_KIND)
    if len(segments) < MIN_BACKGROUND_COUNT:
        raise DatasetError(
            f"{model.id} has no background embeddings, so fitting the threshold needs {MIN_BACKGROUND_COUNT} "
            f"segments of typical audio without the new sound: give --background, which has {len(segments)}"
        )
    return Background(Embeddings.from_clips(segments), np.full(len(segments), SITE_KIND))


def _load_examples(embedder: Embedder, paths: Sequence[Path]) -> tuple[dict[str, Path], list[list[Matrix]]]:
    """Return the distinct non-silent files by hash, and for each its embedding and those of its mixtures."""
    files = find_audio_files(paths, natural_sort=True)
    mixture_count = min(TARGET_MIXTURE_COUNT // len(files), MAX_MIXTURES_PER_EXAMPLE)

    def embed_example(path: Path) -> tuple[str, list[Matrix]]:
        content_hash, segments = hash_file(path), _split_audio(path)
        rng = np.random.default_rng(int(content_hash, 16))
        if not segments:
            return content_hash, []
        # The sound may be in any segment of a long file, so they form one clip. The loudest is mixed.
        loudest = max(segments, key=lambda segment: float(segment.samples.std()))
        mixtures = (embedder.embed_audio(_mix_with_noise(loudest, rng)) for _ in range(mixture_count))
        return content_hash, [np.vstack([embedder.embed_audio(segment) for segment in segments]), *mixtures]

    results = require_all_read(try_read_files(embed_example, files, "Examples"))
    distinct = {digest: (path, clips) for path, (digest, clips) in zip(files, results, strict=True) if clips}
    if len(distinct) < MIN_EXAMPLE_COUNT:
        raise DatasetError(
            f"a tag needs at least {MIN_EXAMPLE_COUNT} examples, preferably 20, and --examples has "
            f"{len(distinct)} distinct files that are not silent, of {len(files)}"
        )
    return {digest: path for digest, (path, _) in distinct.items()}, [clips for _, clips in distinct.values()]


def _split_audio(path: Path) -> list[Audio]:
    return [
        audio
        for audio in read_audio_segments(path, max_whole_s=1.5 * MIXTURE_S)
        if "silent" not in audio.flags
    ]


@cache
def _generate_noise(seed: int) -> Matrix:
    noise = GENERATORS["street_bed"](np.random.default_rng(seed), MIXTURE_S, SAMPLE_RATE_HZ)
    return np.asarray(noise / noise.std(), np.float32)


def _embed_noises(embedder: Embedder) -> list[Matrix]:
    """The mixtures' noise alone is a negative, so that the probe cannot learn it as a cue."""
    return [
        embedder.embed_audio(Audio(0.01 * _generate_noise(seed), SAMPLE_RATE_HZ))
        for seed in range(NOISE_COUNT)
    ]


def _mix_with_noise(audio: Audio, rng: np.random.Generator) -> Audio:
    """Return the sound as a sensor might record it: at another speed, at a random time, in street noise."""
    samples = audio.remove_dropouts().samples
    event = soxr.resample(
        samples - samples.mean(), audio.sample_rate * rng.uniform(*MIXTURE_SPEEDS), SAMPLE_RATE_HZ
    )
    mixture = _generate_noise(int(rng.integers(NOISE_COUNT))).copy()
    event = event[: len(mixture)] * 10 ** (rng.uniform(*MIXTURE_SNR_DB) / 20) / (event.std() + 1e-12)
    start = rng.integers(len(mixture) - len(event) + 1)
    mixture[start : start + len(event)] += event
    return Audio(0.001 * mixture, SAMPLE_RATE_HZ)


def _write_extended_model(
    model: ModelFile, key: str, fitted: FittedTag, hashes: list[str], path: Path
) -> None:
    manifest, (name, *_) = model.manifest, model.manifest.name.partition("+")
    tag_scores = {
        "examples": len(hashes),
        "recall": float(fitted.is_detected.mean()),
        "false_positive_rate": {kind: n / total for kind, (n, total) in fitted.false_positive_counts.items()},
    }
    update = {
        "name": f"{name}+{len(added_tags := manifest.scores.get('added_tags', {}) | {key: tag_scores})}",
        "scores": manifest.scores | {"added_tags": added_tags},
        "training_clips": tuple(sorted({*manifest.training_clips, *hashes})),
    }
    section = (
        f"## Added tag: {key}\n\n`trainer add-tag` fitted it to {len(hashes)} examples on {model.id}, and "
        "left the other tags unchanged. The examples' terms also apply. These figures are cross-validated "
        f"by file, an ungrouped split. The background also set the threshold, {fitted.threshold:.3f}.\n\n"
        + "".join(f"- {line}\n" for line in fitted.describe_scores())
    )
    before, heading, after = read_card(model).partition(LICENSE_HEADING)
    files = {**model.files, CARD_FILENAME: f"{before}{section}\n{heading}{after}".encode()}
    manifest = manifest.model_copy(update=update)
    Tagger(ModelFile(manifest, files, manifest.name), "cpu")  # A daemon may hot-reload `path`.
    write_model(path, manifest, files)
