"""Entries, summaries, daily levels, events and alerts as tables whose rows are streamed from Redis."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta

from sensord.analytics.daily import DailyLevels, compute_range_levels
from sensord.analytics.summary import HourlySummary
from sensord.domain.alert import ALERT_FIELDS
from sensord.domain.entry import ENTRY_FIELDS, EXTENDED_FIELDS
from sensord.domain.event import EVENT_FIELDS
from sensord.domain.measurement import THIRD_OCTAVE_CENTERS_HZ
from sensord.domain.timezones import DAY_MS, get_fixed_zone, to_local_time
from sensord.export.csv_file import Row, Table
from sensord.store.clock import SensorClock
from sensord.store.daily import Periods
from sensord.store.reader import Reader
from sensord.store.streams import parse_stream_id
from sensord.util.errors import SensordError

# Each of these columns contains the attribute of that name of the Reader's result.
CONDITION_COLUMNS = ("wind_s", "rain_s", "clipped_s", "excluded_s")
SUMMARY_COLUMNS = (
    *("segments", "covered_s", "silent_s", "calibrated_s", "laeq", "lamax", "l10", "l90"),
    *("laeq_dbfs", "lamax_dbfs", "l10_dbfs", "l90_dbfs", "models", "simulated"),
    *("l50", "l50_dbfs", "percentile_method", "dropout_s", *CONDITION_COLUMNS),
)
C_WEIGHTED_COLUMNS = ("lceq", "lcpeak", "lceq_dbfs", "lcpeak_dbfs")
TAG_COLUMNS = ("present_s", "laeq", "laeq_dbfs")
TAG_EVENT_COLUMNS = ("event_s", "event_laeq", "event_laeq_dbfs")
QUARTER_COLUMNS = (
    "covered_s",
    "calibrated_s",
    "laeq",
    "lamax",
    "laeq_dbfs",
    "lamax_dbfs",
    *CONDITION_COLUMNS,
)
DAILY_COLUMNS = (
    *("date", "calibrated", "lday", "levening", "lnight", "lden"),
    *("coverage", "day_coverage", "evening_coverage", "night_coverage", "start", "end", "excluded_s"),
)
BAND_COLUMNS = tuple(f"lzeq_{center_hz:g}hz".replace(".", "_") for center_hz in THIRD_OCTAVE_CENTERS_HZ)
BAND_DBFS_COLUMNS = tuple(f"{column}_dbfs" for column in BAND_COLUMNS)


@dataclass(frozen=True)
class Selection:
    """Sensors, a range of recording time and the conditions to exclude. A naive datetime is sensor-local."""

    sensor_ids: Sequence[str]
    start: datetime | None = None
    end: datetime | None = None
    exclude: Collection[str] = ()

    def iter_sensor_ranges(self, reader: Reader) -> Iterator[tuple[str, SensorClock, int | None, int | None]]:
        """Yield each sensor's id and clock, and the start and end in Unix milliseconds."""
        clocks = reader.get_clocks(self.sensor_ids)
        for sensor_id in list(clocks):
            clock = clocks.pop(sensor_id)
            start, end = (clock.to_unix_ms(bound) if bound else None for bound in (self.start, self.end))
            yield sensor_id, clock, start, end


def build_entry_table(reader: Reader, selection: Selection, *, with_local_time: bool = False) -> Table:
    """Return each sensor's entries, in the order of writing."""
    # Entries written after the export starts are excluded: their fields might have no columns.
    started_at_ms = reader.connection.get_time_ms()

    def iter_rows() -> Iterator[Row]:
        for sensor_id, clock, start, end in selection.iter_sensor_ranges(reader):
            for stream_id, row in reader.iter_rows(sensor_id, start, end):
                if parse_stream_id(stream_id)[0] > started_at_ms:
                    break
                if with_local_time:
                    row["local_time"] = _format_time(clock.to_local_time(int(row["recorded_at"])))
                yield row

    optional_columns = list_optional_entry_columns(reader, selection.sensor_ids)
    return Table([*ENTRY_FIELDS, *["local_time"] * with_local_time, *optional_columns], iter_rows())


def list_optional_entry_columns(reader: Reader, sensor_ids: Sequence[str]) -> list[str]:
    """Return the columns that follow ENTRY_FIELDS: the tags, and the extended levels if there are any."""
    return [*_list_tags(reader), *(EXTENDED_FIELDS if reader.has_extended_levels(sensor_ids) else ())]


def build_hourly_table(reader: Reader, selection: Selection, *, as_total: bool = False) -> Table:
    """Return each sensor's hours, or one row for all of them."""
    tags, is_extended = _list_tags(reader), reader.has_extended_levels(selection.sensor_ids)

    def iter_rows() -> Iterator[Row]:
        for sensor_id, _, start, end in selection.iter_sensor_ranges(reader):
            if not as_total:
                yield from map(
                    format_summary, reader.hourly(sensor_id, start, end, exclude=selection.exclude)
                )
            elif summary := reader.summarize_range(sensor_id, start, end, exclude=selection.exclude):
                yield format_summary(summary)

    def format_summary(summary: HourlySummary) -> Row:
        row = _select_attributes(summary, ("sensor_id", "start", *SUMMARY_COLUMNS))
        row |= {"models": ",".join(summary.models), "simulated": int(summary.simulated)}
        row["local_time"] = _format_time(to_local_time(summary.start, get_fixed_zone(summary.utc_offset_s)))
        for tag in tags:
            if presence := summary.tags.get(tag):
                row |= {f"{tag}.{name}": getattr(presence, name) for name in TAG_COLUMNS + TAG_EVENT_COLUMNS}
            elif summary.assessed_s.get(tag):
                row[f"{tag}.present_s"] = row[f"{tag}.event_s"] = 0.0
        if is_extended:
            row |= _select_attributes(summary, C_WEIGHTED_COLUMNS)
            row |= zip(BAND_COLUMNS, summary.third_octaves, strict=False)
            row |= zip(BAND_DBFS_COLUMNS, summary.third_octaves_dbfs, strict=False)
        return row

    columns = ["sensor_id", "start", "local_time", *SUMMARY_COLUMNS]
    columns += [
        f"{tag}.{name}" for names in (TAG_COLUMNS, TAG_EVENT_COLUMNS) for tag in tags for name in names
    ]
    return Table(
        columns + [*C_WEIGHTED_COLUMNS, *BAND_COLUMNS, *BAND_DBFS_COLUMNS] * is_extended, iter_rows()
    )


def build_quarter_table(reader: Reader, selection: Selection) -> Table:
    """Return each sensor's quarter hours that have sound."""

    def iter_rows() -> Iterator[Row]:
        for sensor_id, _, start, end in selection.iter_sensor_ranges(reader):
            quarters = reader.read_quarters(sensor_id, start, end, exclude=selection.exclude)
            offsets_ms = dict(zip(quarters.start.tolist(), quarters.utc_offset_ms.tolist(), strict=True))
            for point in quarters.list_points():
                local_time = to_local_time(point.time, get_fixed_zone(offsets_ms[point.time] // 1000))
                row = {"sensor_id": sensor_id, "start": point.time, "local_time": _format_time(local_time)}
                yield row | _select_attributes(point, QUARTER_COLUMNS) | {"simulated": int(point.simulated)}

    return Table(["sensor_id", "start", "local_time", *QUARTER_COLUMNS, "simulated"], iter_rows())


def build_daily_table(
    reader: Reader, selection: Selection, periods: Periods, *, as_total: bool = False
) -> Table:
    """Return each sensor's days that start in the range, each with its whole night, or one row for all."""

    def list_days(
        sensor_id: str, clock: SensorClock, start: int | None, end: int | None
    ) -> list[DailyLevels]:
        hours = reader.ledger(
            sensor_id, start and start - DAY_MS, end and end + 2 * DAY_MS, exclude=selection.exclude
        )
        days = [
            day
            for day in hours.compute_daily_levels(periods)
            if (start is None or start <= day.start) and (end is None or day.start < end)
        ]
        if not (as_total and days):
            return days
        # The range's days without data count as missing, unless they are in the future.
        first = days[0].date if start is None else _get_day(clock, start - 1, periods) + timedelta(days=1)
        last = (
            days[-1].date
            if end is None
            else _get_day(clock, min(end - 1, reader.connection.get_time_ms()), periods)
        )
        total = compute_range_levels(hours.list_hour_levels(), first, last, periods)
        return [total] if total else []

    def iter_rows() -> Iterator[Row]:
        for sensor_id, clock, start, end in selection.iter_sensor_ranges(reader):
            for day in list_days(sensor_id, clock, start, end):
                zone = clock.get_zone(day.start, day.utc_offset_s)
                row = _select_attributes(day, DAILY_COLUMNS)
                yield row | {"sensor_id": sensor_id, "timezone": zone, "calibrated": int(day.calibrated)}

    return Table(["sensor_id", "timezone", *DAILY_COLUMNS], iter_rows())


def build_event_table(
    reader: Reader, selection: Selection, tag: str | None = None, *, with_local_time: bool = False
) -> Table:
    """Return each sensor's events that start in the range."""
    if tag is not None and tag not in (tags := _list_tags(reader)):
        raise SensordError(f"no stored model has the tag {tag!r}: expected one of {', '.join(tags)}")

    def iter_rows() -> Iterator[Row]:
        for sensor_id, clock, start, end in selection.iter_sensor_ranges(reader):
            for event in reader.events(sensor_id, start, end, tag, exclude=selection.exclude):
                row = event.to_json_object()
                if with_local_time:
                    row["local_time"] = _format_time(clock.to_local_time(event.started_at))
                yield row

    return Table([*EVENT_FIELDS, *["local_time"] * with_local_time], iter_rows())


def build_alert_table(reader: Reader, selection: Selection, *, with_local_time: bool = False) -> Table:
    """Return the latest state of each sensor's alerts that started in the range."""

    def iter_rows() -> Iterator[Row]:
        for sensor_id, clock, start, end in selection.iter_sensor_ranges(reader):
            for alert in reader.episodes(sensor_id, start, end, newest_first=False):
                row = _select_attributes(alert, ALERT_FIELDS) | {"late": int(alert.late)}
                if with_local_time:
                    row["local_time"] = _format_time(clock.to_local_time(alert.started_at))
                yield row

    return Table([*ALERT_FIELDS, *["local_time"] * with_local_time], iter_rows())


def _list_tags(reader: Reader) -> list[str]:
    """Return the tags of every stored model, coarse tags first."""
    thresholds = reader.get_thresholds()
    tags = dict.fromkeys(tag for model in sorted(thresholds) for tag in thresholds[model])
    return sorted(tags, key=lambda tag: tag.partition(".")[0])


def _get_day(clock: SensorClock, time_ms: int, periods: Periods) -> date:
    """Return the date of the day, with its night, that contains a time."""
    return (clock.to_local_time(time_ms) - timedelta(hours=periods.day)).date()


def _select_attributes(source: object, names: Sequence[str]) -> dict[str, object]:
    return {name: getattr(source, name) for name in names}


def _format_time(local_time: datetime) -> str:
    return local_time.isoformat(timespec="seconds")
