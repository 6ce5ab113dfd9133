"""`sensord status`: each sensor's health, read from Redis."""

import json
import time
from typing import Annotated, Any

import typer
from rich.cells import cell_len

from sensord.analytics.health import SensorHealth
from sensord.commands.flags import add_settings_options
from sensord.settings import SettingsSource
from sensord.store.daemons import read_daemon_statuses
from sensord.store.reader import Reader
from sensord.util.formatting import escape_unprintable, format_duration

OK_STATES = ("ok", "imported")
HEADINGS = ("sensor", "state", "heard", "lag", "gaps", "rejected", "LAeq", "flags", "tags")


@add_settings_options("redis_url")
def run_status(
    source: SettingsSource,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per sensor.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 unless every sensor is ok.")] = False,
) -> None:
    """Show each sensor's health, latest segment, lag, sequence gaps and rejections."""
    settings = source.load_settings()
    with Reader(settings) as reader:
        healths, alerts = reader.list_sensor_health(settings), reader.open_alerts()
        daemons = read_daemon_statuses(reader.connection)
    now_ms = time.time() * 1000
    healths.sort(key=lambda health: (len(health.sensor_id), health.sensor_id))
    sensors = [_describe_sensor(health) for health in healths]
    ok_count = sum(sensor["state"] in OK_STATES for sensor in sensors)
    if as_json:
        for sensor in sensors:
            typer.echo(json.dumps(sensor))
    elif sensors:
        # Unhealthy sensors come last, so that they remain visible when a long table scrolls.
        sensors.sort(key=lambda sensor: sensor["state"] not in OK_STATES)
        _print_table([_format_cells(sensor, now_ms) for sensor in sensors])
        typer.echo(f"\n{ok_count} of {len(sensors)} sensors ok")
        for health in healths:
            if health.state and health.state.clock_step_ms:
                step = format_duration(-health.state.clock_step_ms / 1000)
                typer.echo(
                    escape_unprintable(f"The clock of sensor {health.sensor_id} stepped back by {step}")
                )
        for alert in alerts:
            duration = format_duration(alert.duration_s or (now_ms - alert.started_at) / 1000)
            typer.echo(f"Open for {duration}: {escape_unprintable(alert.message)}")
    else:
        typer.echo(f"No sensor data at {settings.redis_url} under the prefix {settings.prefix}.")
    if not as_json:
        for daemon in daemons:
            description = daemon.error or "; ".join(
                [f"model {daemon.model} on {daemon.device}", *daemon.warnings]
            )
            typer.echo(escape_unprintable(f"Daemon {daemon.name}: {description}"))
    raise typer.Exit(int(check and (ok_count < len(sensors) or not sensors)))


def _describe_sensor(health: SensorHealth) -> dict[str, Any]:
    state = health.state
    latest = state.latest if state else None
    return {
        "sensor_id": health.sensor_id,
        "state": next(iter(health.faults), "ok"),
        "heard_at": state and state.heard_at,
        "recorded_at": latest and latest.recorded_at,
        "lag_s": latest and round((latest.received_at - latest.recorded_at) / 1000 - latest.duration, 3),
        "clock_step_s": state and state.clock_step_ms / 1000,
        "missing": state.missing if state and state.counted else None,
        "rejected": health.rejection_count,
        "reason": health.last_rejection and health.last_rejection.reason,
        "laeq": latest and latest.laeq,
        "laeq_dbfs": latest and latest.laeq_dbfs,
        "flags": ",".join(latest.flags) if latest else "",
        "tags": sorted(latest.present, key=lambda tag: -latest.tags[tag]) if latest else [],
    }


def _format_cells(sensor: dict[str, Any], now_ms: float) -> list[str]:
    def format_value(name: str, template: str) -> str:
        return "" if sensor[name] is None else template.format(sensor[name])

    has_unreliable_time = {"time_estimated", "clock", "imported"} & set(sensor["flags"].split(","))
    cells = [
        sensor["sensor_id"],
        sensor["state"],
        sensor["heard_at"] and f"{format_duration((now_ms - sensor['heard_at']) / 1000)} ago",
        "" if sensor["lag_s"] is None or has_unreliable_time else format_duration(sensor["lag_s"]),
        format_value("missing", "{}"),
        sensor["rejected"] and f"{sensor['rejected']} ({sensor['reason']})",
        format_value("laeq", "{:.1f} dB") or format_value("laeq_dbfs", "{:.1f} dBFS"),
        sensor["flags"],
        ", ".join(list(dict.fromkeys(tag.partition(".")[2] for tag in sensor["tags"]))[:3]),
    ]
    return [escape_unprintable(cell or "-") for cell in cells]


def _print_table(rows: list[list[str]]) -> None:
    # Rich's Table truncates ids to fit the terminal, and takes seconds to render a thousand rows.
    widths = [max(map(cell_len, column)) for column in zip(HEADINGS, *rows, strict=True)]
    for row in (HEADINGS, *rows):
        line = "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        typer.secho(
            line.rstrip(), bold=row is HEADINGS, fg=None if row[1] in ("state", *OK_STATES) else "yellow"
        )
