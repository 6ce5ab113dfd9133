"""The sidecar of a prediction file, which lists the clips that its model trained on.

It is a separate file, so that the CSV keeps the columns that the official evaluator expects.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import Field

from sensord.util.errors import DatasetError
from sensord.util.files import write_atomically
from sensord.util.serialization import StoredModel


class Provenance(StoredModel):
    version: Literal[1] = Field(1, alias="version")
    training_names: tuple[str, ...] = Field(alias="training_clips")  # As in the file's first column.


def read_training_names(predictions_path: Path) -> frozenset[str]:
    """Return the names of the predicted clips that the model is known to have trained on."""
    path = _get_sidecar_path(predictions_path)
    try:
        return frozenset(Provenance.model_validate_json(path.read_bytes()).training_names)
    except FileNotFoundError:
        return frozenset()
    except ValueError:
        raise DatasetError(f"{path} is corrupt, or from a newer trainer; predict again") from None


def write_training_names(predictions_path: Path, names: Iterable[str]) -> None:
    """Replace the sidecar, or delete it if `names` is empty."""
    path, provenance = _get_sidecar_path(predictions_path), Provenance(training_names=tuple(sorted(names)))
    if not provenance.training_names:
        path.unlink(missing_ok=True)
        return
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(provenance.model_dump_json(), "utf-8")


def _get_sidecar_path(predictions_path: Path) -> Path:
    return predictions_path.with_name(f"{predictions_path.name}.training-clips.json")
