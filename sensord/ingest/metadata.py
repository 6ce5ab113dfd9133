"""A segment's metadata, and the resolution of its recording time and position."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, Field, field_validator

from sensord.domain.context import Context
from sensord.domain.pcm import PcmFormat, find_sample_format
from sensord.domain.timestamps import parse_timestamp
from sensord.settings import Settings
from sensord.settings.fleet import SensorSettings

MAX_ID_LENGTH = 256
HOUR_S = 3600
MIN_TIMESTAMP_S = datetime(2001, 1, 1, tzinfo=UTC).timestamp()  # Unset clocks start in 1970, 1980 or 2000.
MAX_CLOCK_SKEW_S = 60
MAX_AGE_S = 366 * 24 * HOUR_S
MAX_QUEUE_DELAY_S = 300  # After a longer wait in a queue, the arrival time does not give the recording hour.

Id = Annotated[str, Field(max_length=MAX_ID_LENGTH)]


class Metadata(BaseModel):
    """A message's fields. `recorded_at` is Unix seconds, or a naive or aware datetime."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    sensor_id: Id | None = None
    segment_id: Id | None = None
    recorded_at: float | datetime | None = None
    sent_at: float | None = None  # Unix seconds on the clock of `recorded_at`, which may be unset.
    year: Annotated[int, Field(ge=0, le=9999)] | None = None
    week: Annotated[int, Field(ge=1, le=53)] | None = None
    day: Annotated[int, Field(ge=0, le=6)] | None = None
    hour: Annotated[int, Field(ge=0, le=23)] | None = None
    latitude: float | None = None
    longitude: float | None = None
    borough: Id | None = None
    block: Id | None = None
    seq: Annotated[int, Field(ge=0, le=2**53)] | None = None
    boot_id: Id | None = None
    encoding: Id | None = None
    sample_rate: int | None = None
    channels: int | None = None

    @field_validator("recorded_at", mode="before")
    @classmethod
    def _parse_recorded_at(cls, value: object) -> float | datetime | None:
        return None if value is None else parse_timestamp(value)

    @field_validator("latitude", "longitude", "sent_at", mode="before")
    @classmethod
    def _parse_optional_number(cls, value: object) -> float | None:
        """Treat a non-numeric value, as from a GPS receiver with no fix, as unknown and not as an error."""
        with suppress(ValueError):
            return float(str(value))
        return None

    @property
    def hour_fields(self) -> tuple[int, int, int, int] | None:
        """Year, week, day and hour, if all four are set."""
        if self.year is None or self.week is None or self.day is None or self.hour is None:
            return None
        return self.year, self.week, self.day, self.hour

    @property
    def pcm_format(self) -> PcmFormat | None:
        """The layout of headerless PCM, or None for any other `encoding`, such as "wav"."""
        if not self.encoding or not find_sample_format(self.encoding):
            return None
        return PcmFormat(self.encoding, self.sample_rate, 1 if self.channels is None else self.channels)

    @property
    def has_distinguishing_field(self) -> bool:
        """Whether an id, a time or a counter is set. Without one, identical bytes may be a new segment."""
        return bool(self.segment_id or self.recorded_at or self.hour_fields) or self.seq is not None


@dataclass(frozen=True, slots=True)
class TimeAndPosition:
    """A segment's recording time (Unix milliseconds) and context. `flags` marks an unreliable time."""

    recorded_at: int
    timezone: str
    context: Context
    flags: tuple[str, ...]
    calibration_db: float | None = None  # The sensor's calibration at `recorded_at`.


def resolve_time_and_position(
    metadata: Metadata,
    sensor_id: str,
    received_at: int,
    duration_s: float,
    settings: Settings,
    queued_since: int | None = None,
) -> TimeAndPosition:
    """Derive a segment's time, zone, position and calibration from its metadata, arrival time and settings.

    `queued_since` is the earliest Unix millisecond at which a message from a backlog can have been published.
    """
    zone: tzinfo = settings.get_sensor_timezone(sensor_id)
    arrival_s = received_at / 1000
    estimate_s = arrival_s - duration_s
    timestamp = metadata.recorded_at
    is_delayed = queued_since is not None and received_at - queued_since > MAX_QUEUE_DELAY_S * 1000
    delay_flags = ("time_unknown",) if is_delayed else ()

    if isinstance(timestamp, datetime):
        start_s, flags = _convert_to_unix_time(timestamp, zone, arrival_s)
    elif timestamp is not None:
        start_s, flags = timestamp, ()
    elif metadata.hour_fields and (hour := _resolve_local_hour(*metadata.hour_fields, arrival_s)):
        start_s, flags = _convert_to_unix_time(hour, zone, arrival_s)
        if start_s <= estimate_s < start_s + HOUR_S and not is_delayed:
            start_s = estimate_s
        else:
            flags += ("minute_unknown",)
    else:
        start_s, flags = estimate_s, ("time_estimated", *delay_flags)

    has_valid_clock = MIN_TIMESTAMP_S <= start_s <= arrival_s + MAX_CLOCK_SKEW_S
    if not has_valid_clock and metadata.sent_at is not None:  # Even an unset clock measures the age.
        age_s = metadata.sent_at - start_s
        if 0 <= age_s <= MAX_AGE_S:
            estimate_s = arrival_s - max(age_s, duration_s)
        else:
            delay_flags = ("time_unknown",)
    start_ms = round((start_s if has_valid_clock else estimate_s) * 1000)
    sensor = settings.get_sensor(sensor_id).apply_changes(start_ms, zone)
    position = _resolve_position(metadata, sensor)
    if not has_valid_clock:
        context, zone_name = Context(None, None, None, None, *position), _get_timezone_name(zone, estimate_s)
        return TimeAndPosition(start_ms, zone_name, context, ("clock", *delay_flags), sensor.calibration_db)
    local_time = datetime.fromtimestamp(start_s, zone)
    offset = timestamp.utcoffset() if isinstance(timestamp, datetime) else None
    # A zone that matches the timestamp's offset is preferred to the offset, because it has the DST rules.
    if offset and offset != local_time.utcoffset() and not sensor.timezone:
        zone = timezone(offset)
    if timestamp is None:
        context = Context(metadata.year, metadata.week, metadata.day, metadata.hour, *position)
    else:
        context = Context.from_local_time(local_time.astimezone(zone), *position)
    return TimeAndPosition(start_ms, _get_timezone_name(zone, start_s), context, flags, sensor.calibration_db)


def _resolve_position(metadata: Metadata, sensor: SensorSettings) -> tuple[float | None, float | None]:
    for source in (metadata, sensor):
        latitude, longitude = source.latitude, source.longitude
        if latitude is None or longitude is None or latitude == longitude == 0:
            continue
        if abs(latitude) <= 90 and abs(longitude) <= 180:
            return latitude, longitude
    return None, None


def _convert_to_unix_time(time: datetime, zone: tzinfo, arrival_s: float) -> tuple[float, tuple[str, ...]]:
    """Return Unix seconds and flags. `arrival_s` disambiguates the repeated hour at the end of DST."""
    if time.tzinfo:
        return time.timestamp(), ()
    first, second = (time.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    if second <= first or second > arrival_s + MAX_CLOCK_SKEW_S:
        return first, ()
    return (second, ()) if arrival_s - second <= HOUR_S else (first, ("time_estimated",))


def _resolve_local_hour(year: int, week: int, day: int, hour: int, arrival_s: float) -> datetime | None:
    """Interpret `year` as the ISO year, unless only the calendar year fits. They differ around New Year."""
    candidates = []
    for iso_year in (year, year - 1, year + 1):
        with suppress(ValueError):
            candidate = datetime.fromisocalendar(iso_year, week, day + 1).replace(hour=hour)
            if year in (iso_year, candidate.year):
                candidates.append(candidate)
    arrival = datetime.fromtimestamp(arrival_s, UTC).replace(tzinfo=None)
    recent = [candidate for candidate in candidates if abs(arrival - candidate) < timedelta(days=30)]
    return next(iter(recent or candidates), None)


def _get_timezone_name(zone: tzinfo, timestamp_s: float) -> str:
    """Return the IANA name, falling back to the UTC offset at `timestamp_s`."""
    name: str = getattr(zone, "key", None) or ""
    if _is_iana_name(name):
        return name
    offset = datetime.fromtimestamp(timestamp_s, zone).strftime("%z")
    return f"{offset[:3]}:{offset[3:5]}"


@cache
def _is_iana_name(name: str) -> bool:
    """The key of the host's zone can be any file name, which readers on other hosts could not load."""
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return False
    return name != "localtime"
