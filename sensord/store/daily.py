"""The `periods` argument of `Reader.daily`. The levels are computed in `sensord.analytics.daily`."""

from typing import NamedTuple

from sensord.analytics.daily import STANDARD_START_HOURS


class Periods(NamedTuple):
    """The local hours at which the day, the evening and the night start."""

    day: int = STANDARD_START_HOURS[0]
    evening: int = STANDARD_START_HOURS[1]
    night: int = STANDARD_START_HOURS[2]
