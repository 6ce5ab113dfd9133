"""Promotion and rollback of the live model file, using `retraining/` in the state directory.

earlier/N.zip    models replaced by promotions; the highest N is the most recent
withdrawn.zip    the model replaced by the last rollback
candidate.zip    the last candidate, promoted or not, with its report.html
tried.json       the last attempt: see `LastAttempt`
work/            spectrograms and checkpoints, only during training
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from sensord.model.archive import STARTER_MODEL_PATH, read_model
from sensord.model.tagger import Tagger
from sensord.settings import Settings
from sensord.util.errors import SensordError, SettingsError
from sensord.util.files import acquire_lock, write_atomically
from sensord.util.serialization import StoredModel

MAX_EARLIER_MODEL_COUNT = 10
CANDIDATE_FILE, LAST_ATTEMPT_FILE, WORK_DIRECTORY = "candidate.zip", "tried.json", "work"


class LastAttempt(StoredModel):
    """The labels of the last attempt, and the models that must not be retrained on the same labels."""

    version: Literal[1] = Field(default=1, alias="version")
    label_hashes: frozenset[str] = Field(default=frozenset(), alias="labels")
    model_ids: frozenset[str] = Field(default=frozenset(), alias="models")


@dataclass(frozen=True)
class ModelHistory:
    settings: Settings

    @property
    def directory(self) -> Path:
        return self.settings.state_dir / "retraining"

    @property
    def live_model_path(self) -> Path:
        """The file that the daemon serves."""
        return self.settings.find_custom_model() or STARTER_MODEL_PATH

    def read_last_attempt(self) -> LastAttempt:
        path = self.directory / LAST_ATTEMPT_FILE
        try:
            return LastAttempt.model_validate_json(path.read_bytes()) if path.exists() else LastAttempt()
        except ValidationError:
            raise SensordError(f"{path} is corrupt or was written by a newer sensord; delete it") from None

    def write_last_attempt(self, label_hashes: frozenset[str], model_ids: frozenset[str]) -> None:
        attempt = LastAttempt(label_hashes=label_hashes, model_ids=model_ids)
        with write_atomically(self.directory / LAST_ATTEMPT_FILE) as temporary_path:
            temporary_path.write_text(attempt.model_dump_json())

    def list_earlier_models(self) -> list[Path]:
        """Return the archived models, oldest first."""
        paths = [path for path in self.directory.glob("earlier/*.zip") if path.stem.isdecimal()]
        return sorted(paths, key=lambda path: int(path.stem))

    def promote_model(self, candidate_path: Path, incumbent_id: str) -> None:
        """Archive the live model, then replace it atomically. Fail if its id is no longer `incumbent_id`."""
        if _read_model_id(live_path := self.live_model_path) != incumbent_id:
            raise SensordError(f"{live_path} changed during retraining and was not replaced; retrain again")
        sequence_number = max((int(path.stem) for path in self.list_earlier_models()), default=0) + 1
        _copy_atomically(live_path, self.directory / "earlier" / f"{sequence_number}.zip")
        _copy_atomically(candidate_path, self.settings.model_path)
        for path in self.list_earlier_models()[:-MAX_EARLIER_MODEL_COUNT]:
            path.unlink()

    def roll_back(self) -> str:
        """Undo the last promotion, even if the live file is corrupt. Return the restored model's id."""
        live_id, archived = _read_model_id(self.live_model_path), self.list_earlier_models()
        # An interrupted promotion or rollback leaves a copy of the live model as the newest archive.
        paths = [path for path in archived if live_id is None or _read_model_id(path) != live_id]
        if not paths:
            raise SensordError(f"there is no earlier model in {self.directory / 'earlier'}")
        restored_id, attempt = Tagger(read_model(paths[-1]), "cpu").model_id, self.read_last_attempt()
        # Otherwise the next scheduled retraining would repeat the promotion.
        self.write_last_attempt(attempt.label_hashes, attempt.model_ids | {restored_id})
        if self.settings.model_path.exists():
            _copy_atomically(self.settings.model_path, self.directory / "withdrawn.zip")
        _copy_atomically(paths[-1], self.settings.model_path)
        for path in archived[archived.index(paths[-1]) :]:
            path.unlink()
        return restored_id


@contextmanager
def open_history(settings: Settings) -> Iterator[ModelHistory]:
    """Yield the history under a lock that excludes concurrent retraining and rollback."""
    state_dir, history = settings.state_dir, ModelHistory(settings)
    if not state_dir.is_dir():
        raise SettingsError(f"{state_dir} does not exist; specify the daemon's --state-dir or --config")
    if os.geteuid() == 0 != state_dir.stat().st_uid:  # The daemon could not use root-owned files.
        raise SensordError(f"run this as the owner of {state_dir}: sudo -u {state_dir.owner()} trainer ...")
    history.directory.mkdir(exist_ok=True)
    busy_message = f"a retraining is running in {state_dir}; wait for it to finish, or stop it"
    with acquire_lock(history.directory / "lock", busy_message=busy_message):
        shutil.rmtree(history.directory / WORK_DIRECTORY, ignore_errors=True)  # Left by a killed process.
        yield history


def _read_model_id(path: Path) -> str | None:
    with suppress(SensordError):
        return read_model(path, include_weights=False).id
    return None


def _copy_atomically(source: Path, target: Path) -> None:
    with write_atomically(target) as temporary_path:
        shutil.copyfile(source, temporary_path)
