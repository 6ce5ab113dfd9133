"""Checks that a command's outputs replace none of its inputs, and no labels."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from sensord.util.errors import SensordError
from sensord.util.files import AUDIO_SUFFIXES
from trainer.data.labels import is_label_header
from trainer.data.locate import find_label_files
from trainer.data.runs import AUXILIARY_FILES, MODEL_FILE, RUN_RECORD_FILE
from trainer.data.table import FILE_COLUMNS, normalize_name, read_header
from trainer.data.taxonomies import CODED_TITLE, TAXONOMY_SUFFIXES

NESTED_RUN_PATTERNS = ("pretrain", "members/*", "members/*/pretrain")


def check_output_file(output_path: Path, inputs: Iterable[Path | None], option: str = "--out") -> None:
    """Raise if `output_path` is an audio file, one of `inputs`, or the labels or taxonomy of one of them.

    Symbolic and hard links count as the same file.
    """
    if not output_path.is_file():
        return
    is_audio = output_path.suffix.lower() in AUDIO_SUFFIXES
    for path in filter(None, inputs):
        if is_audio or any(each.exists() and each.samefile(output_path) for each in _list_input_files(path)):
            raise SensordError(f"{output_path} is one of the inputs; choose another {option}")


def check_run_directory(directory: Path, inputs: Iterable[Path | None]) -> None:
    """Raise if a run in `directory` would replace or delete one of `inputs`, or any label file."""
    inputs = list(inputs)
    for run in (directory, *(path for pattern in NESTED_RUN_PATTERNS for path in directory.glob(pattern))):
        for path in (run / name for name in (MODEL_FILE, RUN_RECORD_FILE, *AUXILIARY_FILES)):
            if path.suffix == ".csv" and path.is_file() and is_label_header(read_header(path)):
                raise SensordError(
                    f"{path} is a label file, which the run would replace; choose another --out"
                )
            check_output_file(path, inputs)


def _list_input_files(path: Path) -> Iterator[Path]:
    yield path
    directory = path if path.is_dir() else path.parent
    yield from (each for each in directory.glob("*taxonomy*") if each.suffix in TAXONOMY_SUFFIXES)
    if path.is_dir():
        yield from (each for each in find_label_files(path) if not _is_prediction_file(each))


def _is_prediction_file(path: Path) -> bool:
    titles = [title for title in read_header(path) if normalize_name(title) not in FILE_COLUMNS]
    return not is_label_header(titles) and all(map(CODED_TITLE.fullmatch, titles))
