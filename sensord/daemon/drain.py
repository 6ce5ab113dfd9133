"""Drains a running or stopped daemon, so that it can be removed without losing messages."""

import time

from sensord.daemon.state_directory import DRAIN_REQUEST_FILE, is_daemon_running
from sensord.settings import Settings
from sensord.subscriber.session import read_session_record
from sensord.util.errors import SensordError, SettingsError

POLL_INTERVAL_S = 0.2


def resolve_client_id(settings: Settings) -> str:
    """Return the client id to drain. Raise SettingsError if `settings` do not match the state directory."""
    state_dir, client_id = settings.state_dir, settings.client_id
    record, is_running = read_session_record(state_dir), is_daemon_running(state_dir)
    if record is None and not (settings.name or is_running):
        raise SettingsError(f"no daemon has run in {state_dir}: pass its --state-dir or its --name")
    if record and record.name != client_id and (settings.name or not is_running):
        raise SettingsError(f"{state_dir} belongs to {record.name}, not {client_id}: check --name")
    return record.name if record else client_id


def drain_daemon(settings: Settings, client_id: str) -> None:
    """Block until the daemon has drained. If it is not running, run it in this process."""
    if is_daemon_running(settings.state_dir):
        (request_path := settings.state_dir / DRAIN_REQUEST_FILE).touch()
        while request_path.exists() and is_daemon_running(settings.state_dir):
            time.sleep(POLL_INTERVAL_S)
        if request_path.exists():
            raise SensordError(f"{client_id} stopped before it had drained: start it, or rerun this command")
        return

    from sensord.daemon.lifecycle import open_daemon  # Slow to import, and unused for a running daemon.

    with open_daemon(lambda: settings, settings, None) as daemon:
        daemon.run({}, until_drained=True)
    if not daemon.drained:
        raise SensordError(f"{client_id} has not finished draining: rerun this command")
    if not daemon.subscriber.session.resumed_at_startup:
        raise SensordError(
            f"{settings.mqtt_url} had no session named {client_id}: "
            "it has expired or was already drained, or --name or --mqtt-url is wrong"
        )
