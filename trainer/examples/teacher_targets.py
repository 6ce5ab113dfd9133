"""Student features and teacher probabilities for audio chunks and their mixtures, cached on disk.

Chunks are mixed as waveforms, so the two models can have different front ends and still get the same audio.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import soxr

from sensord.audio.decode import Audio
from sensord.audio.frontend import FrontEnd, compute_log_mel_windows
from sensord.domain.context import Context
from sensord.domain.taxonomy import Taxonomy
from sensord.model.tagger import Tagger
from sensord.util.files import write_atomically
from sensord.util.parallel import map_in_parallel
from trainer.data.audio import read_audio_segments, require_all_read, try_read_files
from trainer.data.dataset import Clip, Dataset
from trainer.data.features import (
    FEATURE_VERSION,
    CachedFeatures,
    create_cache_directory,
    hash_content,
    hash_file,
)
from trainer.examples.sources import BoolArray, FloatArray, IndexArray
from trainer.examples.task import serialize_context

GROUP_SIZE = 24  # Approximate number of recordings that are mixed with each other and cached as one unit.
CHUNK_BUFFER_SIZE = 64
MAX_CHUNK_WINDOWS = 1.1
MAX_LEVEL_DIFFERENCE_DB = 6  # Between the two components of a mixture.
SPEED_FACTORS = (0.9, 0.95, 1, 1, 1.05, 1.1)


@dataclass(frozen=True)
class Recording:
    hash: str  # Content hash.
    context: Context
    read_segments: Callable[[], Iterable[Audio]]
    mixture_count: int = 0  # Per chunk.


@dataclass(frozen=True)
class TeacherTargets:
    """Each example is a chunk of a recording, about one student window long, or a mixture of two chunks."""

    features: CachedFeatures
    teacher_probabilities: FloatArray  # (examples, keys); NaN for the teacher's untrained tags.
    recording_indices: IndexArray  # (examples,): the recording of the first component.
    component_indices: IndexArray  # (examples, 2): the two mixed examples, or its own index twice.
    contexts: tuple[Context, ...]

    @property
    def is_unmixed(self) -> BoolArray:
        return np.equal(self.component_indices[:, 0], np.arange(len(self.component_indices)))

    def assign_labels(self, dataset: Dataset) -> FloatArray:
        """Return (examples, keys) labels, NaN if unknown. `dataset` has one row per leading recording.

        Labels are per recording, so a positive goes only to the chunk with the highest teacher probability.
        """
        labels, rows_by_clip = np.full_like(self.teacher_probabilities, np.nan), defaultdict(list)
        for row in np.flatnonzero(self.is_unmixed & (self.recording_indices < len(dataset))):
            rows_by_clip[self.recording_indices[row]].append(row)
        for clip, rows in rows_by_clip.items():
            probabilities, targets = np.nan_to_num(self.teacher_probabilities[rows]), dataset.targets[clip]
            is_assigned = dataset.mask[clip] & ((targets == 0) | (probabilities == probabilities.max(0)))
            labels[rows] = np.where(is_assigned, targets, np.nan)
        return labels

    def to_dataset(self, taxonomy: Taxonomy, targets: FloatArray, single_label: bool) -> Dataset:
        """Return the examples as clips with the given `targets`, in which NaN is unknown."""
        labels = targets.astype(np.float32)
        if single_label:
            labels /= np.maximum(np.nansum(labels, 1, keepdims=True), 1e-6)
        pairs = zip(self.features.hashes, self.contexts, strict=True)
        clips = tuple(Clip(name, Path(name), context=context) for name, context in pairs)
        return Dataset(taxonomy, clips, labels, single_label)


def load_recordings(clips: Sequence[Clip]) -> list[Recording]:
    """Validate and hash audio files of any length. One error lists every unreadable file."""

    def validate_and_hash(path: Path) -> str:
        for _ in read_audio_segments(path):
            pass
        return hash_file(path)

    hashes = require_all_read(try_read_files(validate_and_hash, [clip.path for clip in clips], "Reading"))
    return [
        Recording(content_hash, clip.context, partial(read_audio_segments, clip.path))
        for content_hash, clip in zip(hashes, clips, strict=True)
    ]


def get_window_duration_s(front_end: FrontEnd) -> float:
    return front_end.frames * front_end.hop / front_end.sample_rate


def compute_teacher_targets(
    teacher: Tagger, recordings: Sequence[Recording], front_end: FrontEnd, cache_directory: Path
) -> TeacherTargets:
    """Run the teacher on the recordings that are not cached. `front_end` is the student's."""
    cache_key = hash_content(f"{teacher.model_id} {front_end.model_dump_json()}".encode())
    directory = create_cache_directory(cache_directory, f"teacher-v{FEATURE_VERSION}-{cache_key}")
    # Grouping by hash shuffles the recordings, and adding or removing one invalidates only its own group.
    group_count, groups = 2 ** round(math.log2(max(len(recordings) / GROUP_SIZE, 1))), defaultdict(list)
    for index, recording in sorted(enumerate(recordings), key=lambda pair: pair[1].hash):
        groups[int(recording.hash, 16) % group_count].append(index)
    recording_groups = [[recordings[index] for index in group] for group in groups.values()]
    paths = map_in_parallel(partial(_cache_group, teacher, front_end, directory), recording_groups, "Teacher")

    names, window_counts, probabilities, recording_indices, components = list[str](), [], [], [], []
    for group, path in zip(groups.values(), paths, strict=True):
        with np.load(path) as stored:
            window_counts += stored["window_counts"].tolist()
            probabilities += list(stored["probabilities"])
            recording_indices += [group[index] for index in stored["recordings"]]
            components += list(stored["components"] + len(names))
        names += [f"{path.stem}-{index}" for index in range(len(window_counts) - len(names))]
    return TeacherTargets(
        CachedFeatures(directory, tuple(names), np.array(window_counts, np.intp)),
        np.array(probabilities, np.float32).reshape(-1, len(teacher.manifest.taxonomy.keys)),
        np.array(recording_indices, np.intp),
        np.array(components, np.intp).reshape(-1, 2),
        tuple(recordings[index].context for index in recording_indices),
    )


def _cache_group(teacher: Tagger, front_end: FrontEnd, directory: Path, group: Sequence[Recording]) -> Path:
    """Write each example's features, then the .npz file whose existence marks the group as complete."""
    entries = (f"('{item.hash}', {serialize_context(item.context)}, {item.mixture_count})" for item in group)
    group_hash = hash_content(f"[{', '.join(entries)}]".encode())
    if (path := directory / f"{group_hash}.npz").exists():
        return path
    stored: dict[str, Any] = {"window_counts": [], "probabilities": [], "recordings": [], "components": []}
    examples = _iter_example_audio(group, get_window_duration_s(front_end), seed=int(group_hash, 16))
    for index, (audio, recording_index, components) in enumerate(examples):
        features = compute_log_mel_windows(audio, front_end)
        with write_atomically(directory / f"{group_hash}-{index}.npy") as temporary_path:
            np.save(temporary_path, features.astype(np.float16))
        teacher_input = teacher.preprocess_audio(audio, group[recording_index].context)
        stored["window_counts"].append(len(features))
        stored["probabilities"].append(teacher.predict_probabilities([teacher_input])[0])
        stored["recordings"].append(recording_index)
        stored["components"].append(components)
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, **stored)
    return path


def _iter_example_audio(
    group: Sequence[Recording], duration_s: float, seed: int
) -> Iterator[tuple[Audio, int, tuple[int, int]]]:
    """Yield (audio, recording index, component indices), buffering at most CHUNK_BUFFER_SIZE chunks."""
    chunks = (
        (chunk, recording_index)
        for recording_index, recording in enumerate(group)
        for audio in recording.read_segments()
        for chunk in _split_into_chunks(audio, duration_s)
        if chunk.samples.std() > 0
    )
    offset, rng = 0, np.random.default_rng(seed)
    while buffer := list(islice(chunks, CHUNK_BUFFER_SIZE)):
        for index, (chunk, recording_index) in enumerate(buffer, offset):
            yield chunk, recording_index, (index, index)
        for index, (chunk, recording_index) in enumerate(buffer, offset):
            for other in rng.integers(len(buffer), size=group[recording_index].mixture_count):
                yield _mix_chunks(chunk, buffer[other][0], rng), recording_index, (index, offset + other)
        offset += sum(1 + group[recording_index].mixture_count for _, recording_index in buffer)


def _split_into_chunks(audio: Audio, duration_s: float) -> list[Audio]:
    if audio.duration_s <= MAX_CHUNK_WINDOWS * duration_s:
        return [audio]
    size = round(duration_s * audio.sample_rate)
    starts = np.linspace(0, len(audio.samples) - size, math.ceil(len(audio.samples) / size), dtype=int)
    return [Audio(audio.samples[start : start + size], audio.sample_rate) for start in starts]


def _mix_chunks(base: Audio, other: Audio, rng: np.random.Generator) -> Audio:
    """Mix at the level of `base`, with random circular shifts and a random speed and gain for `other`."""
    first = base.samples - base.samples.mean()
    speed = rng.choice(SPEED_FACTORS)
    second = soxr.resample(other.samples, other.sample_rate * speed, base.sample_rate, "LQ")
    second -= second.mean()
    gain_db = rng.uniform(-MAX_LEVEL_DIFFERENCE_DB, MAX_LEVEL_DIFFERENCE_DB)
    second *= 10 ** (gain_db / 20) * first.std() / (second.std() + 1e-20)
    size = max(len(first), round(other.duration_s * base.sample_rate))
    first, second = (np.resize(np.roll(part, rng.integers(len(part))), size) for part in (first, second))
    return Audio((first + second) / np.float32(math.sqrt(2)), base.sample_rate)
