"""`sensord export`: entries, summaries, daily levels, events or alerts as CSV."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from sensord.analytics.sums import encode_conditions
from sensord.commands.flags import add_settings_options
from sensord.commands.time_range import FromOption, ToOption, parse_time_range
from sensord.export import tables
from sensord.export.archive import PARTIAL_SUFFIX, archive_days
from sensord.export.csv_file import write_csv
from sensord.settings import SettingsSource
from sensord.store.daily import Periods
from sensord.store.reader import Reader
from sensord.store.retention import resolve_retention
from sensord.util.errors import SensordError
from sensord.util.formatting import format_count

TABLES_BY_INTERVAL = {"15min": "quarters", "1h": "hourly", "1d": "daily"}
# The tables that each option applies to, and how to select them.
OPTION_TABLES = {
    "--total": ({"hourly", "daily"}, "--hourly or --daily"),
    "--tag": ({"events"}, "--events"),
    "--exclude": ({"quarters", "hourly", "daily", "events"}, "--interval, --hourly, --daily or --events"),
}


@add_settings_options("redis_url")
def run_export(
    source: SettingsSource,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Output CSV. NAME.gz is compressed; - is standard output.")
    ] = None,
    hourly: Annotated[bool, Option("--hourly", help="Export hourly summaries.")] = False,
    daily: Annotated[bool, Option("--daily", help="Export Lday, Levening, Lnight and Lden.")] = False,
    interval: Annotated[str | None, Option(metavar="15min|1h|1d", help="Export levels per interval.")] = None,
    events: Annotated[bool, Option("--events", help="Export events.")] = False,
    alerts: Annotated[bool, Option("--alerts", help="Export alerts.")] = False,
    total: Annotated[bool, Option("--total", help="One row per sensor for the whole range.")] = False,
    sensor: Annotated[list[str] | None, Option(metavar="ID", help="Only this sensor. Repeatable.")] = None,
    tag: Annotated[str | None, Option(metavar="KEY", help="Only this tag's events.")] = None,
    start: FromOption = None,
    end: ToOption = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="wind,rain,clipped", help="Leave out audio with these conditions.")
    ] = None,
    local_time: Annotated[bool, Option("--local-time", help="Add a local_time column.")] = False,
    archive: Annotated[
        Path | None, Option(metavar="DIR", help="Write one file per completed day that is not yet in DIR.")
    ] = None,
) -> None:
    """Export entries, levels, events or alerts as CSV. A time with no offset is sensor-local."""
    flags = {"hourly": hourly, "daily": daily, "events": events, "alerts": alerts}
    kind = _select_table(flags, interval, {"--total": total, "--tag": tag, "--exclude": exclude})
    if archive and (kind != "entries" or any((out, sensor, start, end, local_time))):
        raise SensordError("--archive exports all entries, and takes no --out, filter or format option")
    bounds, conditions = (
        parse_time_range(start, end),
        [name for text in exclude or () for name in text.split(",")],
    )
    encode_conditions(conditions)
    settings = source.load_settings()
    with Reader(settings) as reader:
        if archive:
            retention_ms = resolve_retention(reader.connection, settings, 0).entry_ms
            for path, row_count in archive_days(reader, archive, retention_ms):
                _print_row_count(path, row_count)
            return
        if out is None:
            raise SensordError("specify --out FILE, --out - for standard output, or --archive DIR")
        known_ids = reader.list_sensor_ids()
        if alerts:  # A daemon's alert has no sensor id, and a configured sensor may have sent nothing.
            known_ids = sorted({"", *known_ids, *settings.sensors})
        if unknown_ids := sorted(set(sensor or ()) - set(known_ids)):
            raise SensordError(f"Redis has no sensor {unknown_ids[0]!r}: see `sensord status`")
        selection = tables.Selection(sensor or known_ids, *bounds, conditions)
        match kind:
            case "quarters":
                table = tables.build_quarter_table(reader, selection)
            case "hourly":
                table = tables.build_hourly_table(reader, selection, as_total=total)
            case "daily":
                periods = Periods(*settings.periods.start_hours)
                table = tables.build_daily_table(reader, selection, periods, as_total=total)
            case "events":
                table = tables.build_event_table(reader, selection, tag, with_local_time=local_time)
            case "alerts":
                table = tables.build_alert_table(reader, selection, with_local_time=local_time)
            case _:
                table = tables.build_entry_table(reader, selection, with_local_time=local_time)
        _print_row_count(out, write_csv(table, out))


def _select_table(flags: dict[str, bool], interval: str | None, options: dict[str, object]) -> str:
    """Return the name of the selected table, after checking that `options` apply to it."""
    if interval not in (None, *TABLES_BY_INTERVAL):
        raise SensordError(f"--interval must be one of {', '.join(TABLES_BY_INTERVAL)}, not {interval!r}")
    selected = {f"--{name}": name for name, is_set in flags.items() if is_set}
    selected |= {"--interval": TABLES_BY_INTERVAL[interval]} if interval else {}
    if len(set(selected.values())) > 1:
        raise SensordError("specify {} or {}, not both".format(*selected))
    kind = next(iter(selected.values()), "entries")
    for option, (kinds, selectors) in OPTION_TABLES.items():
        if options[option] and kind not in kinds:
            raise SensordError(f"{option} requires {selectors}")
    return kind


def _print_row_count(path: Path, row_count: int) -> None:
    note = ": the day is older than entry_days, so entries may have expired" * path.name.endswith(
        PARTIAL_SUFFIX
    )
    typer.echo(f"Wrote {format_count(row_count, 'row')} to {path}{note}", err=True)
