"""`sensord calibrate`: derive a sensor's calibration_db from a recording of a calibrator."""

from pathlib import Path
from typing import Annotated

import typer

from sensord.audio.calibration import find_calibration_tone
from sensord.audio.decode import decode


def run_calibrate(
    recording: Annotated[Path, typer.Argument(help="3 to 120 s, recorded at the sensor's usual gain.")],
    level_db: Annotated[float, typer.Option(min=60, max=140, help="The calibrator's level in dB SPL.")] = 94,
) -> None:
    """Print the `calibration_db` line for the sensor's table in the settings file."""
    tone = find_calibration_tone(decode(recording.read_bytes()))
    typer.echo(
        f"# {level_db:g} dB SPL at {tone.frequency_hz:.0f} Hz was recorded at {tone.level_dbfs:.2f} dBFS"
    )
    typer.echo(f"calibration_db = {level_db - tone.level_dbfs:.2f}")
