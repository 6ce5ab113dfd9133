"""The state directory's lock, client id file and drain request."""

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from secrets import token_hex

from sensord.settings import CLIENT_ID_FILE, Settings
from sensord.store.connection import RedisConnection, StoreUnavailable
from sensord.store.daemons import read_daemon_statuses
from sensord.subscriber.session import read_session_record
from sensord.util.errors import SensordError
from sensord.util.files import acquire_lock, is_locked, write_atomically

LOCK_FILE = "lock"
JOURNAL_FILE = "logbook"
DRAIN_REQUEST_FILE = "drain"  # `sensord drain` creates it, and the daemon removes it once drained.


@contextmanager
def open_state_directory(settings: Settings) -> Iterator[None]:
    """Create `state_dir`, lock it against other daemons, and save the client id."""
    directory = settings.state_dir
    busy_message = f"another daemon is using {directory}: give each its own --state-dir and --http"
    with ExitStack() as stack:
        try:
            directory.mkdir(0o750, parents=True, exist_ok=True)
            stack.enter_context(acquire_lock(directory / LOCK_FILE, busy_message=busy_message))
            save_client_id(settings, partial(_recover_client_id, settings))
        except OSError as error:
            raise SensordError(f"cannot use {directory}: {error.strerror}. Set --state-dir.") from None
        yield


def save_client_id(settings: Settings, recover_id: Callable[[], str | None] = lambda: None) -> None:
    """Save the client id as the default for `state_dir`. A new directory gets a random one.

    Any client that connects with the daemon's id can erase its backlog, so the id must not be guessable.
    """
    saved_id = ""
    with suppress(FileNotFoundError, UnicodeError):
        saved_id = (settings.state_dir / CLIENT_ID_FILE).read_text("utf-8").strip()
    client_id = settings.name or saved_id or recover_id() or f"sensord-{token_hex(7)}"
    if client_id != saved_id:
        try:
            with write_atomically(settings.state_dir / CLIENT_ID_FILE) as temporary_path:
                temporary_path.write_text(f"{client_id}\n", "utf-8")
        except OSError:
            if not settings.name:  # Otherwise the id is stable without the file.
                raise


def _recover_client_id(settings: Settings) -> str | None:
    """Return the id of a daemon that used the same directory on this host before its files were lost."""
    if record := read_session_record(settings.state_dir):
        return record.name
    location = socket.gethostname(), str(settings.state_dir.absolute())
    with suppress(StoreUnavailable), RedisConnection(settings) as connection:
        for status in read_daemon_statuses(connection):
            # A running one is in another container or on another host that has the same name.
            if (status.host, status.state_dir) == location and not status.is_running:
                return status.client_id
    return None


def is_daemon_running(state_dir: Path) -> bool:
    """Return whether a daemon holds the lock of `state_dir`."""
    return is_locked(state_dir / LOCK_FILE)
