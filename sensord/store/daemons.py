"""The status that each daemon reports to Redis: its liveness, client id, model and current faults."""

from contextlib import suppress

from pydantic import BaseModel, ConfigDict, ValidationError

from sensord.store.connection import RedisConnection, ScriptCall, execute_ignoring_wrong_type

REPORT_INTERVAL_S = 5
HEARTBEAT_TIMEOUT_MS = 30_000


class DaemonStatus(BaseModel):
    """One daemon's state. Times are Unix milliseconds. The field names are the stored keys."""

    model_config = ConfigDict(frozen=True)

    version: int = 1
    name: str  # For display: the `name` setting, or else HOST:PORT.
    client_id: str  # Allows a session takeover, so it must not appear in the HTTP API or in alerts.
    group: str | None = None
    host: str = ""
    state_dir: str = ""
    model: str = ""
    device: str = ""
    broker_error: str | None = None  # Why it is not subscribed.
    redis_error: str | None = None  # Why its last write to Redis failed.
    storage_error: str | None = None  # Why neither Redis nor the outbox accepts its results.
    warnings: tuple[str, ...] = ()  # Recent or expected losses of data.
    outbox_count: int = 0
    ingesting_since: int | None = None  # Since when it has been subscribed, and without a backlog.
    reported_at: int = 0  # On the Redis server's clock.
    session_expiry_ms: int = 7 * 86_400_000
    is_running: bool = True  # False after a shutdown, or HEARTBEAT_TIMEOUT_MS without a report.

    @property
    def error(self) -> str | None:
        """Why messages that are routed to this daemon do not reach Redis, or None."""
        if not self.is_running:
            return "the daemon is not running"
        return self.storage_error or self.broker_error or self.redis_error


def write_daemon_status(connection: RedisConnection, status: DaemonStatus) -> None:
    """Store `status`, with the server's time as `reported_at`."""
    text = status.model_copy(update={"reported_at": connection.get_time_ms()}).model_dump_json()
    call = ScriptCall.from_command(_get_key(connection), "hash", "HSET", status.client_id, text)
    connection.run_scripts([call])


def delete_daemon_status(connection: RedisConnection, client_id: str) -> None:
    """Remove a daemon whose MQTT session has ended."""
    connection.run_scripts([ScriptCall.from_command(_get_key(connection), "hash", "HDEL", client_id)])


def read_daemon_statuses(connection: RedisConnection, *, include_expired: bool = False) -> list[DaemonStatus]:
    """Return the daemons by name, without those that have been down for longer than their session expiry."""
    with connection.use_pipeline() as pipeline:
        pipeline.hgetall(_get_key(connection))
        [records] = execute_ignoring_wrong_type(pipeline, {})
    now_ms, statuses = connection.get_time_ms(), []
    for text in records.values():
        with suppress(ValidationError):
            status = DaemonStatus.model_validate_json(text)
            age_ms = now_ms - status.reported_at
            is_running = status.is_running and age_ms <= HEARTBEAT_TIMEOUT_MS
            if include_expired or age_ms <= max(status.session_expiry_ms, HEARTBEAT_TIMEOUT_MS):
                statuses.append(status.model_copy(update={"is_running": is_running}))
    return sorted(statuses, key=lambda status: status.name)


def _get_key(connection: RedisConnection) -> str:
    return f"{connection.keys.prefix}:daemons"
