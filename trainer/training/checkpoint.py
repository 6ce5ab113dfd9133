"""Per-epoch checkpoints, from which an interrupted run resumes."""

import json
from collections.abc import Set
from dataclasses import dataclass, field
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from sensord.util.files import write_atomically
from trainer.examples.task import Task
from trainer.recipe import Recipe

FINGERPRINT_VERSION = 1
STATE_FILE = "state.pt"
# Recipe keys that apply after the last epoch, so changing one does not invalidate a checkpoint.
POST_TRAINING_KEYS = {"name", "notes", "licence", "thresholds", "logit_shift", "precision", "frame_step"}

History = list[dict[str, float]]  # The metrics of each epoch.


@dataclass
class TrainingState:
    """The state at the end of an epoch. It has no RNG state, because each epoch is seeded separately."""

    state_dicts: list[dict[str, Any]] = field(default_factory=list)  # Network, scaler, optimizers.
    history: History = field(default_factory=list)
    excluded_indices: list[list[int]] = field(default_factory=list)  # Per epoch that the loss monitor ran.


def compute_fingerprint(recipe: Recipe, task: Task, ignored_keys: Set[str] = frozenset()) -> str:
    """Return a hash that is equal for two runs only if they would produce the same model."""
    table = recipe.to_table({"description", "taxonomy", *ignored_keys})
    if recipe.init and recipe.init.is_file():
        with recipe.init.open("rb") as file:
            table["init"] = file_digest(file, "sha256").hexdigest()
    text = json.dumps([FINGERPRINT_VERSION, table, task.data_hash, task.trained_tags], sort_keys=True)
    return sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Checkpoint:
    """A directory with the latest state and the weights of the best epochs."""

    directory: Path

    @classmethod
    def from_recipe(cls, recipe: Recipe, task: Task, parent_directory: Path) -> Self:
        return cls(parent_directory / compute_fingerprint(recipe, task, POST_TRAINING_KEYS))

    def load_state(self) -> TrainingState:
        if not (path := self.directory / STATE_FILE).exists():
            return TrainingState()
        stored = torch.load(path, "cpu", weights_only=True)
        return TrainingState(stored["parts"], stored["history"], stored["dropped"])

    def save_state(self, state: TrainingState, best_epochs: list[int]) -> None:
        """Write the new weights, then the state that refers to them, and only then delete stale files."""
        if (epoch := len(state.history)) in best_epochs:
            _save_atomically(self._get_epoch_path(epoch), state.state_dicts[0])
        stored = {"parts": state.state_dicts, "history": state.history, "dropped": state.excluded_indices}
        _save_atomically(state_path := self.directory / STATE_FILE, stored)
        for path in set(self.directory.iterdir()) - {state_path, *map(self._get_epoch_path, best_epochs)}:
            path.unlink()

    def load_weights(self, epoch: int) -> dict[str, Tensor]:
        return dict(torch.load(self._get_epoch_path(epoch), "cpu", weights_only=True))

    def _get_epoch_path(self, epoch: int) -> Path:
        return self.directory / f"epoch-{epoch}.pt"


def _save_atomically(path: Path, content: object) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(content, file)
