"""`sensord report`: one sensor's levels, exceedances and estimated sources as an HTML file."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from sensord.commands.flags import add_settings_options
from sensord.commands.time_range import parse_time_range
from sensord.export.report import render_report
from sensord.settings import SettingsSource
from sensord.store.reader import Reader
from sensord.util.files import write_atomically


@add_settings_options("redis_url", "model")
def run_report(
    source: SettingsSource,
    sensor: Annotated[str, Option(metavar="ID", help="The sensor.")],
    start: Annotated[str, Option("--from", metavar="TIME", help="The start, such as 2026-05-17T22:00.")],
    end: Annotated[str, Option("--to", metavar="TIME", help="The end. A date includes its whole day.")],
    out: Annotated[Path, Option(metavar="FILE", help="Output HTML. - is standard output.")] = Path(
        "report.html"
    ),
    exclude: Annotated[
        list[str] | None,
        Option(metavar="wind,rain,clipped", help="Leave out the time with these conditions."),
    ] = None,
) -> None:
    """Write a printable noise report for one sensor. A time with no offset is sensor-local."""
    bounds, settings = parse_time_range(start, end), source.load_settings()
    conditions = list(dict.fromkeys(name for text in exclude or () for name in text.split(",")))
    with Reader(settings) as reader:
        start_ms, end_ms = map(reader.get_clocks([sensor])[sensor].to_unix_ms, filter(None, bounds))
        content = render_report(reader, settings, sensor, start_ms, end_ms, exclude=conditions).encode()
    if out == Path("-"):
        sys.stdout.buffer.write(content)
        return
    with write_atomically(out) as temporary_path:
        temporary_path.write_bytes(content)
    typer.echo(f"Wrote {out}", err=True)
