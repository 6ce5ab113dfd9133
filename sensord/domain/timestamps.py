"""The timestamp parser for message metadata, the CLI and the HTTP API."""

import re
from contextlib import suppress
from datetime import UTC, datetime

# Numbers from this value up are milliseconds. It is in the year 5138 as seconds, and 1973 as milliseconds.
MIN_MILLISECOND_TIMESTAMP = 1e11


def parse_timestamp(value: object) -> float | datetime:
    """Return Unix seconds for a number, or a datetime (naive without an offset). Raises ValueError."""
    text = str(value).strip().upper()
    with suppress(ValueError):
        number = float(text)
        return number / 1000 if number >= MIN_MILLISECOND_TIMESTAMP else number
    with suppress(ValueError):
        if len(text) > len("2027-01-02"):
            # RFC 3339 allows a leap second, and datetime does not.
            return datetime.fromisoformat(re.sub(r"(?<=\d\d:\d\d):60", ":59", text))
    raise ValueError("expected RFC 3339, such as 2027-01-02T14:30:00Z, or Unix seconds or milliseconds")


def parse_datetime(value: object) -> datetime:
    """Like `parse_timestamp`, but a number becomes a datetime in UTC."""
    timestamp = parse_timestamp(value)
    try:
        return timestamp if isinstance(timestamp, datetime) else datetime.fromtimestamp(timestamp, UTC)
    except (OverflowError, OSError):
        raise ValueError(f"the timestamp {value} is out of range") from None
