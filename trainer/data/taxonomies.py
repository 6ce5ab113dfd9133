"""Taxonomy files, and the matching of tag names and column titles to a taxonomy."""

import re
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from sensord.domain.taxonomy import SONYC, Taxonomy
from sensord.util.errors import DatasetError
from sensord.util.files import write_atomically
from trainer.data.table import normalize_name, open_text

TAXONOMY_SUFFIXES = {".yaml", ".yml", ".toml"}
CODED_TITLE = re.compile(r"(\d+(?:-(?:\d+|X))?)[_ ](.+)", re.IGNORECASE)
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")


@dataclass(frozen=True)
class Category:
    """A coarse tag and its fine tags, as indices into `Taxonomy.keys`."""

    name: str
    column: int
    children: list[int]
    other: int | None  # The "other or unknown" tag, which `children` excludes.

    @property
    def fine(self) -> list[int]:
        return self.children if self.other is None else [*self.children, self.other]


def get_categories(taxonomy: Taxonomy) -> list[Category]:
    categories = []
    for column, name in enumerate(taxonomy.coarse.values()):
        fine = [i for i, p in enumerate(taxonomy.parent_indices, len(taxonomy.coarse)) if p == column]
        other = next((i for i in fine if taxonomy.codes[i].endswith("-X")), None)
        categories.append(Category(name, column, [i for i in fine if i != other], other))
    return categories


def get_tag_names(taxonomy: Taxonomy) -> list[str]:
    """Return each key without its "coarse." or "fine." prefix."""
    return [*taxonomy.coarse.values(), *taxonomy.fine.values()]


def get_tag_titles(taxonomy: Taxonomy) -> list[str]:
    """Return the SONYC-UST column title of each key, such as "5-1_car-horn"."""
    return [f"{code}_{name}" for code, name in zip(taxonomy.codes, get_tag_names(taxonomy), strict=True)]


def build_tag_index(taxonomy: Taxonomy) -> dict[str, int]:
    """Map each normalized name, title and key to its column. A name at both levels maps to the fine tag."""
    spellings = (get_tag_names(taxonomy), get_tag_titles(taxonomy), taxonomy.keys)
    return {normalize_name(text): column for texts in spellings for column, text in enumerate(texts)}


def find_tag_columns(taxonomy: Taxonomy, names: Sequence[str]) -> list[int]:
    tag_index = build_tag_index(taxonomy)
    if invalid_names := [name for name in names if normalize_name(name) not in tag_index]:
        raise DatasetError(f"these tags are not in the taxonomy: {', '.join(map(repr, invalid_names))}")
    return [tag_index[normalize_name(name)] for name in names]


def match_tags(source: Taxonomy, target: Taxonomy) -> list[int | None]:
    """Return the `target` column of each `source` tag, matched by key or else by name, or None."""
    index, spellings = build_tag_index(target), zip(source.keys, get_tag_names(source), strict=True)
    return [index.get(normalize_name(key), index.get(normalize_name(name))) for key, name in spellings]


def infer_taxonomy(titles: Iterable[str]) -> Taxonomy:
    """Return SONYC's taxonomy if the column `titles` use it, or else a taxonomy built from them."""
    titles = list(titles)
    sonyc_titles = set(map(normalize_name, get_tag_titles(SONYC)))
    # Require a majority, because another taxonomy can contain a title such as "8_dog" by coincidence.
    if 2 * sum(normalize_name(title) in sonyc_titles for title in titles) > len(titles):
        return SONYC
    names = {match[1].upper(): match[2] for title in titles if (match := CODED_TITLE.fullmatch(title))}
    if len(names) < len(titles):
        return validate_taxonomy({"coarse": titles}, "the tag columns")
    fine = {code: name for code, name in names.items() if "-" in code}
    coarse = {code: name for code, name in names.items() if "-" not in code}
    return validate_taxonomy({"coarse": coarse, "fine": fine}, "the tag columns")


def find_taxonomy(directory: Path) -> Taxonomy | None:
    """Read the `*taxonomy*` YAML or TOML file in `directory`, if there is one."""
    matches = sorted(directory.glob("*taxonomy*"))
    paths = [path for path in matches if path.suffix in TAXONOMY_SUFFIXES and not path.name.startswith(".")]
    if len(paths) > 1:
        raise DatasetError(f"{directory} has several taxonomy files: {', '.join(p.name for p in paths)}")
    return read_taxonomy(paths[0]) if paths else None


def read_taxonomy(path: Path) -> Taxonomy:
    """Read a YAML or TOML file with `coarse` (names by code, or a list) and optionally `fine`."""
    with open_text(path) as file:
        text = file.read()
    try:
        # BaseLoader builds only strings, lists and dicts, so the tags "no" and "007" remain strings.
        content = tomllib.loads(text) if path.suffix == ".toml" else yaml.load(text, yaml.BaseLoader)
    except (tomllib.TOMLDecodeError, yaml.YAMLError) as error:
        raise DatasetError(f"{path} cannot be parsed: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict) or not content.get("coarse"):
        raise DatasetError(f"{path} must list its tags under `coarse`")
    return validate_taxonomy(content, str(path))


def write_taxonomy(path: Path, taxonomy: Taxonomy) -> None:
    """Write `taxonomy` in SONYC-UST's YAML format."""
    fine: dict[str, dict[str, str]] = {}
    for code, name in taxonomy.fine.items():
        parent, _, child = code.rpartition("-")
        fine.setdefault(parent, {})[child] = name
    text = yaml.safe_dump({"coarse": taxonomy.coarse, "fine": fine}, sort_keys=False, allow_unicode=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def validate_taxonomy(content: dict[str, Any], source: str) -> Taxonomy:
    """Build a taxonomy from user input, in which tags may be lists or nested under their parent's code."""
    fine = content.get("fine") or {}
    if isinstance(fine, dict):
        nested = {code: _index_by_code(tags) for code, tags in fine.items() if isinstance(tags, dict | list)}
        fine = {code: name for code, name in fine.items() if code not in nested} | {
            f"{parent}-{code.upper()}": name for parent, tags in nested.items() for code, name in tags.items()
        }
    coarse = _index_by_code(content["coarse"])
    try:
        taxonomy = Taxonomy.model_validate(content | {"coarse": coarse, "fine": fine})
    except ValidationError as error:
        causes = ([*map(str, e["loc"]), e["msg"].removeprefix("Value error, ")] for e in error.errors())
        raise DatasetError(f"invalid taxonomy in {source}: {'; '.join(map(' '.join, causes))}") from error
    if invalid := [repr(n) for n in get_tag_names(taxonomy) if not n or CONTROL_CHARACTER.search(n)]:
        raise DatasetError(f"names in {source} are empty or have control characters: {', '.join(invalid)}")
    return taxonomy


def _index_by_code(tags: Any) -> Any:
    return {str(code): name for code, name in enumerate(tags, 1)} if isinstance(tags, list) else tags
