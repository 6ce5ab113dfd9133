"""Alert state that daemons share in Redis: leases, evaluator state, the alert stream and the history."""

import json
import socket
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from pydantic import TypeAdapter

from sensord.alerts.state import SensorRuleStates, parse_sensor_state, serialize_sensor_state
from sensord.domain.alert import Alert
from sensord.settings import Settings
from sensord.store import alert_history
from sensord.store.connection import RedisConnection, ScriptCall, execute_ignoring_wrong_type
from sensord.store.streams import StreamRow

FORMAT_VERSION = 2
MAX_STREAM_LENGTH = 10_000
MAX_UNDELIVERED_STREAM_LENGTH = 100_000
MAX_HISTORY_LENGTH = 100_000
MAX_TRIM_COUNT = 5000
_TIMES_ADAPTER = TypeAdapter(dict[str, int])


def format_lease_holder(settings: Settings) -> str:
    """Return an id that is stable across restarts, so that a daemon does not wait for its own leases."""
    return f"{settings.client_id} {socket.gethostname()} {settings.state_dir}"


class AlertStateStore:
    """Every key is in the Cluster slot of the alert stream, so that one script can update them atomically."""

    def __init__(self, connection: RedisConnection, holder: str = "") -> None:
        self.connection, self._keys, self._holder = connection, connection.keys, holder
        self._state_key, self._history_keys = (
            self.get_key("episodes"),
            alert_history.get_history_keys(self._keys),
        )
        self.destinations: Sequence[str] = ()  # The stream keeps the alerts that these have not received.
        self.overflow_counts: Counter[str] = Counter()  # Undelivered alerts trimmed, by destination.

    def get_key(self, name: str) -> str:
        return self._keys.get_colocated_key(self._keys.alerts, name)

    def get_cursor_key(self, destination: str) -> str:
        """A string: the stream ID of the last alert that the destination's sender has processed."""
        return self.get_key(f"delivered:{destination}")

    def acquire_lease(self, name: str, ttl_s: float) -> int | None:
        """Return Redis's time in ms, or None if another daemon holds the lease. `ttl_s=0` releases it."""
        args = {"holder": self._holder, "ttl_ms": ttl_s * 1000}
        [now_ms] = self.connection.run_scripts([ScriptCall("lease", [self.get_key(f"lease:{name}")], args)])
        return int(now_ms) or None

    def get_revision(self) -> str:
        """Return a token that changes with every commit."""
        with self.connection.use_client() as client:
            return str(client.hget(self._state_key, "revision") or "")

    def has_state(self) -> bool:
        """Return whether there is an open alert, or any state other than the revision."""
        with self.connection.use_client() as client:
            return bool(client.hlen(self._state_key) > 1 or client.exists(self._keys.open_alerts))

    def load_state(self) -> tuple[str, dict[str, int], dict[str, SensorRuleStates]]:
        """Return the revision, the rule activation times and the state by sensor ID."""
        self.connection.check_schema()
        with self.connection.use_client() as client:
            fields = client.hgetall(self._state_key)
        revision, times = fields.pop("revision", ""), _TIMES_ADAPTER.validate_json(fields.pop("since", "{}"))
        return revision, times, {k.removeprefix("sensor:"): parse_sensor_state(v) for k, v in fields.items()}

    def commit_state(
        self,
        revision: str,
        activation_times: dict[str, int],
        sensors: Mapping[str, SensorRuleStates | None],
        alerts: Sequence[Alert],
        updates: Sequence[Alert] = (),
    ) -> str | None:
        """Return the new revision, or None if `revision` is stale. A sensor that maps to None is deleted.

        `alerts` are appended to the stream. `updates` only replace the stored state of their episodes.
        """
        changes = {"since": _TIMES_ADAPTER.dump_json(activation_times).decode() if activation_times else ""}
        changes |= {f"sensor:{key}": serialize_sensor_state(s) if s else "" for key, s in sensors.items()}
        rows = [*map(_serialize_alert, alerts), *(_serialize_alert(a) | {"fields": None} for a in updates)]
        return self._commit(revision, changes, rows)

    def append_alerts(self, alerts: Sequence[Alert]) -> None:
        """Append alerts for episodes that have no evaluator state."""
        while not self._commit(self.get_revision(), {}, list(map(_serialize_alert, alerts))):
            pass

    def delete_sensor_state(self, revision: str, sensor_id: str, closings: Sequence[Alert]) -> bool:
        """Delete the state and append `closings` outside the history. Return False if `revision` is stale.

        The markers of `quiet_s` rules remain, or a rule that lists the sensor would report it as never seen.
        """
        field = f"sensor:{sensor_id}"
        with self.connection.use_client() as client:
            text = client.hget(self._state_key, field)
        markers = parse_sensor_state(text).select_quiet_markers() if text else None
        rows = [_serialize_alert(alert) | {"members": None} for alert in closings]
        changes = {field: serialize_sensor_state(markers) if markers else ""}
        return self._commit(revision, changes, rows) is not None

    def initialize_history(self) -> str:
        """Migrate any version 1 alerts, and return a token that changes when Redis loses its data."""
        with self.connection.use_client() as client:
            if generation := client.get(self._history_keys.version):
                return str(generation)
            while True:
                revision, alerts = self.get_revision(), alert_history.read_stream_episodes(self.connection)
                if self._commit(revision, {}, [_serialize_alert(a) | {"fields": None} for a in alerts]):
                    break
            client.set(self._history_keys.version, f"{FORMAT_VERSION} {uuid.uuid4().hex}", nx=True)
            return str(client.get(self._history_keys.version))

    def trim_history(self, cutoff_ms: int) -> None:
        """Delete the closed episodes that started before `cutoff_ms` or exceed MAX_HISTORY_LENGTH."""
        with self.connection.use_client() as client:
            excess_count = client.hlen(self._history_keys.episodes) - MAX_HISTORY_LENGTH
        episodes = alert_history.iter_episodes(self.connection, newest_first=False)
        expired: list[Alert] = []
        for alert in islice((alert for alert in episodes if alert.state == "closed"), MAX_TRIM_COUNT):
            if alert.started_at >= cutoff_ms and len(expired) >= excess_count:
                break
            expired.append(alert)
        self.delete_history(expired)

    def delete_history(self, alerts: Iterable[Alert]) -> None:
        """Delete the episodes of `alerts` from the history."""
        with self.connection.use_pipeline() as pipeline:
            for alert in alerts:
                pipeline.hdel(self._history_keys.episodes, alert.episode)
                pipeline.zrem(self._history_keys.time_index, *alert_history.format_index_members(alert))
            pipeline.execute()

    def read_open_alerts(self) -> list[Alert]:
        with self.connection.use_client() as client:
            return [Alert.from_redis_json(text) for text in client.hvals(self._keys.open_alerts)]

    def read_rows_after(self, cursors: Mapping[str, str], limit: int) -> dict[str, list[StreamRow]]:
        """Return up to `limit` entry rows after each sensor's cursor. Sensors with no rows are omitted."""
        with self.connection.use_pipeline() as pipeline:
            for sensor_id, cursor in cursors.items():
                pipeline.xrange(self._keys.get_entries_key(sensor_id), f"({cursor}", count=limit)
            replies = execute_ignoring_wrong_type(pipeline, [])
        return {sensor_id: rows for sensor_id, rows in zip(cursors, replies, strict=True) if rows}

    def _commit(
        self, revision: str, changes: Mapping[str, str], rows: Sequence[Mapping[str, object]]
    ) -> str | None:
        next_revision, destinations = uuid.uuid4().hex, self.destinations
        args = {
            "revision": revision,
            "next_revision": next_revision,
            "changes": changes,
            "alerts": [{key: value for key, value in row.items() if value} for row in rows],
            # Only a daemon knows which destinations still need the stream's alerts.
            "max_length": MAX_STREAM_LENGTH if self._holder else 2**31,
            "max_undelivered_length": MAX_UNDELIVERED_STREAM_LENGTH,
        }
        keys = [self._keys.alerts, self._keys.open_alerts, self._state_key, *self._history_keys[:2]]
        keys += map(self.get_cursor_key, destinations)
        [dropped_counts] = self.connection.run_scripts([ScriptCall("alerts", keys, args)])
        if dropped_counts is None:
            return None
        self.overflow_counts.update(dict(zip(destinations, dropped_counts, strict=True)))
        return next_revision


def _serialize_alert(alert: Alert) -> dict[str, object]:
    fields = alert.to_redis_fields()
    is_open = alert.state == "open"
    return {
        "episode": alert.episode,
        "is_open": is_open,
        "fields": [item for pair in fields.items() for item in pair],
        # The open alerts are a documented key, with every field. The history omits empty ones to save memory.
        "json": json.dumps({k: v for k, v in fields.items() if v or is_open}, separators=(",", ":")),
        "members": alert_history.format_index_members(alert),
    }
