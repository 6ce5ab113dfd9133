"""The options that `tag`, `import` and `publish` share, for the times of recordings."""

import time
from collections.abc import Callable
from datetime import datetime, tzinfo
from typing import Annotated

from typer import Option

from sensord.domain.timestamps import parse_timestamp
from sensord.domain.timezones import parse_timezone
from sensord.ingest.metadata import MAX_CLOCK_SKEW_S, MIN_TIMESTAMP_S
from sensord.util.errors import SensordError

TimezoneOption = Annotated[
    str | None,
    Option(
        metavar="ZONE", help="The zone of recorder times that have no offset, such as Europe/Oslo or +02:00."
    ),
]


def parse_timezone_option(text: str | None) -> tzinfo | None:
    try:
        return None if text is None else parse_timezone(text)
    except (LookupError, ValueError, OSError):
        raise SensordError(f"--timezone: {text!r} is not a zone such as Europe/Oslo, UTC or +02:00") from None


def parse_start_time(text: str, get_zone: Callable[[], tzinfo]) -> float:
    """Return --recorded-at in Unix seconds. A time with no offset is in `get_zone()`."""
    try:
        start = parse_timestamp(text)
    except ValueError as error:
        raise SensordError(f"--recorded-at: {error}") from None
    if isinstance(start, datetime):
        start = start.replace(tzinfo=start.tzinfo or get_zone()).timestamp()
    if not MIN_TIMESTAMP_S <= start <= time.time() + MAX_CLOCK_SKEW_S:
        raise SensordError(f"--recorded-at: {text} is in the future, or before 2001")
    return start
