"""The --from and --to options."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from typing import Annotated

from typer import Option

from sensord.domain.timestamps import parse_datetime, parse_timestamp
from sensord.util.errors import SensordError

FromOption = Annotated[
    str | None, Option("--from", metavar="TIME", help="First recording time, such as 2026-05-17T22:00.")
]
ToOption = Annotated[
    str | None, Option("--to", metavar="TIME", help="Exclusive end. A date includes its whole day.")
]


def parse_time_range(start: str | None, end: str | None) -> tuple[datetime | None, datetime | None]:
    """Parse --from and --to. A result is naive if it is the sensor's local time."""
    since, until = _parse_time_option("--from", start, 0), _parse_time_option("--to", end, 1)
    if since and until and bool(since.tzinfo) == bool(until.tzinfo) and since >= until:
        raise SensordError("--from must be before --to")
    return since, until


def _parse_time_option(flag: str, text: str | None, date_offset_days: int) -> datetime | None:
    """Parse --from or --to. A bare date means its midnight plus `date_offset_days`."""
    if text is None:
        return None
    text = text.strip().upper()
    with suppress(ValueError):
        # Only 10 or 13 digits are Unix time, so that 20260517 is a date and 2026 is an error.
        if re.fullmatch("[0-9]{10}([0-9]{3})?", text) or isinstance(parse_timestamp(text), datetime):
            return parse_datetime(text)
    with suppress(ValueError, OverflowError):
        return datetime.combine(date.fromisoformat(text), time()) + timedelta(days=date_offset_days)
    raise SensordError(
        f"{flag}: {text!r} is not a time such as 2026-05-17, 2026-05-17T22:00, 2026-05-17T22:00+02:00 "
        "or Unix seconds or milliseconds"
    )
