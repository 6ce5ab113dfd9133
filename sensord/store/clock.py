"""Converts between Unix time and the local time that a sensor had when it recorded."""

from datetime import datetime, tzinfo
from functools import cached_property

from sensord.domain.timezones import DAY_MS, HOUR_MS, get_fixed_zone, get_utc_offset_ms, to_local_time
from sensord.store.connection import RedisConnection
from sensord.store.days import SensorDays


class SensorClock:
    """Uses the UTC offset stored with each hour, and the sensor's current `zone` for other times."""

    def __init__(self, connection: RedisConnection, sensor_id: str, zone: tzinfo) -> None:
        self.zone = zone
        self._connection, self._sensor_id = connection, sensor_id
        self._hours_by_day: dict[int, dict[int, int]] = {}

    def get_zone(self, time_ms: int, utc_offset_s: int) -> tzinfo:
        """Return `zone` if it has that offset at `time_ms`, and otherwise the offset as a zone."""
        is_current = get_utc_offset_ms(time_ms, self.zone) == utc_offset_s * 1000
        return self.zone if is_current else get_fixed_zone(utc_offset_s)

    def to_local_time(self, time_ms: int) -> datetime:
        """Return an aware datetime."""
        offsets_s = (
            s for start_ms, s in self._get_hours(time_ms).items() if 0 <= time_ms - start_ms < HOUR_MS
        )
        offset_s = next(offsets_s, None)
        return to_local_time(time_ms, self.zone if offset_s is None else get_fixed_zone(offset_s))

    def to_unix_ms(self, time: datetime) -> int:
        """Return Unix milliseconds. A naive `time` has the offset of the nearest hour of its day."""
        time_ms = round(time.replace(tzinfo=time.tzinfo or self.zone).timestamp() * 1000)
        if time.tzinfo or not (hours := self._get_hours(time_ms)):
            return time_ms
        nearest_ms = min(hours, key=lambda start_ms: abs(start_ms - time_ms))
        zone = self.get_zone(nearest_ms + HOUR_MS // 2, hours[nearest_ms])
        return round(time.replace(tzinfo=zone).timestamp() * 1000)

    @cached_property
    def _days(self) -> SensorDays:
        return SensorDays(self._connection, self._sensor_id)

    def _get_hours(self, time_ms: int) -> dict[int, int]:
        """Return the offsets in seconds by the start of each stored hour in and around the UTC day."""
        if (day := time_ms // DAY_MS) not in self._hours_by_day:
            bounds_ms = day * DAY_MS - DAY_MS // 2, (day + 1) * DAY_MS + DAY_MS // 2
            pages = self._days.iter_sum_pages(*bounds_ms, with_distributions=False)
            self._hours_by_day[day] = {hour.start_ms: hour.sums["offset"] for page in pages for hour in page}
        return self._hours_by_day[day]
