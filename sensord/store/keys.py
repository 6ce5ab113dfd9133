"""Redis key names and the schema version."""

from urllib.parse import unquote

SCHEMA_VERSION = 2  # Version 2 only adds keys and fields, so version 1 is read without a migration.

# A brace in an id would end the Cluster hash tag early, or collide with another sensor's key.
_HASH_TAG_ESCAPES = str.maketrans({"%": "%25", "{": "%7B", "}": "%7D"})


class RedisKeys:
    """The keys under one prefix. The keys of one sensor share a Cluster slot."""

    def __init__(self, prefix: str = "sensord") -> None:
        self.prefix = prefix
        self.schema = f"{prefix}:schema"  # String: the schema version of the data under the prefix.
        self.sensors = f"{prefix}:sensors"  # Sorted set: sensor ids, scored by their last `received_at`.
        self.models = f"{prefix}:models"  # Hash: each model's tag thresholds, as JSON.
        self.retention = f"{prefix}:retention"  # Hash: the last configured retention periods, in ms.
        self.rejected = f"{prefix}:rejected"  # Capped stream: rejections.
        self.alerts = f"{prefix}:alerts"  # Capped stream: alert openings and closings.
        self.open_alerts = self.get_colocated_key(self.alerts, "open")  # Hash: alert JSON by episode id.
        self.live = f"{prefix}:live"  # Pub/Sub channel: each new entry, as JSON.

    def get_entries_key(self, sensor_id: str) -> str:
        """A stream of the sensor's entries."""
        return self._get_sensor_key(sensor_id, "tags")

    def get_details_key(self, sensor_id: str) -> str:
        """A stream of each entry's time zone and `EntryDetails`, under the entry's stream id."""
        return self._get_sensor_key(sensor_id, "details")

    def get_latest_key(self, sensor_id: str) -> str:
        """A hash of the entry with the latest recording time."""
        return self._get_sensor_key(sensor_id, "latest")

    def get_state_key(self, sensor_id: str) -> str:
        """A hash of the sensor's time zone, sequence ranges and clock state."""
        return self._get_sensor_key(sensor_id, "state")

    def get_markers_key(self, sensor_id: str) -> str:
        """A hash of deduplication markers."""
        return self._get_sensor_key(sensor_id, "seen")

    def get_index_key(self, sensor_id: str) -> str:
        """A hash from "hour recorded:hour written" to the first and last such stream id."""
        return self._get_sensor_key(sensor_id, "index")

    def get_days_key(self, sensor_id: str) -> str:
        """A sorted set of the days that have summaries, scored by when they were last written."""
        return self._get_sensor_key(sensor_id, "days")

    def get_summaries_key(self, sensor_id: str, day: int) -> str:
        """A hash of the hourly summaries that start on `day`, in UTC days since 1970."""
        return self._get_sensor_key(sensor_id, f"summaries:{day}")

    def get_distributions_key(self, sensor_id: str, day: int) -> str:
        """A hash of the same hours' headers and distributions, and of the day's coverage."""
        return self._get_sensor_key(sensor_id, f"distributions:{day}")

    def get_events_key(self, sensor_id: str, day: int) -> str:
        """A hash of the same hours' event fragments."""
        return self._get_sensor_key(sensor_id, f"events:{day}")

    def get_day_keys(self, sensor_id: str, day: int) -> list[str]:
        """The summaries, distributions and events keys of a day."""
        getters = self.get_summaries_key, self.get_distributions_key, self.get_events_key
        return [get_key(sensor_id, day) for get_key in getters]

    def get_sensor_keys(self, sensor_id: str) -> list[str]:
        """The keys that are not per day: entries, latest, state, markers, index, days and details."""
        prefix = self._get_sensor_key(sensor_id, "")
        return [prefix + name for name in ("tags", "latest", "state", "seen", "index", "days", "details")]

    def get_entries_pattern(self) -> str:
        """A SCAN pattern for the entry streams of all sensors."""
        return f"{self.prefix}:{{*}}:tags"

    def parse_sensor_id(self, key: str) -> str:
        """The sensor that a key belongs to."""
        return unquote(key.removeprefix(f"{self.prefix}:{{").partition("}")[0])

    def get_colocated_key(self, shared_key: str, name: str) -> str:
        """A key in the same Cluster slot as `shared_key`."""
        return f"{self.prefix}:{name}:{{{shared_key}}}"

    def _get_sensor_key(self, sensor_id: str, name: str) -> str:
        return f"{self.prefix}:{{{sensor_id.translate(_HASH_TAG_ESCAPES) or '%'}}}:{name}"
