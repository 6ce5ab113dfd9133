"""Batch prediction for clips, with the daemon's `Tagger`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from sensord.model.probabilities import pool_windows
from sensord.model.tagger import PreprocessedAudio, Tagger
from sensord.util.parallel import map_in_parallel
from trainer.data.audio import ReadFailure, read_audio_segments, require_all_read, try_read_file
from trainer.data.dataset import Clip
from trainer.data.features import hash_file
from trainer.examples.sources import BoolArray, FloatArray


@dataclass(frozen=True)
class ClipPredictions:
    probabilities: FloatArray  # (clips, taxonomy.keys); NaN for an untrained tag.
    is_training_clip: BoolArray  # (clips,). Scores on these clips are inflated by leakage.


def predict_clips(tagger: Tagger, clips: Sequence[Clip]) -> ClipPredictions:
    """Tag clips with their context, on all cores. One error lists every unreadable file."""
    training_hashes, failures = set(tagger.manifest.training_clips), dict[int, ReadFailure]()
    probabilities = np.empty((len(clips), len(tagger.manifest.taxonomy.keys)), np.float32)
    is_training_clip = np.zeros(len(clips), bool)

    def preprocess_file(row: int, path: Path) -> list[PreprocessedAudio]:
        is_training_clip[row] = hash_file(path) in training_hashes
        return [tagger.preprocess_audio(audio, clips[row].context) for audio in read_audio_segments(path)]

    def predict_batch(rows: range) -> None:
        files = {row: try_read_file(partial(preprocess_file, row), clips[row].path) for row in rows}
        failures.update({row: file for row, file in files.items() if isinstance(file, ReadFailure)})
        if not failures:  # After a failure, skip inference to report the unreadable files sooner.
            probabilities[rows] = _predict_files(tagger, require_all_read(files.values()))

    rows, size = range(len(clips)), tagger.batch_size
    map_in_parallel(predict_batch, [rows[start : start + size] for start in rows[::size]], "Predicting")
    require_all_read(failures[row] for row in sorted(failures))
    return ClipPredictions(probabilities, is_training_clip)


def _predict_files(tagger: Tagger, files: list[list[PreprocessedAudio]]) -> FloatArray:
    """Return (files, keys). A long file's segments are pooled as the model pools a segment's windows."""
    pooling, single_label = tagger.manifest.members[0].pooling, tagger.manifest.single_label
    probabilities = tagger.predict_probabilities(list(chain.from_iterable(files)))
    by_file = np.split(probabilities, np.cumsum([len(segments) for segments in files])[:-1])
    pool_segments = partial(pool_windows, pooling=pooling, single_label=single_label)
    return np.concatenate([pool_segments(rows, [len(rows)]) if len(rows) > 1 else rows for rows in by_file])
