"""The metadata that the publisher attaches to each segment."""

import secrets

from sensord.util.errors import SensordError


class MetadataFactory:
    """Builds the user properties for one run. `start_s` is the recording's Unix time, or None if live."""

    def __init__(
        self, sensor_id: str, start_s: float | None, latitude: float | None, longitude: float | None
    ) -> None:
        if (latitude is None) != (longitude is None):
            raise SensordError("pass both --latitude and --longitude, or neither")
        self.start_s, self._next_seq, self._fields = start_s, 0, {"sensor_id": sensor_id}
        if latitude is not None:
            self._fields |= {"latitude": str(latitude), "longitude": str(longitude)}
        self._boot_id = secrets.token_hex(8)

    def create_metadata(
        self, recorded_at_s: float | None, *, is_live: bool, **extra_fields: str
    ) -> dict[str, str]:
        """Return the next segment's user properties.

        A recording has no boot_id or seq, so that a rerun sends identical messages, which are deduplicated.
        """
        timestamp = {} if recorded_at_s is None else {"recorded_at": format_timestamp(recorded_at_s)}
        sequence = {"boot_id": self._boot_id, "seq": str(self._next_seq)} if is_live else {}
        self._next_seq += is_live
        return self._fields | timestamp | sequence | extra_fields

    def skip_segments(self, count: int) -> None:
        """Leave out sequence numbers, so that the daemon counts the segments as lost."""
        self._next_seq += count


def format_timestamp(time_s: float) -> str:
    """Return Unix seconds. Milliseconds from a clock that was never set could be parsed as a recent date."""
    return f"{time_s:.3f}"
