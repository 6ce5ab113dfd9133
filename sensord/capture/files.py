"""The file operations that clips and excerpts share: one FLAC file and one JSON record each."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel

from sensord.audio.decode import Audio
from sensord.audio.encode import encode_audio
from sensord.util.errors import DatasetError, SensordError
from sensord.util.files import write_atomically

log = logging.getLogger(__name__)

Record = TypeVar("Record", bound=BaseModel)


class ClipNotFoundError(SensordError):
    """The clip or excerpt was never stored, has been deleted, or is withheld."""


class FileSignature(NamedTuple):
    modified_at_ns: int
    inode: int
    size_bytes: int


class RecordDirectory(Generic[Record]):
    """A directory of NAME.json files. A listing parses only the files that changed since the previous one."""

    def __init__(self, path: Path, record_type: type[Record]) -> None:
        self._path, self._record_type = path, record_type
        self._cache: dict[str, tuple[FileSignature, Record | None]] = {}

    def get_path(self, name: str) -> Path:
        """Return the path of a record. `name` may be untrusted input."""
        if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
            raise ClipNotFoundError(f"{name!r} is not a clip name.")
        return self._path / f"{name}.json"

    def read_record(self, name: str) -> Record:
        try:
            return self._record_type.model_validate_json((path := self.get_path(name)).read_bytes())
        except FileNotFoundError:
            raise ClipNotFoundError(f"Clip {name!r} does not exist. It expired or was deleted.") from None
        except ValueError as error:
            raise DatasetError(f"{path} is corrupt: delete it to remove the clip") from error

    def scan_records(self) -> dict[str, tuple[FileSignature, Record | None]]:
        """Return each file's signature and record, by name. The record of a corrupt file is None."""
        previous, current = self._cache, {}
        with suppress(FileNotFoundError), os.scandir(self._path) as entries:
            for entry in entries:
                if entry.name.endswith(".json"):
                    with suppress(FileNotFoundError, ClipNotFoundError):  # Deleted, or a temporary file.
                        name, status = entry.name.removesuffix(".json"), entry.stat()
                        signature = FileSignature(status.st_mtime_ns, status.st_ino, status.st_size)
                        is_cached = name in previous and previous[name][0] == signature
                        current[name] = previous[name] if is_cached else (signature, self._try_read(name))
        self._cache = current
        return current

    def write_record(self, name: str, record: Record) -> None:
        write_text(self.get_path(name), record.model_dump_json())
        # A reused inode and a coarse modification time could otherwise repeat the cached signature.
        self._cache = {key: value for key, value in self._cache.items() if key != name}

    def _try_read(self, name: str) -> Record | None:
        try:
            return self.read_record(name)
        except DatasetError as error:
            log.warning("%s", error)
            return None


def write_flac(path: Path, audio: Audio) -> None:
    # Float samples can exceed full scale, which FLAC cannot represent.
    samples = audio.samples / max(1, float(np.abs(audio.samples).max()))
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_audio(Audio(samples, audio.sample_rate)))


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def get_file_size(path: Path) -> int:
    """Return the size in bytes, or 0 if the file is missing."""
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0
