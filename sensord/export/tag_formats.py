"""The output formats of `sensord tag`. Each turns tagged files into lines of text."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from sensord.analytics.events import join_spans
from sensord.domain.entry import group_tags_by_level, rank_tags_by_name, select_present_tags
from sensord.domain.measurement import TagSpan
from sensord.model.segment_results import MeasuredSegment
from sensord.util.formatting import escape_unprintable
from sensord.util.spreadsheet import escape_formula

TagFormat = Literal["table", "json", "csv", "raven", "audacity"]

SEGMENT_FIELDS = ("file", "start", "time", "duration", "model", "flags", "laeq_dbfs", "lamax_dbfs")
RAVEN_COLUMNS = (
    "Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)",
    "Begin Path", "File Offset (s)", "Time", "Tag", "Probability", "LAeq (dBFS)", "LAFmax (dBFS)",
)  # fmt: skip


@dataclass(slots=True)
class TaggedFile:
    path: Path
    start: datetime | None  # The recorder's time, naive if its zone is unknown.
    segments: list[MeasuredSegment] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def duration_s(self) -> float:
        return self.segments[-1].start_s + self.segments[-1].results.duration_s if self.segments else 0

    def format_time(self, offset_s: float, timespec: str = "milliseconds") -> str:
        """Return the clock time of an offset in ISO 8601, or "" if the file has no time."""
        if not self.start:
            return ""
        offset, zone = timedelta(seconds=offset_s), self.start.tzinfo
        time = (self.start.astimezone(UTC) + offset).astimezone(zone) if zone else self.start + offset
        return time.isoformat(timespec=timespec)

    def find_events(self) -> list[TagSpan]:
        """Return the events in order, joined across segments, with times from the start of the file."""
        events = join_spans(span for segment in self.segments for span in _shift_spans(segment))
        return sorted(events, key=lambda event: (event.start, event.tag))


def format_table(files: Iterable[TaggedFile], paths: Sequence[Path], *, has_times: bool) -> Iterator[str]:
    """Yield a header, and a row for each segment with its present tags."""
    name_width, time_width = max(len(escape_unprintable(path)) for path in paths), 27 if has_times else 0
    time_header = "time" if has_times else ""
    tags_header = "tags at or over their thresholds"
    yield f"{'file':{name_width}}  {'start':>8}  {time_header:{time_width}}{'LAeq':>11}  {tags_header}"
    for file in files:
        name = escape_unprintable(file.path).ljust(name_width)
        for start_s, _, results in file.segments:
            tags, levels = results.measurement.tags, results.measurement.levels
            ranked = rank_tags_by_name(tags, select_present_tags(tags, results.thresholds))
            text = ", ".join(f"{tag} {probability:.2f}" for tag, probability in ranked.items()) or "-"
            flags = f"  ({', '.join(results.flags)})" if results.flags else ""
            time = file.format_time(start_s, "seconds").ljust(time_width)
            yield f"{name}  {round(start_s, 1):6g} s  {time}{levels.laeq_dbfs:6.1f} dBFS  {text}{flags}"


def format_json(files: Iterable[TaggedFile]) -> Iterator[str]:
    """Yield an object for each segment, with every tag and the parts of events that lie within it."""
    for file in files:
        for segment in file.segments:
            tags = group_tags_by_level(segment.results.measurement.tags)
            events = [asdict(span) for span in _shift_spans(segment)]
            yield json.dumps({**_get_segment_fields(file, segment), **tags, "events": events})


def format_csv(files: Iterable[TaggedFile], tag_keys: Sequence[str]) -> Iterator[str]:
    """Yield a header, and a row for each segment with every tag."""
    yield _format_csv_row([*SEGMENT_FIELDS, *tag_keys])
    for file in files:
        for segment in file.segments:
            yield _format_csv_row(
                [*_get_segment_fields(file, segment).values(), *segment.results.measurement.tags.values()]
            )


def format_raven(files: Iterable[TaggedFile]) -> Iterator[str]:
    """Yield a selection table. Several files form one sequence, in which begin times are cumulative."""
    yield "\t".join(RAVEN_COLUMNS)
    selection, offset_s = 0, 0.0
    for file in files:
        path = escape_unprintable(file.path.absolute())
        for event in file.find_events():
            selection += 1
            times = f"{offset_s + event.start:.3f}", f"{offset_s + event.end:.3f}"
            bounds = "Spectrogram 1", 1, *times, 0, file.segments[0].sample_rate // 2
            source = path, f"{event.start:.3f}", file.format_time(event.start)
            values = escape_unprintable(event.tag), event.probability, event.laeq_dbfs, event.lamax_dbfs
            yield "\t".join(map(str, (selection, *bounds, *source, *values)))
        offset_s += file.duration_s


def format_audacity(files: Iterable[TaggedFile]) -> Iterator[str]:
    """Yield a label track. Several files are laid end to end."""
    offset_s = 0.0
    for file in files:
        for event in file.find_events():
            label = f"{escape_unprintable(event.tag)} {event.probability:.2f}"
            yield f"{offset_s + event.start:.6f}\t{offset_s + event.end:.6f}\t{label}"
        offset_s += file.duration_s


def _shift_spans(segment: MeasuredSegment) -> Iterator[TagSpan]:
    for span in segment.results.measurement.spans:
        yield replace(
            span, start=round(segment.start_s + span.start, 3), end=round(segment.start_s + span.end, 3)
        )


def _get_segment_fields(file: TaggedFile, segment: MeasuredSegment) -> dict[str, object]:
    results, levels = segment.results, segment.results.measurement.levels
    time = file.format_time(segment.start_s) or None
    values = (
        str(file.path), segment.start_s, time, round(results.duration_s, 3),
        results.model, ",".join(results.flags), levels.laeq_dbfs, levels.lamax_dbfs,
    )  # fmt: skip
    return dict(zip(SEGMENT_FIELDS, values, strict=True))


def _format_csv_row(cells: Iterable[object]) -> str:
    text = io.StringIO()
    escaped = (
        escape_formula(cell.encode(errors="replace").decode()) if isinstance(cell, str) else cell
        for cell in cells
    )
    csv.writer(text).writerow(escaped)
    return text.getvalue().removesuffix("\r\n")
