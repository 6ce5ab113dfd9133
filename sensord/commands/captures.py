"""`sensord captures`"""

import time
from collections import defaultdict
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sensord.capture.clip import CapturedClip
from sensord.capture.directory import CaptureDirectory
from sensord.capture.excerpts import ExcerptStore
from sensord.commands.flags import add_settings_options
from sensord.settings import SettingsSource
from sensord.util.formatting import escape_unprintable


class Action(StrEnum):
    LIST = "list"
    PURGE = "purge"


@add_settings_options("state_dir")
def run_captures(
    source: SettingsSource,
    action: Annotated[Action, typer.Argument()] = Action.LIST,
    sensor: Annotated[str | None, typer.Option(help="Filter by sensor ID.")] = None,
    older_than_days: Annotated[float, typer.Option(min=0, help="Filter by minimum age since capture.")] = 0,
    include_labeled: Annotated[bool, typer.Option("--labelled", help="Also purge labeled clips.")] = False,
    include_excerpts: Annotated[bool, typer.Option("--excerpts", help="Also purge alert excerpts.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Purge labeled clips without confirmation.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per clip.")] = False,
) -> None:
    """List or purge captured clips and alert excerpts. Both are safe while the daemon is running."""
    directory = CaptureDirectory(source.load_settings().captures_dir)
    cutoff = (time.time() - older_than_days * 86_400) * 1000
    clips = [c for c in directory.list_clips() if sensor in (None, c.sensor_id) and c.captured_at <= cutoff]
    excerpt_store = ExcerptStore(directory.path)
    excerpts = [excerpt for excerpt in excerpt_store.list_excerpts(sensor) if excerpt.captured_at <= cutoff]
    if action == Action.PURGE:
        labeled_count = sum(clip.labels is not None for clip in clips)
        if include_labeled and labeled_count and not yes:
            typer.confirm(f"Permanently delete {labeled_count} labeled clips and their labels?", abort=True)
        deleted_clips = directory.purge_clips({clip.name for clip in clips}, include_labeled=include_labeled)
        typer.echo(f"Deleted {len(deleted_clips)} of {len(clips)} clips from {directory.path}.")
        if excerpts and include_excerpts:
            excerpt_store.remove_excerpts(excerpts)
            typer.echo(f"Deleted {len(excerpts)} alert excerpts.")
        elif excerpts:
            typer.echo(f"{len(excerpts)} alert excerpts were kept. Add --excerpts to delete them.")
        if labeled_count and not include_labeled:
            typer.echo("Labeled clips were kept. Add --labelled to delete them.")
    elif as_json:
        for clip in clips:
            typer.echo(clip.model_dump_json())
    elif clips:
        typer.echo(directory.path)
        Console().print(_build_table(directory, clips))
    else:
        typer.echo(f"No matching clips in {directory.path}.")
    if excerpts and action == Action.LIST and not as_json:
        size_mb = sum(map(excerpt_store.get_audio_size, excerpts)) / 1e6
        typer.echo(f"Alert excerpts: {len(excerpts)}, {size_mb:.1f} MB.")


def _build_table(directory: CaptureDirectory, clips: list[CapturedClip]) -> Table:
    clips_by_sensor = defaultdict(list)
    for clip in clips:
        clips_by_sensor[clip.sensor_id].append(clip)
    table = Table("sensor", box=None, pad_edge=False)
    for heading in ("clips", "random", "labelled", "MB", "oldest (UTC)"):
        table.add_column(heading, justify="right")
    for name, group in [*sorted(clips_by_sensor.items()), ("(all)", clips)]:
        table.add_row(
            Text(escape_unprintable(name)),
            str(len(group)),
            str(sum(clip.reason == "random" for clip in group)),
            str(sum(clip.labels is not None for clip in group)),
            f"{sum(map(directory.get_audio_size, group)) / 1e6:.1f}",
            f"{datetime.fromtimestamp(group[0].captured_at / 1000, UTC):%Y-%m-%d %H:%M}",
        )
    return table
