"""The labeled recordings that scenes are mixed from, held in memory as mel power."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from sensord.audio.frontend import FrontEnd
from sensord.domain.taxonomy import Taxonomy
from sensord.util.errors import DatasetError
from trainer.data.dataset import ABSENT, PRESENT, UNKNOWN, Clip, Dataset, Labels
from trainer.data.features import hash_content
from trainer.data.folds import HOLD_OUT_ONE_IN
from trainer.data.read import read_dataset
from trainer.scenes import recordings as sources
from trainer.scenes.labels import combine_labels, convert_labels, make_labels, merge_taxonomies
from trainer.scenes.settings import BackgroundSettings, EventSettings, SceneSettings, SoundSettings

SettingsT = TypeVar("SettingsT", bound=SoundSettings)


class LabeledRecording(NamedTuple):
    recording: sources.Recording
    labels: Labels

    @property
    def group(self) -> str:
        return self.recording.clip.group


@dataclass(frozen=True, eq=False)
class Pool(Generic[SettingsT]):
    """The recordings of one `events` or `backgrounds` table."""

    name: str
    settings: SettingsT
    items: tuple[LabeledRecording, ...]

    @cached_property
    def _strata(self) -> list[list[list[LabeledRecording]]]:
        """Events by label vector, then by group. Backgrounds are unstratified, to keep their tag priors."""
        if isinstance(self.settings, BackgroundSettings):
            return [[list(self.items)]]
        strata: dict[bytes, dict[str, list[LabeledRecording]]] = defaultdict(lambda: defaultdict(list))
        for item in self.items:
            strata[item.labels.tobytes()][item.group].append(item)
        return [list(groups.values()) for groups in strata.values()]

    def draw_item(self, rng: np.random.Generator) -> LabeledRecording:
        """Sample a stratum, a group, then an item, so that a source with many clips is not oversampled."""
        groups = self._strata[rng.integers(len(self._strata))]
        items = groups[rng.integers(len(groups))]
        return items[rng.integers(len(items))]

    def select_held_out_groups(self) -> set[str]:
        """Return every fifth group of each stratum in hash order, so none of a stratum with under five."""
        by_stratum = ({item.group for items in stratum for item in items} for stratum in self._strata)
        ordered = (sorted(groups, key=lambda group: hash_content(group.encode())) for groups in by_stratum)
        return {group for groups in ordered for group in groups[HOLD_OUT_ONE_IN - 1 :: HOLD_OUT_ONE_IN]}


@dataclass(frozen=True, eq=False)
class Library:
    taxonomy: Taxonomy
    events: tuple[Pool[EventSettings], ...]
    backgrounds: tuple[Pool[BackgroundSettings], ...]

    @property
    def pools(self) -> tuple[Pool[Any], ...]:
        return (*self.events, *self.backgrounds)

    @property
    def items(self) -> list[LabeledRecording]:
        return [item for pool in self.pools for item in pool.items]

    @property
    def present_keys(self) -> tuple[str, ...]:
        """The keys that are PRESENT in at least one recording."""
        return tuple(compress(self.taxonomy.keys, np.any([i.labels == PRESENT for i in self.items], axis=0)))

    def split_by_group(self, held_out_clips: Collection[Clip] = ()) -> tuple[Self, Self]:
        """Return a training and a held-out library with no sensor or source recording in common.

        The groups of `held_out_clips` are held out, and a fifth of each pool that has none of those groups.
        """
        paths = {clip.path for clip in held_out_clips}
        explicit_groups = {item.group for item in self.items if item.recording.clip.path in paths}
        groups = set(explicit_groups)
        for pool in self.pools:
            if not any(item.group in explicit_groups for item in pool.items):
                groups |= pool.select_held_out_groups()
        training = self.filter_recordings(lambda recording: recording.clip.group not in groups)
        return training, self.filter_recordings(lambda recording: recording.clip.group in groups)

    def to_dataset(self, pool_names: Collection[str]) -> Dataset:
        """Return the files of the named pools with their labels. Synthetic recordings are omitted."""
        items = (item for pool in self.pools if pool.name in pool_names for item in pool.items)
        by_path = {item.recording.clip.path: item for item in items if item.recording.hash}
        labels = np.array([item.labels for item in by_path.values()], np.float32).reshape(
            -1, len(self.taxonomy.keys)
        )
        return Dataset(self.taxonomy, tuple(item.recording.clip for item in by_path.values()), labels)

    def filter_recordings(self, predicate: Callable[[sources.Recording], bool]) -> Self:
        """Return the recordings that satisfy `predicate`. Empty pools are dropped."""

        def filter_pools(pools: Sequence[Pool[SettingsT]]) -> tuple[Pool[SettingsT], ...]:
            filtered = (replace(p, items=tuple(i for i in p.items if predicate(i.recording))) for p in pools)
            return tuple(pool for pool in filtered if pool.items)

        return replace(self, events=filter_pools(self.events), backgrounds=filter_pools(self.backgrounds))


def load_library(
    settings: SceneSettings, root: Path, front_end: FrontEnd, taxonomy: Taxonomy | None = None
) -> Library:
    """Load every active `clips` entry of `settings`. One `DatasetError` lists all unreadable files."""
    all_sounds: list[SoundSettings] = [*settings.events.values(), *settings.backgrounds.values()]
    clips, datasets = _find_entry_clips(settings, all_sounds, root)
    taxonomy = taxonomy or merge_taxonomies(list(datasets.values()), settings.added_tags)
    # Built before the slow decoding, so that a misspelled tag fails early.
    tag_labels = {sounds: make_labels(taxonomy, sounds.tags or (), PRESENT) for sounds in all_sounds}
    unsure_labels = {
        sounds: make_labels(taxonomy, taxonomy.keys if sounds.unlabeled else sounds.unsure, UNKNOWN)
        for sounds in all_sounds
    }
    recordings = sources.read_recordings([clip for matches in clips.values() for clip in matches], front_end)

    def iter_items(sounds: SoundSettings) -> Iterator[LabeledRecording]:
        for entry in settings.get_active_entries(sounds):
            if (key := (sounds, entry)) in clips:
                groups = [recordings[clip.path] for clip in clips[key]]
            else:
                groups = [sources.synthesize_recordings(entry.partition(":")[2], sounds.variants, front_end)]
            rows = [tag_labels[sounds]] * len(groups)
            if key in datasets:
                rows = list(convert_labels(datasets[key], taxonomy))
            for group, row in zip(groups, rows, strict=True):
                labels = _apply_unsure_tags(row, unsure_labels[sounds], sounds)
                for source in group:
                    recording = sources.synthesize_tune(source, front_end) if sounds.tunes else source
                    yield LabeledRecording(recording, labels)

    def build_pools(tables: Mapping[str, SettingsT]) -> tuple[Pool[SettingsT], ...]:
        pools = (Pool(name, sounds, tuple(iter_items(sounds))) for name, sounds in tables.items())
        return tuple(pool for pool in pools if pool.items)

    library = Library(taxonomy, build_pools(settings.events), build_pools(settings.backgrounds))
    if not library.backgrounds:
        raise DatasetError("scenes need at least one background that is not silent")
    return library


def _find_entry_clips(
    settings: SceneSettings, all_sounds: Sequence[SoundSettings], root: Path
) -> tuple[dict[tuple[SoundSettings, str], Sequence[Clip]], dict[tuple[SoundSettings, str], Dataset]]:
    """Return the clips of each on-disk entry, and the dataset of each entry that uses its own labels."""
    read_cached_dataset = cache(read_dataset)
    clips: dict[tuple[SoundSettings, str], Sequence[Clip]] = {}
    datasets = {}
    for sounds in all_sounds:
        for entry in settings.get_active_entries(sounds):
            location, names = sources.split_entry(entry, root)
            if location == sources.SYNTH_PREFIX:
                continue
            uses_labels = sounds.tags is None and not sounds.unlabeled
            if names or uses_labels:
                dataset = sources.select_labeled_clips(read_cached_dataset(root / location), names, location)
                clips[sounds, entry] = dataset.clips
                if uses_labels:
                    datasets[sounds, entry] = dataset
            else:
                clips[sounds, entry] = sources.find_matching_clips(location, root)
    return clips, datasets


def _apply_unsure_tags(labels: Labels, unsure: Labels, sounds: SoundSettings) -> Labels:
    if isinstance(sounds, BackgroundSettings) and sounds.steady:
        # The stationary spectrum retains no events, except possibly labeled tags listed in `unsure`.
        return np.where(labels == ABSENT, ABSENT, unsure)
    return combine_labels(labels, unsure)
