"""`sensord delete`: removes a sensor, or a range of its recording time, from Redis."""

from typing import Annotated

import typer
from typer import Option

from sensord.alerts.deletion import delete_alerts
from sensord.commands.flags import add_settings_options
from sensord.commands.time_range import FromOption, ToOption, parse_time_range
from sensord.settings import SettingsSource
from sensord.store.deletion import delete_range, delete_sensor
from sensord.store.reader import Reader
from sensord.util.errors import SensordError
from sensord.util.formatting import format_count


@add_settings_options("redis_url")
def run_delete(
    source: SettingsSource,
    sensor: Annotated[list[str], Option(metavar="ID", help="The sensor. Repeatable.")],
    start: FromOption = None,
    end: ToOption = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
) -> None:
    """Delete a sensor or a time range: its entries, summaries, events and alerts. Times are sensor-local."""
    bounds, settings = parse_time_range(start, end), source.load_settings()
    with Reader(settings) as reader:
        if unknown_ids := [sensor_id for sensor_id in sensor if not reader.has_data(sensor_id)]:
            raise SensordError(f"Redis has no sensor {unknown_ids[0]!r}: see `sensord status`")
        ranges = {}
        for sensor_id, clock in reader.get_clocks(sensor).items():
            ranges[sensor_id] = start_ms, end_ms = [
                clock.to_unix_ms(bound) if bound else None for bound in bounds
            ]
            if start_ms is not None and end_ms is not None and start_ms >= end_ms:
                raise SensordError("--from must be before --to")
            limits = [
                f"{word} {clock.to_local_time(time_ms).isoformat(timespec='seconds')}"
                for word, time_ms in (("from", start_ms), ("to", end_ms))
                if time_ms is not None
            ]
            typer.echo(f"Sensor {sensor_id!r}: {' '.join(limits) or 'all data'}")
        if not yes:
            typer.confirm(f"Permanently delete this from {settings.redis_url}?", abort=True)
        for sensor_id, (start_ms, end_ms) in ranges.items():
            if any(bounds):
                counts = delete_range(reader.connection, sensor_id, start_ms, end_ms)
            else:
                counts = delete_sensor(reader.connection, sensor_id)
            alert_count = delete_alerts(reader.connection, sensor_id, start_ms, end_ms)
            typer.echo(
                f"Deleted {format_count(counts.entry_count, 'segment')} and "
                f"{format_count(alert_count, 'alert')} of sensor {sensor_id!r}, and updated or removed "
                f"{format_count(counts.hour_count, 'hour')}."
            )
    if settings.capture.enabled or any(rule.keep_audio for rule in settings.alerts.rules):
        typer.echo("Stored audio was kept: see `sensord captures purge`.")
