"""Reading audio files of any length, with all read errors reported together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from sensord.audio.decode import MAX_SECONDS, Audio, read_segments
from sensord.util.errors import SegmentRejectedError
from sensord.util.parallel import map_in_parallel
from trainer.data.table import raise_if_problems

T = TypeVar("T")


@dataclass(frozen=True)
class ReadFailure:
    path: Path
    cause: str


def read_audio_segments(path: Path, max_whole_s: float = MAX_SECONDS) -> Iterator[Audio]:
    """Yield the non-silent segments that `sensord tag` would use, or one segment if all are silent."""
    first_silent, has_signal = None, False
    for _, audio in read_segments(path, max_whole_s=max_whole_s):
        if "silent" in audio.flags:
            first_silent = first_silent or audio
        else:
            has_signal = True
            yield audio
    if first_silent and not has_signal:
        yield first_silent


def try_read_file(read: Callable[[Path], T], path: Path) -> T | ReadFailure:
    """Return `read(path)`, or a `ReadFailure` if the file cannot be opened or decoded."""
    try:
        return read(path)
    except SegmentRejectedError as rejection:
        return ReadFailure(path, rejection.detail)
    except OSError as error:
        if error.filename != str(path):  # Not caused by this file: a full disk, for example.
            raise
        return ReadFailure(path, error.strerror or str(error))


def try_read_files(read: Callable[[Path], T], paths: Sequence[Path], title: str) -> list[T | ReadFailure]:
    """Apply `try_read_file` in parallel. `title` labels the progress bar."""
    return map_in_parallel(partial(try_read_file, read), paths, title)


def require_all_read(results: Iterable[T | ReadFailure]) -> list[T]:
    """Return `results`, or raise one `DatasetError` that lists every `ReadFailure`."""
    results = list(results)
    failures = [f"{result.path}: {result.cause}" for result in results if isinstance(result, ReadFailure)]
    raise_if_problems("some audio files cannot be read", failures)
    return [result for result in results if not isinstance(result, ReadFailure)]
