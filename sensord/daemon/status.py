"""Reports the daemon's status to Redis, as a heartbeat."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sensord.settings import Settings
from sensord.store.connection import RedisConnection, StoreUnavailable
from sensord.store.daemons import (
    REPORT_INTERVAL_S,
    DaemonStatus,
    delete_daemon_status,
    read_daemon_statuses,
    write_daemon_status,
)

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.5


def report_status(
    settings: Settings,
    get_status: Callable[[], DaemonStatus],
    is_drained: Callable[[], bool],
    stop_event: threading.Event,
    record_heartbeat: Callable[[], None],
) -> None:
    """Write the status whenever it changes, and at least every REPORT_INTERVAL_S, until `stop_event`."""
    with RedisConnection(settings) as connection:

        def write_status(status: DaemonStatus) -> None:
            if is_drained():
                delete_daemon_status(connection, status.client_id)
            else:
                write_daemon_status(connection, status)

        reported_status, reported_at_s = None, 0.0
        while not stop_event.is_set():
            record_heartbeat()
            status = get_status()
            if status != reported_status or time.monotonic() - reported_at_s >= REPORT_INTERVAL_S:
                with suppress(StoreUnavailable):  # The writer reports the outage.
                    write_status(status)
                    if reported_status is None:
                        _check_other_daemons(connection, status)
                    reported_status, reported_at_s = status, time.monotonic()
            stop_event.wait(POLL_INTERVAL_S)
        with suppress(StoreUnavailable):
            write_status(get_status().model_copy(update={"is_running": False, "ingesting_since": None}))


def _check_other_daemons(connection: RedisConnection, own_status: DaemonStatus) -> None:
    """Warn about the sessions of stopped daemons, and delete the records of expired ones."""
    statuses = {status.client_id: status for status in read_daemon_statuses(connection)}
    for status in read_daemon_statuses(connection, include_expired=True):
        if status.client_id not in statuses:
            delete_daemon_status(connection, status.client_id)
        elif not status.is_running and not (status.group and status.group == own_status.group):
            log.warning(
                "the broker may still queue messages for the stopped daemon %s: if it will not be restarted, "
                "consume them with `sensord drain --name %s` and an empty --state-dir",
                status.name,
                status.client_id,
            )
