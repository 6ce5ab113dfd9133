"""`sensord tag`: tag audio files without a broker or Redis."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from sensord.audio.decode import MAX_SECONDS, MIN_REMAINDER_S, split_file
from sensord.audio.recorder_time import read_recorder_times
from sensord.commands.recording_options import TimezoneOption, parse_timezone_option
from sensord.export import tag_formats
from sensord.export.tag_formats import TagFormat, TaggedFile
from sensord.model.runtime import Device
from sensord.model.segment_results import measure_segments
from sensord.model.tagger import Tagger
from sensord.util.cpu import configure_worker_process
from sensord.util.errors import SegmentRejectedError
from sensord.util.files import find_audio_files
from sensord.util.formatting import escape_unprintable
from sensord.util.ordered_map import map_in_order


def run_tag(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE_OR_DIR...", show_default=False)],
    model: Annotated[Path | None, Option(help="A model.zip. Default: the starter model.")] = None,
    device: Annotated[Device, Option(help="The inference device.")] = "auto",
    seconds: Annotated[
        float | None,
        Option(
            min=MIN_REMAINDER_S,
            max=MAX_SECONDS,
            help="Segment duration. Default: 10, or a file of up to 120 s.",
        ),
    ] = None,
    output_format: Annotated[TagFormat, Option("--format", help="raven and audacity list events.")] = "table",
    as_json: Annotated[bool, Option("--json", help="The same as --format json.")] = False,
    timezone: TimezoneOption = None,
) -> None:
    """Tag audio files and directories. A file over 120 s gives one result per 10 s."""
    zone, files, tagger = parse_timezone_option(timezone), find_audio_files(paths), Tagger.load(model, device)
    times, is_cancelled, failed_paths = read_recorder_times(files, lambda: zone), threading.Event(), []
    configure_worker_process()

    def tag_file(file: TaggedFile) -> TaggedFile:
        segments = split_file(
            file.path, seconds, lambda start_s, error: file.errors.append(f"at {start_s:g} s: {error}")
        )
        try:
            file.segments.extend(
                measure_segments(tagger, takewhile(lambda _: not is_cancelled.is_set(), segments))
            )
        except (SegmentRejectedError, OSError) as error:
            file.errors.append(str(error))
        return file

    def report_errors(tagged_files: Iterable[TaggedFile]) -> Iterator[TaggedFile]:
        for file in tagged_files:
            yield file
            for error in file.errors:
                typer.echo(f"Error: {escape_unprintable(file.path)}: {error}", err=True)
                failed_paths.append(file.path)

    with closing(map_in_order(tag_file, map(TaggedFile, files, times), is_cancelled.set)) as results:
        tagged = report_errors(results)
        lines_by_format = {
            "table": tag_formats.format_table(tagged, files, has_times=any(times)),
            "json": tag_formats.format_json(tagged),
            "csv": tag_formats.format_csv(tagged, tagger.keys),
            "raven": tag_formats.format_raven(tagged),
            "audacity": tag_formats.format_audacity(tagged),
        }
        for line in lines_by_format["json" if as_json else output_format]:
            typer.echo(line)
    raise typer.Exit(1 if failed_paths else 0)
