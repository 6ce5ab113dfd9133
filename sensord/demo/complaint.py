"""The simulated week's noise complaint: music at night beside the sensor `park`."""

from datetime import date, datetime, time, timedelta, tzinfo
from typing import NamedTuple

from sensord.demo.simulation import SoundSource

SENSOR_ID = "park"
LIMIT_RULE = {
    "name": "Night limit",
    "sensors": [SENSOR_ID],
    "above_db": 55,
    "period_s": 900,
    "during": "23:00-07:00",
}

LOUD_MUSIC = SoundSource("amplified music", "tune", 64, ("coarse.music",), 230)
SHOUTING = SoundSource("shouting", "", 71, ("coarse.human-voice",), 5)
BARKING = SoundSource("barking", "", 66, ("coarse.dog",), 6)
PASSING_CAR = SoundSource("passing car", "engine", 56, ("coarse.engine",), 12)
RAIN = SoundSource("rain", "", 61, ("coarse.rain",), 7200)


class Incident(NamedTuple):
    """A sound that recurs from `start_hour` to `end_hour`, counted from the midnight of `days_ago`."""

    source: SoundSource
    days_ago: int
    start_hour: float
    end_hour: float
    mean_pause_s: float


COMPLAINT_DAYS_AGO = 2
INCIDENTS = (
    Incident(PASSING_CAR, 8, 0, 9 * 24, 500),
    Incident(BARKING, 8, 0, 9 * 24, 9000),
    Incident(LOUD_MUSIC, 6, 22.5, 23.9, 25),
    Incident(RAIN, 4, 26, 28, 1),
    Incident(LOUD_MUSIC, COMPLAINT_DAYS_AGO, 22.3, 25.7, 12),
    Incident(SHOUTING, COMPLAINT_DAYS_AGO, 24.5, 26.2, 150),
)
OUTAGE = (3, 13, 14.5)  # As in Incident: days_ago, start_hour, end_hour.


def compute_time_s(today: date, days_ago: int, hour: float, zone: tzinfo) -> int:
    """Return the Unix time of a local hour, which can exceed 24."""
    return round((datetime.combine(today, time(), zone) + timedelta(days=-days_ago, hours=hour)).timestamp())


def compute_complaint_date(today: date) -> date:
    """Return the date on which the night of the complaint starts."""
    return today - timedelta(days=COMPLAINT_DAYS_AGO)
