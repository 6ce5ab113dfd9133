"""Tags a sensor's recordings, and writes their entries straight to Redis."""

import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import chain, islice, takewhile
from pathlib import Path
from zoneinfo import ZoneInfo

from sensord.analytics.intervals import merge_intervals
from sensord.audio.decode import split_file
from sensord.domain.entry import Entry
from sensord.domain.entry_details import Interval
from sensord.domain.timezones import DAY_MS
from sensord.ingest.message import Segment, build_segment_entry
from sensord.ingest.metadata import (
    MAX_CLOCK_SKEW_S,
    Metadata,
    TimeAndPosition,
    resolve_time_and_position,
)
from sensord.model.segment_results import measure_segments
from sensord.model.tagger import Tagger
from sensord.publisher.client import format_segment_id
from sensord.settings import Settings
from sensord.store.connection import RedisConnection
from sensord.store.deletion import delete_ranges
from sensord.store.retention import read_site_periods
from sensord.store.writer import Writer
from sensord.util.errors import SegmentRejectedError, SensordError
from sensord.util.ordered_map import map_in_order
from sensord.util.parallel import map_in_parallel

WRITE_BATCH_SIZE = 64
# Workers tag this much of each file ahead, in parallel. The writing thread tags the rest of a longer one.
MAX_BUFFERED_ENTRY_COUNT = 512


@dataclass(frozen=True, slots=True)
class Recording:
    path: Path
    start: datetime | None  # Aware. None if neither the header nor the name has a time.


@dataclass(slots=True)
class FileReport:
    """The outcome of importing one file. A file with `errors` may still be imported in part."""

    recording: Recording
    new_count: int = 0
    duplicate_count: int = 0
    errors: list[str] = field(default_factory=list)


class Importer:
    """Imports recordings of one sensor. Redis skips a segment whose time already has audio."""

    def __init__(self, settings: Settings, sensor_id: str, tagger: Tagger, segment_s: float) -> None:
        self._settings, self._sensor_id, self._tagger, self._segment_s = (
            settings,
            sensor_id,
            tagger,
            segment_s,
        )

    def delete_existing_data(self, recordings: Sequence[Recording]) -> None:
        """Delete the sensor's data for the times of `recordings`, and keep what lies between them.

        The files are decoded first, so that a damaged one deletes nothing that it cannot replace.
        """
        intervals = map_in_parallel(self._list_decodable_intervals, recordings, "Checking")
        with RedisConnection(self._settings) as connection:
            delete_ranges(connection, self._sensor_id, chain.from_iterable(intervals))

    def import_recordings(
        self, recordings: Sequence[Recording], on_progress: Callable[[float], None]
    ) -> Generator[FileReport, None, None]:
        """Yield a report for each file, in time order. `on_progress` gets each batch's seconds."""
        is_cancelled = threading.Event()

        def tag_ahead(recording: Recording) -> tuple[FileReport, Iterator[Entry]]:
            report = FileReport(recording)
            entries = takewhile(
                lambda _: not is_cancelled.is_set(), self._iter_entries(recording, report.errors)
            )
            return report, chain(list(islice(entries, MAX_BUFFERED_ENTRY_COUNT)), entries)

        in_order = sorted(
            recordings, key=lambda recording: recording.start.timestamp() if recording.start else 0
        )
        with (
            RedisConnection(self._settings) as connection,
            Writer(self._settings) as writer,
            closing(map_in_order(tag_ahead, in_order, is_cancelled.set)) as files,
        ):
            writer.write_outcomes([])  # Fail now if Redis is unavailable.
            for report, entries in files:
                while batch := list(islice(entries, WRITE_BATCH_SIZE)):
                    new_count = sum(writer.write_outcomes(batch))
                    self._check_sensor_accepted(connection)
                    report.new_count += new_count
                    report.duplicate_count += len(batch) - new_count
                    on_progress(sum(entry.duration for entry in batch))
                yield report

    def _check_sensor_accepted(self, connection: RedisConnection) -> None:
        """Raise `SensordError` if the writer stored rejections instead of entries, which it counts as new."""
        with connection.use_client() as client:
            if client.zscore(connection.keys.sensors, self._sensor_id) is None:
                raise SensordError(
                    f"nothing was imported, because Redis has max_sensors = {self._settings.max_sensors} "
                    f"sensors: increase it, or list sensor {self._sensor_id!r} in the settings"
                )

    def _list_decodable_intervals(self, recording: Recording) -> list[Interval]:
        intervals = []
        with suppress(SegmentRejectedError, OSError):  # Importing the file reports the error.
            start_s = self._validate_start(recording).timestamp()
            for offset_s, audio in split_file(recording.path, self._segment_s, lambda *_: None):
                end_s = start_s + offset_s + audio.duration_s
                intervals.append((round((start_s + offset_s) * 1000), round(end_s * 1000)))
        return merge_intervals(intervals)

    def _iter_entries(self, recording: Recording, errors: list[str]) -> Iterator[Entry]:
        """Yield the entries of a file, and append the causes of any that are missing to `errors`."""
        received_at = round(time.time() * 1000)

        def resolve_offset(offset_s: float) -> TimeAndPosition:
            # The offset is added in UTC, because the arithmetic of local times ignores changes of DST.
            recorded_at = (start.astimezone(UTC) + timedelta(seconds=offset_s)).astimezone(start.tzinfo)
            metadata = Metadata().model_copy(update={"recorded_at": recorded_at})
            if recorded_at.timestamp() > received_at / 1000 + MAX_CLOCK_SKEW_S:
                raise SegmentRejectedError("clock", f"{recorded_at} is in the future: check --timezone")
            return resolve_time_and_position(metadata, self._sensor_id, received_at, 0, self._settings)

        try:
            start = self._validate_start(recording)
            segments = split_file(
                recording.path,
                self._segment_s,
                lambda offset_s, error: errors.append(f"at {offset_s:g} s: {error}"),
            )
            for offset_s, _, results in measure_segments(
                self._tagger,
                segments,
                lambda offset_s: resolve_offset(offset_s).context,
                extended_levels=self._settings.get_sensor(self._sensor_id).extended_levels,
            ):
                # The identity is random, so that a range can be imported again after it was deleted.
                segment_id, identity = format_segment_id(recording.path, offset_s), os.urandom(16).hex()
                segment = Segment(self._sensor_id, segment_id, identity, Metadata(), b"")
                resolved = replace(resolve_offset(offset_s), flags=("imported",))
                yield build_segment_entry(segment, results, resolved, received_at)
        except (SegmentRejectedError, OSError) as error:
            errors.append(str(error))

    def _validate_start(self, recording: Recording) -> datetime:
        if not recording.start:
            detail = (
                "its header and name have no time: name it like 20260602_023000.wav, or pass --recorded-at"
            )
            raise SegmentRejectedError("no_time", detail)
        if (age_days := (time.time() - recording.start.timestamp()) / 86400) > self._settings.summary_days:
            detail = f"it is {age_days:.0f} days old, and would expire at once: raise summary_days"
            raise SegmentRejectedError("expired", detail)
        return recording.start


def apply_site_retention(settings: Settings) -> Settings:
    """Return settings with the site's retention periods instead of the defaults.

    The longest period that a writer has used applies to every sensor, so a default would lengthen the site's.
    """
    with RedisConnection(settings) as connection:
        periods_ms = read_site_periods(connection)
    days = {name: ms / DAY_MS for name, ms in periods_ms.items() if name not in settings.model_fields_set}
    return settings.model_copy(update=days)


def apply_recorder_timezone(settings: Settings, sensor_id: str, recorder_zone: tzinfo | None) -> Settings:
    """Return settings in which the sensor has a time zone for its summaries, if one is known.

    A recorder's clock is often in UTC or ignores DST, so the settings take precedence over its zone.
    """
    sensor = settings.get_sensor(sensor_id)
    zone = sensor.timezone or settings.timezone or recorder_zone
    if not isinstance(zone, ZoneInfo) or (zone is recorder_zone and zone.key == "UTC"):
        return settings
    sensors = settings.sensors | {sensor_id: sensor.model_copy(update={"timezone": zone})}
    return settings.model_copy(update={"sensors": sensors})
