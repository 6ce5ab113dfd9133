"""The sensor, range and exclusions that every section of a report shares. Times are Unix milliseconds."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

from sensord.domain.timezones import get_fixed_zone, get_utc_offset_ms
from sensord.store.reader import Reader


@dataclass(frozen=True)
class Scope:
    reader: Reader
    sensor_id: str
    start: int
    end: int
    zone: tzinfo
    exclude: Collection[str]  # Of wind, rain and clipped.
    is_calibrated: bool  # Whether any of the range is. Uncalibrated time then counts as a gap.

    @property
    def unit(self) -> str:
        return "dB" if self.is_calibrated else "dBFS"

    def get_level(self, record: object, name: str) -> float | None:
        """Return the record's level `name`, such as "laeq", in `unit`."""
        level: float | None = getattr(record, name if self.is_calibrated else f"{name}_dbfs")
        return level


def select_zone(zone: tzinfo, hour_starts: Sequence[int], offsets_ms: Sequence[int]) -> tzinfo:
    """Return the sensor's current `zone`, unless the hours were stored with other UTC offsets."""
    pairs = zip(hour_starts, offsets_ms, strict=True)
    is_current = all(get_utc_offset_ms(start, zone) == offset_ms for start, offset_ms in pairs)
    return zone if is_current else _StoredOffsets(hour_starts, offsets_ms)


class _StoredOffsets(tzinfo):
    """A zone in which each offset applies from its hour until the next stored hour."""

    def __init__(self, hour_starts: Sequence[int], offsets_ms: Sequence[int]) -> None:
        self._starts, self._zones = (
            hour_starts,
            [get_fixed_zone(offset_ms // 1000) for offset_ms in offsets_ms],
        )
        self._local_starts = [start + offset for start, offset in zip(hour_starts, offsets_ms, strict=True)]

    def __str__(self) -> str:
        return ", then ".join(dict.fromkeys(map(str, self._zones)))

    def fromutc(self, dt: datetime) -> datetime:
        return dt.replace(tzinfo=UTC).astimezone(self._find_zone(self._starts, dt))

    def utcoffset(self, dt: datetime | None) -> timedelta | None:
        return self._find_zone(self._local_starts, dt).utcoffset(None) if dt else None

    def dst(self, dt: datetime | None) -> None:
        return None

    def tzname(self, dt: datetime | None) -> None:
        return None

    def _find_zone(self, starts: Sequence[int], clock_time: datetime) -> tzinfo:
        index = bisect_right(starts, clock_time.replace(tzinfo=UTC).timestamp() * 1000)
        return self._zones[max(0, index - 1)]
