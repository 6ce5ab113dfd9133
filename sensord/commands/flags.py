"""The command-line options for settings, shared by all commands that load settings."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sensord.settings import SettingsSource
from sensord.settings.tables import split_assignment

MODEL_HELP = "The model file. [default: model.zip in the state directory, else the starter]"
STATE_DIR_HELP = "The directory of the outbox, captures and spool. [default: ~/.local/state/sensord]"


def _validate_assignments(assignments: list[str] | None) -> list[str]:
    """Refuse `--set KEY SECRET` while parsing, before the parser prints SECRET as an unexpected argument."""
    for assignment in assignments or ():
        split_assignment(assignment)
    return assignments or []


ConfigOption = Annotated[Path | None, Option("--config", metavar="FILE", help="The TOML settings file.")]
ModelOption = Annotated[Path | None, Option("--model", metavar="FILE", help=MODEL_HELP)]
StateDirOption = Annotated[Path | None, Option(metavar="DIR", help=STATE_DIR_HELP)]
AssignmentsOption = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Any other setting. May be repeated.",
        callback=_validate_assignments,
    ),
]
String = str | None
SETTINGS_OPTIONS = {
    "mqtt_url": Annotated[String, Option(metavar="URL", help="The broker. [default: mqtt://127.0.0.1:1883]")],
    "redis_url": Annotated[String, Option(metavar="URL", help="Redis. [default: redis://127.0.0.1:6379/0]")],
    "model": ModelOption,
    "device": Annotated[String, Option(metavar="auto|cpu|cuda", help="Inference device. [default: auto]")],
    "name": Annotated[String, Option("--name", metavar="NAME", help="The daemon's stable MQTT client id.")],
    "group": Annotated[String, Option(metavar="NAME", help="The shared subscription group to join.")],
    "state_dir": StateDirOption,
    "http": Annotated[
        String, Option(metavar="HOST:PORT", help="Health, metrics and dashboard. [default: 127.0.0.1:8080]")
    ],
}

Command = Callable[..., None]


def add_settings_options(*keys: str) -> Callable[[Command], Command]:
    """Add --config, --set and a flag per key. The command's first parameter gets them as a SettingsSource."""
    flag_options = {key: SETTINGS_OPTIONS[key] for key in keys}
    options = {"config": ConfigOption, **flag_options, "assignments": AssignmentsOption}

    def wrap_command(command: Command) -> Command:
        def run_command(config: Path | None, assignments: list[str] | None, **arguments: Any) -> None:
            flags = {key: arguments.pop(key) for key in keys}
            command(SettingsSource(config, assignments or (), flags), **arguments)

        # Typer reads a command's options from its signature.
        _, *parameters = inspect.signature(command).parameters.values()
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
            for name, option in options.items()
        ]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run_command.__doc__ = command.__doc__
        return run_command

    return wrap_command
