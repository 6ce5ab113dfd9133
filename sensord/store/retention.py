"""The retention periods, which the site stores in Redis so that no single run can shorten them."""

import math
from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

from sensord.domain.timezones import DAY_MS
from sensord.settings import Settings
from sensord.store.connection import RedisConnection, ScriptCall, execute_ignoring_wrong_type

PERIOD_NAMES = ("entry_days", "summary_days", "event_days")
SHORTENING_REMEDY = "to delete the older data, run `sensord retention --apply`"


class Retention(NamedTuple):
    """How long entries, hourly summaries, a sensor's other keys, and events are kept."""

    entry_ms: int
    summary_ms: int
    sensor_ms: int
    event_ms: int


def get_configured_periods(settings: Settings) -> dict[str, int]:
    """Return the periods in milliseconds by setting name, which is also the field in the retention hash."""
    return {name: math.ceil(getattr(settings, name) * DAY_MS) for name in PERIOD_NAMES}


def read_site_periods(connection: RedisConnection) -> dict[str, int]:
    """Return the periods that the stored data is kept for. There are none if Redis has no data yet."""
    with connection.use_pipeline() as pipeline:
        pipeline.hgetall(connection.keys.retention).exists(connection.keys.sensors)
        stored, has_data = execute_ignoring_wrong_type(pipeline, {})
    # Version 0.1 stored no period for a setting that was left at its default.
    defaults = {name: Settings.model_fields[name].default * DAY_MS for name in PERIOD_NAMES if has_data}
    return defaults | {name: int(stored[name]) for name in PERIOD_NAMES if stored.get(name, "").isdecimal()}


def store_site_periods(connection: RedisConnection, periods_ms: Mapping[str, int]) -> None:
    """Replace the site's periods, even with shorter ones."""
    fields = [str(item) for item in chain.from_iterable(periods_ms.items())]
    connection.run_scripts([ScriptCall("retention", [connection.keys.retention], fields)])


def publish_retention(connection: RedisConnection, settings: Settings) -> None:
    """Store the configured periods if the site has none yet."""
    site_periods_ms = read_site_periods(connection)
    if len(site_periods_ms) < len(PERIOD_NAMES):
        store_site_periods(connection, get_configured_periods(settings) | site_periods_ms)


def lengthen_site_periods(connection: RedisConnection, settings: Settings) -> None:
    """Lengthen the site's periods to the configured ones. They are never shortened here."""
    store_site_periods(connection, _resolve_periods(connection, settings))


def resolve_retention(connection: RedisConnection, settings: Settings, marker_days: float) -> Retention:
    """Return the effective periods: the longer of the configured ones and the site's.

    Otherwise, one trial run with other settings would delete every sensor's older entries.
    """
    entry_ms, summary_ms, event_ms = _resolve_periods(connection, settings).values()
    event_ms = min(event_ms, summary_ms)
    # Markers are pruned on write and their key has the longest TTL, so that they survive a long outage.
    sensor_ms = max(entry_ms, summary_ms, math.ceil(marker_days * DAY_MS))
    return Retention(entry_ms, summary_ms, sensor_ms, event_ms)


def describe_unapplied_periods(site_periods_ms: Mapping[str, int], settings: Settings) -> str | None:
    """Return a message if a period is explicitly configured to be shorter than the site's."""
    descriptions = [
        f"{name} is {period_ms / DAY_MS:g}, but the site keeps {site_periods_ms[name] / DAY_MS:g} days"
        for name, period_ms in get_configured_periods(settings).items()
        if name in settings.model_fields_set and site_periods_ms.get(name, 0) > period_ms
    ]
    return "; ".join(descriptions) or None


def _resolve_periods(connection: RedisConnection, settings: Settings) -> dict[str, int]:
    site_periods_ms = read_site_periods(connection)
    return {
        name: max(ms, site_periods_ms.get(name, 0)) for name, ms in get_configured_periods(settings).items()
    }
