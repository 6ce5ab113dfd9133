"""Renders a report as HTML, with inline CSS and SVG and no script."""

import math
from collections.abc import Collection
from datetime import tzinfo
from functools import cache, partial
from importlib.metadata import version

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sensord.domain.alert import format_exact_duration, format_quantity_name
from sensord.domain.timezones import HOUR_MS, to_local_time
from sensord.export.report import chart
from sensord.export.report.content import MAX_TABLE_ROW_COUNT, Report, build_report
from sensord.export.report.scope import Scope
from sensord.export.report.sources import list_installed_models
from sensord.settings import Settings
from sensord.settings.fleet import SensorSettings
from sensord.store.reader import Reader
from sensord.util.formatting import format_count

MISSING = "\N{EN DASH}"


def render_report(
    reader: Reader,
    settings: Settings,
    sensor_id: str,
    start_ms: int,
    end_ms: int,
    *,
    exclude: Collection[str] = (),
) -> str:
    """Return the report for [start_ms, end_ms). `exclude` omits the time with "wind", "rain" or "clipped"."""
    report = build_report(reader, settings, sensor_id, start_ms, end_ms, exclude)
    scope, sensor = report.scope, settings.get_sensor(sensor_id)
    return (
        _create_environment()
        .get_template("report.html")
        .render(
            vars(report),
            sensor_name=sensor.label or sensor_id,
            installations=_list_installations(sensor, scope),
            latest_entry=reader.latest(sensor_id),
            reference_models=list_installed_models(settings)[:1] if report.summary.simulated else [],
            named_tags=_list_named_tags(report),
            event_days=settings.event_days,
            period_hours=settings.periods.start_hours,
            max_row_count=MAX_TABLE_ROW_COUNT,
            version=version("sensord"),
            format_time=partial(_format_time, scope.zone),
            format_span=partial(_format_span, scope.zone),
        )
    )


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
    )
    environment.filters |= {
        "level": _format_level,
        "percent": _format_percent,
        "duration": lambda seconds: MISSING if seconds is None else format_exact_duration(seconds),
        "source": lambda tag: tag.partition(".")[2].replace("-", " "),
        "count": format_count,
        "css_string": _format_css_string,
    }
    environment.globals |= {"layout": chart, "format_quantity_name": format_quantity_name}
    return environment


def _list_named_tags(report: Report) -> list[str]:
    """Return the tags on which the report's statements depend."""
    tags = [share.tag for share in report.source_shares]
    tags += [tag for event, other_tags in report.loudest_events for tag in (event.tag, *other_tags)]
    tags += [f"coarse.{name}" for name in ("wind", "rain") if name in report.scope.exclude]
    return list(dict.fromkeys(tags))


def _list_installations(sensor: SensorSettings, scope: Scope) -> list[tuple[int, SensorSettings]]:
    """Return the position and calibration at the start of the range and after each change within it."""
    changes = (change.get_start_ms(scope.zone) for change in sensor.changes)
    times = sorted({scope.start, *(time_ms for time_ms in changes if scope.start < time_ms < scope.end)})
    return [(time_ms, sensor.apply_changes(time_ms, scope.zone)) for time_ms in times]


def _format_time(zone: tzinfo, time_ms: int, *, year: bool = False, seconds: bool = False) -> str:
    local = to_local_time(time_ms, zone)
    is_ambiguous = local.utcoffset() != local.replace(fold=1 - local.fold).utcoffset()
    text = (
        f"{local:%a} {local.day} {local:%b}{f' {local.year}' * year}, {local:%H:%M}{f':{local:%S}' * seconds}"
    )
    return f"{text} {local:%Z}" if is_ambiguous else text


def _format_span(zone: tzinfo, start_ms: int, end_ms: int) -> str:
    """Return "Fri 5 Jun, 23:15 to 01:30". The end has a date only if it is over 12 hours later."""
    end = _format_time(zone, end_ms)
    is_short = end_ms - start_ms <= 12 * HOUR_MS
    return f"{_format_time(zone, start_ms)} to {end.partition(', ')[2] if is_short else end}"


def _format_level(level: float | None) -> str:
    return MISSING if level is None else f"{level:.1f}".replace("-", "\N{MINUS SIGN}")


def _format_percent(ratio: float | None) -> str:
    """Never round to 0% or 100%, which would claim none or all."""
    if ratio is None:
        return MISSING
    if 0 < ratio < 0.01:
        return "<1%"
    return f"{math.floor(1000 * ratio) / 10:g}%" if 0.99 < ratio < 1 else f"{min(ratio, 1):.0%}"


def _format_css_string(text: str) -> Markup:
    return Markup('"{}"').format("".join(f"\\{ord(character):06x}" for character in text))
