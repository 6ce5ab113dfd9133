"""Audio file discovery, atomic writes and file locks."""

import fcntl
import os
import re
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sensord.util.errors import SensordError

AUDIO_SUFFIXES = {
    ".wav", ".wave", ".bwf", ".w64", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".caf",
    ".aac", ".m4a", ".mp4", ".mov", ".3gp", ".webm", ".mka", ".mkv", ".wma", ".amr", ".wv", ".ape", ".tta",
}  # fmt: skip


def find_audio_files(paths: Iterable[Path], *, natural_sort: bool = False) -> list[Path]:
    """Return the files in `paths`, and recursively the non-hidden audio files of its directories.

    With `natural_sort`, take-9.wav precedes take-10.wav within a directory.
    """
    audio_files: list[Path] = []
    sort_key = _get_natural_sort_key if natural_sort else None
    for path in paths:
        if not path.exists():
            raise SensordError(f"{path} does not exist")
        files = sorted(_iter_audio_files(path), key=sort_key) if path.is_dir() else [path]
        if not files:
            raise SensordError(f"{path} contains no audio files (such as WAV, FLAC, Ogg, MP3, M4A or WebM)")
        audio_files += files
    return audio_files


def _get_natural_sort_key(path: Path) -> Path:
    return Path(re.sub("[0-9]+", lambda digits: digits[0].zfill(20), str(path)))


def _iter_audio_files(root: Path) -> Iterator[Path]:
    """Visit each directory once, by its real path if that is under `root`. Symlinks may repeat or loop."""
    visited, pending = set(root.resolve().parents), deque([root])
    while pending:
        if (real_path := (directory := pending.popleft()).resolve()) in visited:
            continue
        visited.add(real_path)
        for path in sorted(directory.glob("[!.]*")):
            if path.is_dir():
                (pending.append if path.is_symlink() else pending.appendleft)(path)
            elif path.suffix.lower() in AUDIO_SUFFIXES:
                yield path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temporary_path
        sync_to_disk(temporary_path)
        temporary_path.replace(path)
        sync_to_disk(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_to_disk(path: Path) -> None:
    """Flush a file, or the entries of a directory, to the disk."""
    with _open_descriptor(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


@contextmanager
def acquire_lock(path: Path, *, busy_message: str = "") -> Iterator[None]:
    """Hold an exclusive flock on a directory, or on a file that is created if missing.

    Blocks while the lock is held elsewhere, unless `busy_message` is given: that is raised as a SensordError.
    """
    # An exclusive lock on NFS requires a writable descriptor.
    with _open_descriptor(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY | os.O_CREAT) as descriptor:
        if not _try_lock(descriptor, blocking=not busy_message):
            raise SensordError(busy_message)
        yield


def is_locked(path: Path) -> bool:
    """Return whether the lock on `path` is held. Creates nothing, and needs only read permission."""
    try:
        with _open_descriptor(path, os.O_RDONLY) as descriptor:
            return not _try_lock(descriptor, blocking=False)
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, *, blocking: bool) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _open_descriptor(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
