"""Time zone parsing and local-time arithmetic on Unix milliseconds."""

from datetime import datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo

QUARTER_MS = 900_000
HOUR_MS = 4 * QUARTER_MS
DAY_MS = 24 * HOUR_MS


@lru_cache(maxsize=1024)
def parse_timezone(name: str) -> tzinfo:
    """Return the time zone for an IANA name or for a UTC offset such as "+05:30"."""
    offset = datetime.strptime(name, "%z").tzinfo if name.startswith(("+", "-")) else None
    return offset or ZoneInfo(name)


def to_local_time(time_ms: int, zone: tzinfo) -> datetime:
    """Convert Unix milliseconds to an aware datetime in `zone`."""
    return datetime.fromtimestamp(time_ms / 1000, zone)


def get_utc_offset_ms(time_ms: int, zone: tzinfo) -> int:
    """Return the zone's offset from UTC at a time."""
    offset = to_local_time(time_ms, zone).utcoffset()
    return round(offset.total_seconds() * 1000) if offset else 0


def get_hour_start_ms(time_ms: int, zone: tzinfo) -> int:
    """Return the start of the local hour, which is not a UTC hour in zones such as India's and Nepal's."""
    return time_ms - (time_ms + get_utc_offset_ms(time_ms, zone)) % HOUR_MS


@lru_cache(maxsize=1024)
def get_fixed_zone(utc_offset_s: int) -> tzinfo:
    """Return the time zone with a constant offset."""
    return timezone(timedelta(seconds=utc_offset_s))
