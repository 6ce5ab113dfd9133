"""`sensord import`: file recordings in Redis at their own times."""

from contextlib import closing
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from typer import Option

from sensord.audio.decode import MAX_SECONDS, MIN_REMAINDER_S, SEGMENT_S
from sensord.audio.recorder_time import read_recorder_times
from sensord.commands.flags import add_settings_options
from sensord.commands.recording_options import TimezoneOption, parse_start_time, parse_timezone_option
from sensord.importer.importer import Importer, Recording, apply_recorder_timezone, apply_site_retention
from sensord.ingest.metadata import MAX_ID_LENGTH
from sensord.model.tagger import Tagger
from sensord.settings import SettingsSource
from sensord.util.cpu import configure_worker_process
from sensord.util.errors import SensordError
from sensord.util.files import find_audio_files
from sensord.util.formatting import escape_unprintable, format_count, format_duration


@add_settings_options("redis_url", "model", "device")
def run_import(
    source: SettingsSource,
    paths: Annotated[list[Path], typer.Argument(metavar="FILE_OR_DIR...", show_default=False)],
    sensor: Annotated[str, Option(metavar="ID", help="The sensor that made the recordings.")],
    timezone: TimezoneOption = None,
    replace: Annotated[
        bool, Option("--replace", help="First delete the data at the recordings' times.")
    ] = False,
    recorded_at: Annotated[str | None, Option(metavar="TIME", help="The start of a single file.")] = None,
    seconds: Annotated[
        float, Option(min=MIN_REMAINDER_S, max=MAX_SECONDS, help="Segment duration.")
    ] = SEGMENT_S,
) -> None:
    """Tag recordings, such as an SD card's, and store them at the times in their headers or names."""
    if not 0 < len(sensor) <= MAX_ID_LENGTH:
        raise SensordError(f"--sensor must have 1 to {MAX_ID_LENGTH} characters")
    zone, files = parse_timezone_option(timezone), find_audio_files(paths, natural_sort=True)
    settings = apply_recorder_timezone(apply_site_retention(source.load_settings()), sensor, zone)

    def get_zone() -> tzinfo:
        # The host's zone is not a default: on a server it is UTC, which would shift every recording.
        if recorder_zone := zone or settings.get_sensor(sensor).timezone:
            return recorder_zone
        raise SensordError(
            "the recordings' times have no UTC offset: pass --timezone, such as Europe/Oslo or UTC"
        )

    if recorded_at is None:
        recordings = list(map(Recording, files, read_recorder_times(files, get_zone)))
    elif len(files) == 1:
        recordings = [
            Recording(files[0], datetime.fromtimestamp(parse_start_time(recorded_at, get_zone), UTC))
        ]
    else:
        raise SensordError(f"--recorded-at applies to a single file, and the paths contain {len(files)}")
    importer = Importer(settings, sensor, Tagger.load(settings.find_custom_model(), settings.device), seconds)
    configure_worker_process()
    if replace:
        importer.delete_existing_data(recordings)
    _import_with_progress(importer, recordings)


def _import_with_progress(importer: Importer, recordings: list[Recording]) -> None:
    console, new_count, duplicate_count, failure_count = Console(stderr=True), 0, 0, 0
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("files, {task.fields[audio]}")
    starts, audio_s = [], 0.0
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Importing", total=len(recordings), audio="")

        def add_audio(duration_s: float) -> None:
            nonlocal audio_s
            audio_s += duration_s
            progress.update(task, audio=f"{format_duration(audio_s)} of audio")

        with closing(importer.import_recordings(recordings, add_audio)) as reports:
            for report in reports:
                for error in report.errors:
                    console.out(
                        f"Error: {escape_unprintable(report.recording.path)}: {error}", highlight=False
                    )
                new_count += report.new_count
                duplicate_count += report.duplicate_count
                failure_count += bool(report.errors)
                if report.recording.start and report.new_count:
                    starts.append(report.recording.start)
                progress.advance(task)
    span = (
        f", from files that start between {min(starts):%F %T %z} and {max(starts):%F %T %z}" if starts else ""
    )
    typer.echo(f"Imported {format_count(new_count, 'segment')}{span}.")
    if duplicate_count:
        typer.echo(
            f"Skipped {format_count(duplicate_count, 'segment')} already stored; --replace redoes them."
        )
    if failure_count:
        raise SensordError(f"{failure_count} of {len(recordings)} files could not be imported in full")
