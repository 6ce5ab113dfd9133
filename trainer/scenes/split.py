"""Dividing a library's source recordings into training, validation and test sets."""

from collections.abc import Collection
from hashlib import sha256
from typing import Literal

from trainer.data.dataset import Clip
from trainer.scenes.library import Library
from trainer.scenes.recordings import Recording
from trainer.scenes.settings import SceneSettings

Split = Literal["train", "validation", "test"]


def assign_split(group: str, settings: SceneSettings) -> Split:
    """Return the split of a source recording. It depends only on its id, so all datasets and runs agree."""
    position = int.from_bytes(sha256(group.encode()).digest()[:4]) / 2**32
    if position < settings.test_share:
        return "test"
    return "validation" if position < settings.test_share + settings.validation_share else "train"


def split_library(
    library: Library, settings: SceneSettings, dataset_clips: Collection[Clip], fold_clips: Collection[Clip]
) -> tuple[Library, Library]:
    """Return the training and validation recordings of one fold.

    `dataset_clips` are those of `settings.held_out`, of which this fold holds out `fold_clips`.
    """
    if not (settings.validation_share or settings.test_share):
        if fold_clips or (settings.reserve and not settings.held_out):
            return library.split_by_group(fold_clips)
        return library, library.filter_recordings(lambda _: False)
    dataset_paths, fold_paths = ({clip.path for clip in clips} for clips in (dataset_clips, fold_clips))
    fold_groups = {item.group for item in library.items if item.recording.clip.path in fold_paths}

    def get_split(recording: Recording) -> Split:
        if recording.clip.group in fold_groups:
            return "validation"
        is_synthetic = not recording.hash
        if is_synthetic or recording.clip.path in dataset_paths:
            return "train"
        return assign_split(recording.clip.group, settings)

    return (
        library.filter_recordings(lambda recording: get_split(recording) == "train"),
        library.filter_recordings(lambda recording: get_split(recording) == "validation"),
    )
