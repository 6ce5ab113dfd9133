"""The feature cache: memory-mapped log-mel windows, computed by the daemon's front end."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sensord.audio.frontend import FrontEnd, compute_log_mel_windows
from sensord.util.files import acquire_lock, write_atomically
from trainer.data.audio import read_audio_segments, require_all_read, try_read_files
from trainer.data.dataset import Clip, to_indices

# Part of the cache key. Increment it when the cache layout or the output of decoding or of the front end
# changes. tests/trainer/data/test_feature_version.py compares that output with this version's golden file.
FEATURE_VERSION = 3
HASH_DIGIT_COUNT = 16
CACHE_NAME_PATTERN = re.compile(r"(teacher-|lessons-)?(v\d+-)?[0-9a-f]{16}")


@dataclass(frozen=True, eq=False)
class CachedFeatures:
    """One file per clip, named by content hash. Files are mapped per access, so memory use is constant."""

    directory: Path
    hashes: tuple[str, ...]
    window_counts: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.hashes)

    def __getitem__(self, index: int) -> NDArray[np.float16]:
        """Return (windows, frames, bands) in dB."""
        windows: NDArray[np.float16] = np.load(self.directory / f"{self.hashes[index]}.npy", mmap_mode="r")
        return windows

    def __iter__(self) -> Iterator[NDArray[np.float16]]:
        return (self[index] for index in range(len(self)))

    def select_rows(self, rows: ArrayLike) -> Self:
        indices = to_indices(rows, len(self))
        return type(self)(self.directory, tuple(self.hashes[i] for i in indices), self.window_counts[indices])


class IndexEntry(NamedTuple):
    """One audio file in index.json, stored as an array in this order. Valid while `signature` matches."""

    signature: str
    hash: str
    window_count: int


def hash_content(content: bytes) -> str:
    """Return a clip's name-independent id, which is used to detect leakage of training clips."""
    return hashlib.sha256(content).hexdigest()[:HASH_DIGIT_COUNT]


def hash_file(path: Path) -> str:
    """Return the `hash_content` of a file without loading it into memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:HASH_DIGIT_COUNT]


def create_cache_directory(cache_directory: Path, name: str) -> Path:
    """Return a subdirectory that only its owner can read, because speech can be recovered from features.

    Subdirectories that earlier versions created are also restricted. `cache_directory` may be shared.
    """
    (directory := cache_directory / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    for path in cache_directory.iterdir():
        if CACHE_NAME_PATTERN.fullmatch(path.name) and (status := path.stat()).st_uid == os.geteuid():
            path.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG & ~stat.S_IRWXO)
    return directory


def extract_features(clips: Sequence[Clip], front_end: FrontEnd, cache_directory: Path) -> CachedFeatures:
    """Compute the cache misses in parallel. One `DatasetError` lists all unreadable files."""
    name = f"v{FEATURE_VERSION}-{hash_content(front_end.model_dump_json().encode())}"
    directory = create_cache_directory(cache_directory, name)
    paths, index_path = [str(clip.path.absolute()) for clip in clips], directory / "index.json"
    with acquire_lock(directory / "lock"):  # Under torchrun, one rank fills the cache while the others wait.
        for temporary_path in directory.glob(".*"):  # Left by a killed process.
            temporary_path.unlink(missing_ok=True)
        stored = json.loads(index_path.read_bytes()) if index_path.exists() else {}
        index = {path: IndexEntry(*values) for path, values in stored.items()}
        misses = [Path(p) for p in dict.fromkeys(paths) if not _is_cached(Path(p), index.get(p), directory)]
        if misses:
            results = try_read_files(partial(_extract_file, front_end, directory), misses, "Features")
            index |= {str(p): r for p, r in zip(misses, results, strict=True) if isinstance(r, IndexEntry)}
            with write_atomically(index_path) as temporary_path:
                temporary_path.write_text(json.dumps(index))
            require_all_read(results)
    window_counts = np.array([index[path].window_count for path in paths], np.intp)
    return CachedFeatures(directory, tuple(index[path].hash for path in paths), window_counts)


def _get_file_signature(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_cached(path: Path, entry: IndexEntry | None, directory: Path) -> bool:
    if entry is None or not path.exists():
        return False
    return entry.signature == _get_file_signature(path) and (directory / f"{entry.hash}.npy").exists()


def _extract_file(front_end: FrontEnd, directory: Path, path: Path) -> IndexEntry:
    signature, cache_path = _get_file_signature(path), directory / f"{hash_file(path)}.npy"
    if not cache_path.exists():
        segments = (audio.remove_dropouts() for audio in read_audio_segments(path))  # As in `Tagger`.
        windows = [compute_log_mel_windows(audio, front_end).astype(np.float16) for audio in segments]
        with write_atomically(cache_path) as temporary_path:
            np.save(temporary_path, np.concatenate(windows))
    return IndexEntry(signature, cache_path.stem, len(np.load(cache_path, mmap_mode="r")))
