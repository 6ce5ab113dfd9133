"""`sensord doctor`"""

from collections import Counter
from typing import Annotated

import typer

from sensord.commands.flags import SETTINGS_OPTIONS, add_settings_options
from sensord.doctor.checks import run_checks
from sensord.settings import SettingsSource

SEVERITY_COLORS = {"ok": "green", "warn": "yellow", "fail": "red"}


@add_settings_options(*SETTINGS_OPTIONS)
def run_doctor(
    source: SettingsSource,
    listen: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Also inspect copies of live messages.")
    ] = 0,
) -> None:
    """Check the settings, model, device, broker and Redis, and suggest a fix for each problem.

    Pass the daemon's flags. The exit code is 1 if a check fails, and 0 if there are only warnings.
    """
    counts = Counter[str]()
    for check_name, finding in run_checks(source.load_settings(), listen):
        counts[finding.severity] += 1
        severity = typer.style(f"{finding.severity:5}", SEVERITY_COLORS[finding.severity])
        typer.echo(f"{severity} {check_name:9} {finding.message}")
        if finding.remedy:
            typer.echo(f"{'':16}-> {finding.remedy}")
    typer.echo(f"\nFailures: {counts['fail']}. Warnings: {counts['warn']}.")
    raise typer.Exit(int(counts["fail"] > 0))
