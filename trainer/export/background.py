"""Embeddings of varied background sound, stored in a model file as negatives for new and retrained tags."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sensord.model.archive import ModelFile, read_model, write_model
from sensord.util.errors import ModelFileError
from trainer.data.audio import read_audio_segments, require_all_read, try_read_files
from trainer.data.dataset import Clip
from trainer.export.dense_layers import Embedder, describe_unsupported_model
from trainer.training.linear_probe import Embeddings, Matrix

BACKGROUND_FILENAME, BACKGROUND_VERSION = "background.npz", 1
MAX_SIZE_BYTES, MAX_CLIP_COUNT, MAX_STEPS_PER_CLIP = 2_000_000, 1600, 20
MAX_CODE = 15  # Four bits per value, on a square-root scale, because most activations are near 0.


@dataclass(frozen=True, eq=False)
class Background:
    embeddings: Embeddings
    kinds: NDArray[np.str_]  # (clips,), such as "streets". False positive rates are measured per kind.

    def add_clips(self, clips: Sequence[Matrix], kind: str) -> "Background":
        if not clips:
            return self
        embeddings = Embeddings.concatenate([self.embeddings, Embeddings.from_clips(clips)])
        return Background(embeddings, np.append(self.kinds, [kind] * len(clips)))


def add_background(model_path: Path, clips_by_kind: Mapping[str, Sequence[Clip]]) -> None:
    """Rewrite the model with the embeddings of an equal sample of each kind. Labels are not needed.

    A model without a single output layer, such as an ensemble, is left unchanged.
    """
    model = read_model(model_path)
    if describe_unsupported_model(model) or not any(clips_by_kind.values()):
        return
    rng, embedder = np.random.default_rng(0), Embedder(model)
    columns = [
        [(kind, clips[i].path) for i in rng.permutation(len(clips))] for kind, clips in clips_by_kind.items()
    ]
    # The kinds are interleaved, so that any prefix is an equal sample.
    kinds, paths = zip(
        *[pair for row in zip_longest(*columns) for pair in row if pair][:MAX_CLIP_COUNT], strict=True
    )

    def embed_first_segment(path: Path) -> Matrix:
        return embedder.embed_audio(next(read_audio_segments(path)))[:MAX_STEPS_PER_CLIP]

    clips = require_all_read(try_read_files(embed_first_segment, paths, "Background"))
    while (
        len(
            content := encode_background(
                Background(Embeddings.from_clips(clips), np.array(kinds[: len(clips)]))
            )
        )
        > MAX_SIZE_BYTES
    ):
        clips = clips[: int(0.99 * len(clips) * MAX_SIZE_BYTES / len(content))]
    write_model(model_path, model.manifest, {**model.files, BACKGROUND_FILENAME: content})


def encode_background(background: Background) -> bytes:
    steps, buffer = background.embeddings.steps, io.BytesIO()
    low, span = steps.min(0), np.ptp(steps, axis=0)
    codes = np.round(MAX_CODE * np.sqrt((steps - low) / np.maximum(span, 1e-20))).astype(np.uint8)
    np.savez_compressed(
        buffer,
        version=BACKGROUND_VERSION,
        codes=np.ascontiguousarray(codes.T),  # A feature's values compress better together.
        low=low,
        span=span,
        step_counts=background.embeddings.step_counts,
        kinds=background.kinds,
    )
    return buffer.getvalue()


def read_background(model: ModelFile) -> Background | None:
    """Return the model's background embeddings, or None if it has none."""
    if BACKGROUND_FILENAME not in model.files:
        return None
    with np.load(io.BytesIO(model.files[BACKGROUND_FILENAME])) as stored:
        if stored["version"] != BACKGROUND_VERSION:
            raise ModelFileError(
                f"{model.id} has background format {stored['version']}, which needs a newer trainer"
            )
        steps = stored["low"] + stored["span"] * (stored["codes"].T.astype(np.float32) / MAX_CODE) ** 2
        return Background(Embeddings(np.ascontiguousarray(steps), stored["step_counts"]), stored["kinds"])
