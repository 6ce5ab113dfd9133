"""Resolving `clips` entries to recordings: read from disk, synthesized, or sequenced from notes."""

import glob
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import soxr

from sensord.audio.decode import Audio, Samples, read_segments
from sensord.audio.frontend import Features, FrontEnd, compute_mel_power
from sensord.synth import GENERATORS, music
from sensord.util.errors import DatasetError, SettingsError
from sensord.util.files import find_audio_files
from sensord.util.parallel import map_in_parallel
from trainer.data.audio import require_all_read, try_read_files
from trainer.data.dataset import Clip, Dataset
from trainer.data.features import hash_file
from trainer.data.taxonomies import find_tag_columns

SYNTH_PREFIX = "synth"
SYNTH_DURATION_S, SHORT_SYNTH_DURATION_S = 8, 3
SHORT_SOUNDS = {"horn", "impact", "shout", "bark", "brakes", "hum", "hiss"}
SEGMENT_DURATION_S = 30  # A longer file is split into several recordings.


@dataclass(frozen=True, eq=False)
class Recording:
    clip: Clip  # Its `group` is never empty.
    power: Features  # (frames, bands)
    load_samples: Callable[[], Samples]  # At the front end's sample rate. Lazy, since training uses `power`.
    hash: str = ""  # The content hash of the source file, if any.


def split_entry(entry: str, root: Path) -> tuple[str, list[str]]:
    """Parse "LOCATION:LABEL,LABEL". An existing path is not split, even if it contains a colon."""
    location, colon, names = entry.rpartition(":")
    if not colon or (root / entry).exists():
        return entry, []
    return location, [name.strip() for name in names.split(",")]


def select_labeled_clips(dataset: Dataset, names: Sequence[str], location: str) -> Dataset:
    """Return the non-test clips with any of the tags in `names`, or all of them if `names` is empty."""
    try:
        has_tag = dataset.present[:, find_tag_columns(dataset.taxonomy, names)].any(axis=1) | (not names)
    except DatasetError as error:
        raise DatasetError(f"{location}: {error}") from None
    return dataset.select_rows(has_tag & np.array([clip.split != "test" for clip in dataset.clips]))


def find_matching_clips(pattern: str, root: Path) -> list[Clip]:
    """Return the audio files at `pattern`, which is a path or a glob relative to `root`."""
    matches = [pattern] if (root / pattern).exists() else sorted(glob.glob(pattern, root_dir=root))  # noqa: PTH207
    paths = find_audio_files(root / match for match in matches or [pattern])
    return [Clip(f"{path.parent.name}/{path.name}", path.absolute()) for path in paths]


def read_recordings(clips: Sequence[Clip], front_end: FrontEnd) -> dict[Path, list[Recording]]:
    """Decode each distinct file once, in parallel, and return its non-silent segments."""
    clip_by_path = {clip.path: replace(clip, group=clip.group or clip.name) for clip in clips}

    def read_file(path: Path) -> list[Recording]:
        clip, digest, recordings = clip_by_path[path], hash_file(path), []
        for start_s, audio in read_segments(path, SEGMENT_DURATION_S):
            if "silent" not in audio.flags:
                # Later segments stay in memory: re-reading one would decode all segments before it.
                load_samples = partial(_load_samples, audio if start_s else path, front_end)
                recordings.append(Recording(clip, compute_mel_power(audio, front_end), load_samples, digest))
        return recordings

    results = require_all_read(try_read_files(read_file, list(clip_by_path), "Reading"))
    return dict(zip(clip_by_path, results, strict=True))


def synthesize_recordings(name: str, count: int, front_end: FrontEnd) -> list[Recording]:
    if name not in GENERATORS:
        raise SettingsError(f"no synthetic sound called {name!r}; choose from {', '.join(GENERATORS)}")
    duration_s = SHORT_SYNTH_DURATION_S if name in SHORT_SOUNDS else SYNTH_DURATION_S

    def synthesize_variant(variant: str) -> Recording:
        return _make_recording(
            Clip(variant, Path(), group=variant),
            lambda: GENERATORS[name](_make_rng(variant), duration_s, front_end.sample_rate),
            front_end,
        )

    return map_in_parallel(synthesize_variant, [f"{name}-{index}" for index in range(count)], "Synthesizing")


def synthesize_tune(note: Recording, front_end: FrontEnd) -> Recording:
    """Sequence a tune from `note`. It shares the note's clip and hash, so both are held out together."""

    def load_samples() -> Samples:
        rng = _make_rng(note.hash)
        notes = [note.load_samples()] * rng.choice([1, 1, 2, 3])
        return music.synthesize_tune(rng, SYNTH_DURATION_S, front_end.sample_rate, notes)

    return replace(_make_recording(note.clip, load_samples, front_end), hash=note.hash)


def _make_recording(clip: Clip, load_samples: Callable[[], Samples], front_end: FrontEnd) -> Recording:
    power = compute_mel_power(Audio(load_samples(), front_end.sample_rate), front_end)
    return Recording(clip, power, load_samples)


def _make_rng(seed_text: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(seed_text.encode()))


def _load_samples(source: Audio | Path, front_end: FrontEnd) -> Samples:
    """Return `source`, or the first segment of that file, resampled and without DC offset."""
    audio = next(read_segments(source, SEGMENT_DURATION_S))[1] if isinstance(source, Path) else source
    centered = audio.samples - audio.samples.mean()
    return np.asarray(soxr.resample(centered, audio.sample_rate, front_end.sample_rate))
