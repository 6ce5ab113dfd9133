"""The command line. A command's module is imported only when it runs, so `--help` is fast."""

from collections.abc import Mapping
from importlib import import_module
from keyword import iskeyword
from typing import Any

import typer
from typer.core import TyperGroup

from sensord.util.errors import SensordError


def create_lazy_app(
    package: str, summary: str, commands: Mapping[str, str], extra: str | None = None
) -> typer.Typer:
    """Return an app whose command NAME calls `run_NAME` in the module `package`.NAME.

    `commands` maps names to help lines. `extra` names the optional dependency group that they require.
    """

    class LazyGroup(TyperGroup):
        def resolve_command(self, ctx: Any, args: list[str]) -> Any:
            if (name := args[0]) in commands:
                command_app = typer.Typer(add_completion=False, rich_markup_mode=None)
                command_app.command(name)(_import_command(package, name))
                self.commands[name] = typer.main.get_command(command_app)
            return super().resolve_command(ctx, args)

        def invoke(self, ctx: Any) -> Any:
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise  # For example after `| head`. Typer exits without a message.
            except (SensordError, OSError) as error:
                typer.echo(f"Error: {error}", err=True)
                raise typer.Exit(1) from None
            except ModuleNotFoundError as error:
                if extra is None:
                    raise
                typer.echo(f"Error: {error.name} is missing: install sensord's `{extra}` extra", err=True)
                raise typer.Exit(1) from None

    app = typer.Typer(
        cls=LazyGroup,
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )

    @app.callback()
    def parse_options(
        _: bool = typer.Option(False, "--version", callback=_print_version, help="Show the version."),
    ) -> None: ...

    for name, help_text in commands.items():
        app.command(name, help=help_text)(lambda: None)
    return app


def _import_command(package: str, name: str) -> Any:
    """Return the command's function. The module of a name that is a Python keyword ends in an underscore."""
    identifier = name.replace("-", "_")
    module = import_module(f"{package}.{identifier}{'_' if iskeyword(identifier) else ''}")
    return getattr(module, "run_daemon" if name == "run" else f"run_{identifier}")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(import_module("importlib.metadata").version("sensord"))
        raise typer.Exit


app = create_lazy_app(
    "sensord.commands",
    "Tag urban sound from a sensor network.",
    {
        "demo": "Run the servers, the daemon and simulated sensors locally.",
        "tag": "Tag audio files and directories, without a broker or Redis.",
        "run": "Run the daemon: audio in from MQTT, tags out to Redis.",
        "publish": "Publish files or a live stream as a sensor.",
        "import": "Tag recordings, and store them in Redis at their own times.",
        "status": "Show each sensor's last segment, lag, gaps and flags.",
        "doctor": "Check the settings, model, device, broker and Redis.",
        "export": "Write entries, levels, events or alerts as CSV.",
        "report": "Write a printable noise report for one sensor.",
        "delete": "Delete a sensor or a time range from Redis.",
        "retention": "Show or shorten how long Redis keeps results.",
        "model": "Print a model's id, tags, thresholds, scores and license.",
        "calibrate": "Derive a sensor's calibration_db from a calibrator's tone.",
        "captures": "List or purge the clips captured for labeling.",
        "drain": "Remove a daemon from its group without losing messages.",
    },
)
