"""Small labeled datasets, in memory and on disk."""

from pathlib import Path

import numpy as np
import soundfile

from sensord.domain.taxonomy import Taxonomy
from trainer.data.dataset import Clip, Dataset

SAMPLE_RATE = 32_000


def make_dataset(targets, taxonomy=None, *, single_label=False, **columns):
    """Return a dataset with `targets`, where -1 is unknown. `columns` has a list for each Clip field."""
    targets = np.array(targets, np.float32)
    clips = tuple(
        Clip(f"{row}.wav", Path(f"{row}.wav"), **{field: values[row] for field, values in columns.items()})
        for row in range(len(targets))
    )
    taxonomy = taxonomy or Taxonomy.from_names(f"tag{column}" for column in range(targets.shape[1]))
    return Dataset(taxonomy, clips, np.where(targets < 0, np.nan, targets), single_label)


def write_tones(path, *pitches_hz, seconds=0.5, seed=0):
    """Write tones over low-level noise, in the format given by the suffix of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    time = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    noise = np.random.default_rng(seed).normal(0, 0.01, len(time))
    soundfile.write(path, noise + sum(0.2 * np.sin(2 * np.pi * hz * time) for hz in pitches_hz), SAMPLE_RATE)
    return path


def write_files(directory, files):
    """Write `files`, a mapping of relative path to text. Audio files can be empty for label readers."""
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, "utf-8", newline="")
    return directory
