"""Finding a dataset's label files and resolving the audio paths in them."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sensord.util.errors import SensordError
from sensord.util.files import AUDIO_SUFFIXES, find_audio_files
from trainer.data.dataset import Clip

# In order of precedence. These cover SONYC-UST, UrbanSound8K, ESC-50 and FSDKaggle2018.
LABEL_FILES = ("annotations.csv", "labels.csv", "urbansound8k.csv", "esc50.csv")
TRAIN_FILES = ("train_post_competition.csv", "train.csv")
HELD_OUT_FILES = {
    "validate": ("validate.csv", "validation.csv", "valid.csv", "val.csv"),
    "test": ("test_post_competition_scoring_clips.csv", "test_post_competition.csv", "test.csv"),
}


def find_label_files(directory: Path) -> dict[Path, str | None]:
    """Return the CSV label files of `directory`, each with the split that its file name implies."""
    directories = [directory, *filter(_is_metadata_directory, sorted(directory.iterdir()))]
    paths = [path for parent in directories for path in sorted(parent.glob("[!.]*.[cC][sS][vV]"))]
    path_by_name = {path.name.lower(): path for path in reversed(paths)}

    def find_first(names: Sequence[str]) -> Path | None:
        return next((path_by_name[name] for name in names if name in path_by_name), None)

    if path := find_first(LABEL_FILES):
        return {path: None}
    if path := find_first(TRAIN_FILES):
        held_out = {match: split for split, names in HELD_OUT_FILES.items() if (match := find_first(names))}
        return {path: None} | held_out
    return dict.fromkeys(paths)


def get_audio_root(path: Path) -> Path:
    """Return the directory to search for the audio of `path`, a dataset directory or a label file."""
    if path.is_dir():
        return path.absolute()
    directory = path.absolute().parent
    return directory.parent if _is_metadata_directory(directory) else directory


def locate_audio(clips: Sequence[Clip], root: Path) -> tuple[tuple[Clip, ...], list[str]]:
    """Return the clips with paths resolved at any depth under `root`, and an error for each other clip."""
    paths_by_stem: dict[str, list[Path]] = defaultdict(list)
    if not all((root / clip.path).is_file() for clip in clips):
        with suppress(SensordError):  # If `root` has no audio, each clip is reported below.
            for path in find_audio_files([root]):
                paths_by_stem[_normalize_stem(path)].append(path)
    located: dict[Path, Clip] = {}
    problems = []
    for clip in clips:
        matches = [root / clip.path]
        if not matches[0].is_file():
            matches = _select_best_matches(clip.path, paths_by_stem[_normalize_stem(clip.path)])
        if len(matches) == 1 and matches[0] in located:
            problems.append(f"{clip.name}: the same file as {located[matches[0]].name}")
        elif len(matches) == 1:
            located[matches[0]] = replace(clip, path=matches[0])
        elif matches:
            problems.append(f"{clip.name}: could be {' or '.join(str(m.relative_to(root)) for m in matches)}")
        else:
            problems.append(f"{clip.name}: not found under {root}")
    return tuple(located.values()), problems


def _is_metadata_directory(path: Path) -> bool:
    return path.name.lower().endswith(("meta", "metadata")) and path.is_dir()


def _select_best_matches(query: Path, candidates: list[Path]) -> list[Path]:
    """Require the parent name of `query`, if any. Prefer an exact name to another case or suffix."""
    if parent_name := _fold_case(query.parent.name):
        candidates = [path for path in candidates if _fold_case(path.parent.name) == parent_name]
    return (
        [path for path in candidates if path.parts[-len(query.parts) :] == query.parts]
        or [path for path in candidates if _fold_case(path.name) == _fold_case(query.name)]
        or candidates
    )


def _normalize_stem(path: Path) -> str:
    return _fold_case(path.stem if path.suffix.lower() in AUDIO_SUFFIXES else path.name)


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
