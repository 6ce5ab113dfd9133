"""Loads settings from flags, SENSORD_* variables and a TOML file, in that order of precedence."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from sensord.settings.alert_rules import AlertSettings, Rule
from sensord.settings.fleet import InputSettings, SensorSettings
from sensord.settings.schema import (
    SECRET_KEYS,
    STARTER_MODEL_NAME,
    CaptureSettings,
    PeriodSettings,
    ResultSettings,
    Settings,
)
from sensord.settings.tables import (
    format_validation_error,
    merge_tables,
    parse_nested_value,
    read_toml,
    split_assignment,
)
from sensord.settings.urls import URL_SCHEMES, split_credentials
from sensord.util.errors import SettingsError

# For a Service named sensord-*, Kubernetes injects variables with the SENSORD_ prefix into every pod.
IGNORED_VARIABLE_PATTERN = re.compile(
    r"SENSORD_(CONFIG=|TEST_|(\w+_)?(SERVICE_(HOST|PORT)|PORT_\d+_|PORT=(tcp|udp)://))"
)
TABLE_MODELS: dict[object, type[BaseModel]] = {
    "sensors": SensorSettings,
    "inputs": InputSettings,
    "capture": CaptureSettings,
    "periods": PeriodSettings,
    "results": ResultSettings,
}


@dataclass(frozen=True)
class SettingsSource:
    """The origin of a command's settings, retained for hot reload."""

    config: Path | None = None
    assignments: Sequence[str] = ()
    flags: Mapping[str, object] = field(default_factory=dict)

    @property
    def path(self) -> Path | None:
        """The settings file: `config`, falling back to SENSORD_CONFIG."""
        variable = os.environ.get("SENSORD_CONFIG")
        return self.config or (Path(variable) if variable else None)

    def load_settings(self) -> Settings:
        """Merge the file, the environment, the `KEY=VALUE` assignments and the flags, in that order."""
        values = _read_settings_file(self.path) if self.path else {}
        assignment_layers = (_parse_setting(*split_assignment(text)) for text in self.assignments)
        flags = {key: flag for key, flag in self.flags.items() if flag is not None}
        for layer in (*_iter_environment_layers(), *assignment_layers, flags):
            for key in _iter_superseded_keys(layer):
                values.pop(key, None)
            values = merge_tables(values, layer)
        try:
            return Settings.model_validate(values)
        except ValidationError as error:
            message = format_validation_error(error, _iter_candidate_keys(error))
            raise SettingsError(f"invalid settings: {message}") from None


def load_settings(config: Path | None = None, assignments: Sequence[str] = (), **flags: object) -> Settings:
    """Return the settings from the TOML file `config`, the environment, `assignments` and `flags`."""
    return SettingsSource(config, assignments, flags).load_settings()


def _iter_candidate_keys(error: ValidationError) -> Iterator[str]:
    """Yield suggestions for a misspelled key: the top-level keys, and those of each invalid table."""
    yield from Settings.model_fields
    for location in filter(None, (detail["loc"][:-1] for detail in error.errors())):
        table = TABLE_MODELS.get(location[0], Rule if len(location) > 1 else AlertSettings)
        yield from (".".join(map(str, (*location, key))) for key in table.model_fields)


def _read_settings_file(path: Path) -> dict[str, Any]:
    """Return the file's values, with relative paths resolved against its directory."""
    values = read_toml(path)
    for key, value in values.items():
        is_path = value != STARTER_MODEL_NAME if key == "model" else key.endswith(("_file", "_dir"))
        if isinstance(value, str) and is_path:
            values[key] = path.parent / Path(value).expanduser()
    return values


def _iter_superseded_keys(layer: dict[str, Any]) -> Iterator[str]:
    """Yield the keys by which a lower-precedence layer could override one of `layer`'s credentials."""
    keys = set(layer)
    for service in URL_SCHEMES:
        with suppress(KeyError, ValueError):  # An invalid URL is reported later, by validation.
            keys.update(split_credentials(service, str(layer[f"{service}_url"])))
    yield from keys - layer.keys()
    yield from (f"{secret}_file" for secret in keys.intersection(SECRET_KEYS))


def _iter_environment_layers() -> Iterator[dict[str, Any]]:
    for name, text in sorted(os.environ.items()):
        if name.startswith("SENSORD_") and text and not IGNORED_VARIABLE_PATTERN.match(f"{name}={text}"):
            parts = name.removeprefix("SENSORD_").split("__")
            keys = [part.lower() for part in parts]
            if keys[0] == "sensors":
                keys[1:2] = parts[1:2]  # Sensor ids are case-sensitive.
            if keys[0] not in Settings.model_fields:
                raise SettingsError(f"the variable {name} is not a setting")
            yield _parse_setting(keys, text)


def _parse_setting(keys: list[str], text: str) -> dict[str, Any]:
    is_string = keys[0] in (*SECRET_KEYS, "http", "map_tiles")  # Not JSON, even with a leading bracket.
    return {keys[0]: text} if is_string else parse_nested_value(keys, text)
