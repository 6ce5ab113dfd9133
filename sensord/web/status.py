"""The JSON form of the sensors' health, the alerts and the daemon's status."""

from contextlib import suppress

from sensord.analytics.health import SensorHealth, is_stale
from sensord.domain.alert import Alert
from sensord.settings import Settings
from sensord.store.connection import RedisConnection, StoreUnavailable
from sensord.store.daemons import DaemonStatus, read_daemon_statuses
from sensord.web.parameters import get_now_ms

LATEST_ENTRY_FIELDS = ("recorded_at", "latitude", "longitude", "laeq", "laeq_dbfs")
REJECTION_FIELDS = ("reason", "detail", "received_at")


def serialize_sensor_health(health: SensorHealth, settings: Settings) -> dict[str, object]:
    """A sensor without entries has its configured position and time zone, and null `heard_at`."""
    state, rejection, now_ms = health.state, health.last_rejection, get_now_ms()
    sensor, entry = settings.get_sensor(health.sensor_id), state.latest if state else None
    fields = {name: entry and getattr(entry, name) for name in LATEST_ENTRY_FIELDS}
    if state is None:
        sensor = sensor.apply_changes(now_ms, settings.get_sensor_timezone(health.sensor_id))
        fields |= {"latitude": sensor.latitude, "longitude": sensor.longitude}
    return {
        "sensor_id": health.sensor_id,
        "label": sensor.label,
        "timezone": state.timezone if state else str(settings.get_sensor_timezone(health.sensor_id)),
        "heard_at": state and state.heard_at,
        "quiet": state is None or state.quiet,
        "stale": state is None or is_stale(state, now_ms, settings.quiet_s),
        "faults": health.faults,
        "missing": state.missing if state else 0,
        "counted": state.counted if state else 0,
        "rejected": health.rejection_count,
        "last_rejection": rejection and {name: getattr(rejection, name) for name in REJECTION_FIELDS},
        **fields,
        "flags": entry.flags if entry else (),
        "present": entry.present if entry else (),
    }


def serialize_alert(alert: Alert, settings: Settings, timezone: str) -> dict[str, object]:
    """Use the sensor's current label, and its `timezone` if the record has none (format version 1)."""
    label = settings.get_sensor(alert.sensor_id).label or alert.label
    return alert.to_json_object() | {"label": label, "timezone": alert.timezone or timezone}


def build_daemon_status(status: DaemonStatus | None, connection: RedisConnection) -> dict[str, object]:
    """Return the model in service, and every reason why new segments are not reaching Redis.

    `status` comes from this process, because a full or unreachable Redis cannot store a current one.
    """
    status = status or DaemonStatus(name="", client_id="")
    causes = {"MQTT broker": status.broker_error, "Redis": status.redis_error, "Outbox": status.storage_error}
    errors = [f"{component}: {error}" for component, error in causes.items() if error]
    if status.group:
        with suppress(StoreUnavailable):
            errors += [
                f"Daemon {member.name}: {member.error}"
                for member in read_daemon_statuses(connection)
                if member.group == status.group and member.client_id != status.client_id and member.error
            ]
    details = status.model_dump(include={"model", "device", "outbox_count", "warnings"})
    return {"now": get_now_ms(), **details, "errors": errors}
