"""Parsing of TOML files and KEY=VALUE assignments into nested tables, and validation error messages."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from sensord.util.errors import SettingsError

# Only a sensor id can have other characters. Elsewhere they mean that the key ran into its value.
ASSIGNMENT_PATTERN = re.compile(r"(?P<key>sensors\.[^=]+|[\w.-]+)=(?P<value>.*)", re.DOTALL)


class SettingsTable(BaseModel):
    """A table of the settings file. Unknown keys are errors, and errors omit values, which may be secret."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from None


def split_assignment(assignment: str) -> tuple[list[str], str]:
    """Return the keys and the value of KEY.KEY=VALUE. The error omits the text, which may be a secret."""
    if match := ASSIGNMENT_PATTERN.fullmatch(assignment):
        return match["key"].split("."), match["value"]
    raise SettingsError("--set expects KEY=VALUE, with an equals sign directly after the key")


def parse_nested_value(keys: Sequence[str], text: str) -> dict[str, Any]:
    """Return a table with `text` nested under the path `keys`. Lists and tables are parsed as JSON."""
    try:
        value: Any = json.loads(text) if text.startswith(("[", "{")) else text
    except ValueError as error:
        raise SettingsError(f"the value of {'.'.join(keys)} is not JSON: {error}") from None
    for key in reversed(keys[1:]):
        value = {key: value}
    return {keys[0]: value}


def merge_tables(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` recursively updated with `overrides`."""
    merged = dict(base)
    for key, value in overrides.items():
        are_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge_tables(base[key], value) if are_tables else value
    return merged


def format_validation_error(error: ValidationError, known_keys: Iterable[str]) -> str:
    """Return all errors on one line, suggesting the closest of `known_keys` for each unknown key."""
    keys = list(known_keys)
    messages: list[str] = []
    for detail in error.errors():
        key = ".".join(map(str, detail["loc"]))
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            suggestion = _find_closest_key(key, keys)
            message = f"unknown key (did you mean {suggestion}?)" if suggestion else "unknown key"
        if detail["type"] != "too_short" or not messages:  # Invalid items also make their list too short.
            messages.append(f"{key}: {message}" if key else message)
    return "; ".join(messages)


def _find_closest_key(key: str, known_keys: Iterable[str]) -> str | None:
    """Return the known key with the most similar last component. Ties prefer the table of `key`."""
    table, _, name = key.rpartition(".")
    same_table_last = sorted(known_keys, key=lambda known_key: known_key.rpartition(".")[0] == table)
    keys_by_name = {known_key.rpartition(".")[2]: known_key for known_key in same_table_last}
    return next((keys_by_name[match] for match in difflib.get_close_matches(name, keys_by_name, 1)), None)
