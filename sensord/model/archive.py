"""Reading and writing model.zip."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from sensord.model.manifest import FORMAT_VERSION, Manifest
from sensord.util.errors import ModelFileError
from sensord.util.files import write_atomically

STARTER_MODEL_NAME = "starter"
STARTER_MODEL_PATH = Path(__file__).with_name("starter.zip")
MANIFEST_FILENAME, CARD_FILENAME = "manifest.json", "card.md"


@dataclass(frozen=True, slots=True)
class ModelFile:
    manifest: Manifest
    files: Mapping[str, bytes]
    id: str  # NAME@HASH, as stored in each entry.


def resolve_model_path(path: str | os.PathLike[str] | None) -> Path:
    """Return the starter model's path for None or "starter". Any other value is a file path."""
    return STARTER_MODEL_PATH if not path or os.fspath(path) == STARTER_MODEL_NAME else Path(path)


def read_model(path: Path, *, include_weights: bool = True) -> ModelFile:
    """Read a model file and verify its checksums. Only retraining needs `include_weights`."""
    try:
        with zipfile.ZipFile(path) as archive:
            text = archive.read(MANIFEST_FILENAME)
            if (version := json.loads(text)["format_version"]) > FORMAT_VERSION:
                raise ModelFileError(f"{path} has model format {version}, which needs a newer sensord")
            manifest = Manifest.model_validate_json(text)
            skipped = set() if include_weights else {member.weights for member in manifest.members}
            files = {name: archive.read(name) for name in manifest.checksums if name not in skipped}
        _verify_files(manifest, files)
    except OSError as error:
        raise ModelFileError(f"cannot read the model {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ModelFileError(f"{path} is corrupt, or is not a model file: {error}") from None
    return ModelFile(manifest, files, f"{manifest.name}@{sha256(text).hexdigest()[:12]}")


def write_model(path: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """Replace `path` atomically. `files` maps archive names to the graphs, weights and model card."""
    checksums = {name: sha256(content).hexdigest() for name, content in files.items()}
    manifest = manifest.model_copy(update={"checksums": checksums})
    _verify_files(manifest, files)
    contents = {MANIFEST_FILENAME: manifest.model_dump_json(indent=1).encode(), **files}
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)


def _verify_files(manifest: Manifest, files: Mapping[str, bytes]) -> None:
    required = {manifest.head}
    for member in manifest.members:
        required |= {member.cpu_graph, member.gpu_graph, member.weights}
    if missing := sorted(name for name in required if name and name not in manifest.checksums):
        raise ValueError(f"missing files: {', '.join(missing)}")
    for name, content in files.items():
        if sha256(content).hexdigest() != manifest.checksums[name]:
            raise ValueError(f"{name} does not match its checksum")
