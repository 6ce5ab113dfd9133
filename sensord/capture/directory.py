"""The directory of captured clips, which `trainer` reads as a SONYC-UST dataset.

format.json        the format version
audio/NAME.flac    the audio of each clip, labeled or not
clips/NAME.json    its metadata and labels
annotations.csv    the labeled clips, regenerated from clips/ after each change
taxonomy.toml      the taxonomy of the model that captured the latest clip
opted_out.json     the sensors with `capture = false`, whose clips are withheld from training
excerpts/          see `sensord.capture.excerpts`
"""

import csv
import json
import tomllib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import numpy as np
import tomli_w
from pydantic import Field

from sensord.audio.decode import Audio
from sensord.capture.clip import CapturedClip
from sensord.capture.files import ClipNotFoundError, RecordDirectory, get_file_size, write_flac, write_text
from sensord.domain.taxonomy import SONYC, Taxonomy, expand_labels
from sensord.settings import Settings
from sensord.util.errors import DatasetError, SensordError
from sensord.util.files import acquire_lock, write_atomically
from sensord.util.serialization import StoredModel
from sensord.util.spreadsheet import escape_formula

FORMAT = {"version": 1}
CONTEXT_COLUMNS = ("latitude", "longitude", "year", "week", "day", "hour")


class LabelConflictError(SensordError):
    """The clip's labels have changed since the caller read them."""


class OptedOutSensors(StoredModel):
    version: Literal[1] = Field(1, alias="version")
    sensor_ids: tuple[str, ...] = Field((), alias="sensors")


class CaptureDirectory:
    """Safe for concurrent use by threads and processes. The directory is created with the first clip."""

    def __init__(self, path: Path) -> None:
        self.path, self._records = path, RecordDirectory(path / "clips", CapturedClip)

    def list_clips(self) -> list[CapturedClip]:
        """Return every readable clip, oldest first."""
        self._check_format()
        clips = (clip for _, clip in self._records.scan_records().values() if clip)
        return sorted(clips, key=lambda clip: (clip.captured_at, clip.name))

    def list_by_modification_time(self) -> list[tuple[str, int, CapturedClip | None]]:
        """Return (name, Unix milliseconds, clip), last modified first. A corrupt record's clip is None."""
        self._check_format()
        records = sorted(self._records.scan_records().items(), key=lambda item: item[1][0], reverse=True)
        return [(name, signature.modified_at_ns // 10**6, clip) for name, (signature, clip) in records]

    def list_training_clips(self) -> list[CapturedClip]:
        """Return the labeled clips, except those of sensors that opted out, oldest first."""
        opted_out = self.read_opted_out_sensors()
        return [c for c in self.list_clips() if c.labels is not None and c.sensor_id not in opted_out]

    def read_clip(self, name: str) -> CapturedClip:
        """Return one clip. `name` may be untrusted input."""
        self._check_format()
        return self._records.read_record(name)

    def get_audio_path(self, clip: CapturedClip) -> Path:
        """Return the path of the clip's FLAC file."""
        return self.path / "audio" / f"{clip.name}.flac"

    def get_audio_size(self, clip: CapturedClip) -> int:
        """Return the size of the clip's FLAC file in bytes, or 0 if it is missing."""
        return get_file_size(self.get_audio_path(clip))

    def read_opted_out_sensors(self) -> frozenset[str]:
        path = self.path / "opted_out.json"
        try:
            return frozenset(OptedOutSensors.model_validate_json(path.read_bytes()).sensor_ids)
        except FileNotFoundError:
            return frozenset()
        except ValueError as error:
            raise DatasetError(f"{path} is corrupt: restart the daemon, which rewrites it") from error

    def write_opted_out_sensors(self, sensor_ids: frozenset[str]) -> None:
        """Record the opt-outs for readers without the daemon's settings. Does nothing without clips."""
        with suppress(DatasetError):
            if not (self.path / "format.json").exists() or sensor_ids == self.read_opted_out_sensors():
                return
        with self._lock_directory():
            record = OptedOutSensors(sensor_ids=tuple(sorted(sensor_ids)))
            write_text(self.path / "opted_out.json", record.model_dump_json())
            self._write_annotations()

    def read_taxonomy(self) -> Taxonomy:
        """Return the taxonomy for labeling, or SONYC if none is stored."""
        path = self.path / "taxonomy.toml"
        try:
            return Taxonomy.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
        except FileNotFoundError:
            return SONYC
        except ValueError as error:
            raise DatasetError(f"{path} is corrupt: delete it, and the next capture recreates it") from error

    def add_clip(self, clip: CapturedClip, audio: Audio, taxonomy: Taxonomy = SONYC) -> None:
        """Store a clip. An existing clip with the same name is unchanged, including its labels."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._lock_directory():
            if not (self.path / "format.json").exists():
                write_text(self.path / "format.json", json.dumps(FORMAT))
            if not (self.path / "taxonomy.toml").exists() or taxonomy != self.read_taxonomy():
                write_text(self.path / "taxonomy.toml", tomli_w.dumps(taxonomy.model_dump()))
                self._write_annotations()
            if not self._records.get_path(clip.name).exists():
                write_flac(self.get_audio_path(clip), audio)
                self._records.write_record(clip.name, clip)

    def set_labels(
        self,
        name: str,
        present_tags: Collection[str] | None,
        unknown_tags: Collection[str] = (),
        expected_revision: str | None = None,
    ) -> CapturedClip:
        """Label a clip and return it. `present_tags=None` removes its labels."""
        labels = None
        if present_tags is not None:
            derived = derive_labels(present_tags, self.read_taxonomy())
            labels = {key: value for key, value in derived.items() if value or key not in unknown_tags}
        with self._lock_directory():
            _check_revision(clip := self.read_clip(name), expected_revision)
            self._records.write_record(name, clip := clip.model_copy(update={"labels": labels}))
            self._write_annotations()
        return clip

    def delete_clip(self, name: str, expected_revision: str | None = None) -> None:
        """Delete a clip if it exists, even if its record or its audio is corrupt."""
        if not (record_path := self._records.get_path(name)).exists():
            return
        with self._lock_directory():
            with suppress(DatasetError, ClipNotFoundError):
                _check_revision(self.read_clip(name), expected_revision)
            record_path.unlink(missing_ok=True)
            (self.path / "audio" / f"{name}.flac").unlink(missing_ok=True)
            self._write_annotations()

    def remove_clips(self, select: Callable[[list[CapturedClip]], list[CapturedClip]]) -> list[CapturedClip]:
        """Delete and return the clips that `select` returns. Also delete audio files orphaned by a crash.

        `select` runs under the lock, so a clip cannot be labeled between its selection and its deletion.
        """
        if not (self.path / "format.json").exists():
            return []
        with self._lock_directory():
            selected_clips = select(self.list_clips())
            for clip in selected_clips:
                self._records.get_path(clip.name).unlink()
            kept_names = self._records.scan_records()
            for audio_path in self.path.glob("audio/*.flac"):
                if audio_path.stem not in kept_names:
                    audio_path.unlink()
            if any(clip.labels is not None for clip in selected_clips):
                self._write_annotations()
        return selected_clips

    def purge_clips(self, names: Collection[str], *, include_labeled: bool) -> list[CapturedClip]:
        """Delete and return the named clips, except labeled ones unless `include_labeled` is set."""
        return self.remove_clips(
            lambda clips: [c for c in clips if c.name in names and (include_labeled or c.labels is None)]
        )

    def _check_format(self) -> None:
        with suppress(FileNotFoundError):
            with suppress(ValueError):
                if json.loads((self.path / "format.json").read_bytes()) == FORMAT:
                    return
            raise DatasetError(f"{self.path} is not in capture format 1: corrupt, or from a newer sensord")

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        with acquire_lock(self.path):
            self._check_format()
            yield

    def _write_annotations(self) -> None:
        taxonomy, path = self.read_taxonomy(), self.path / "annotations.csv"
        pairs = zip(taxonomy.codes, taxonomy.keys, strict=True)
        titles = {key: f"{code}_{key.partition('.')[2]}_presence" for code, key in pairs}
        rows = [_build_csv_row(clip, titles) for clip in self.list_training_clips()]
        if not rows:
            path.unlink(missing_ok=True)
            return
        with write_atomically(path) as temp_path, temp_path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
            temp_path.chmod(0o444)  # Read-only, because the next label would overwrite manual edits.


def find_opted_out_sensors(settings: Settings) -> frozenset[str]:
    """Return the ids of the sensors with `capture = false`."""
    return frozenset(sensor_id for sensor_id, sensor in settings.sensors.items() if not sensor.capture)


def derive_labels(present_tags: Collection[str], taxonomy: Taxonomy) -> dict[str, bool]:
    """Return labels by key. A fine tag implies its parent; a parent alone leaves its children unknown."""
    if unknown_tags := set(present_tags) - set(taxonomy.keys):
        raise SensordError(f"These tags are not in the taxonomy: {', '.join(sorted(unknown_tags))}")
    labels = np.array([[key in present_tags for key in taxonomy.keys]], np.float32)
    expand_labels(labels, taxonomy)
    return {key: bool(v) for key, v in zip(taxonomy.keys, labels[0], strict=True) if not np.isnan(v)}


def _build_csv_row(clip: CapturedClip, titles: dict[str, str]) -> dict[str, object]:
    context, labels = clip.model_dump(include={"context"})["context"], clip.labels or {}
    return {
        "split": "train",
        "sensor_id": escape_formula(clip.sensor_id),
        "audio_filename": f"{clip.name}.flac",
        "annotator_id": 0,
        **{column: context[column] for column in CONTEXT_COLUMNS},
        **{title: int(labels.get(key, -1)) for key, title in titles.items()},
        "capture": clip.reason,
        "recorded_at": clip.recorded_at,
        "model": escape_formula(clip.model),
    }


def _check_revision(clip: CapturedClip, expected_revision: str | None) -> None:
    if expected_revision not in (None, clip.revision):
        raise LabelConflictError("Another reviewer changed this clip's labels after you opened it.")
