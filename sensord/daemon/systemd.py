"""Optional systemd integration: sd_notify messages, and log records with journald priorities."""

import logging
import os
import socket
import sys
from contextlib import suppress

SYSLOG_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}


def notify_systemd(state: str) -> None:
    """Send a state such as READY=1 to the service manager, if there is one."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.setblocking(False)
            sock.sendto(state.encode(), "\0" + address[1:] if address.startswith("@") else address)


class JournalFormatter(logging.Formatter):
    """Prefixes the syslog priority, and omits the timestamp, which journald adds."""

    def format(self, record: logging.LogRecord) -> str:
        return f"<{SYSLOG_PRIORITIES.get(record.levelname, 6)}>{super().format(record)}"


def configure_logging(level: str) -> None:
    """Log to standard error: sensord's records from `level` up, and libraries' from WARNING up."""
    handler, status = logging.StreamHandler(), os.fstat(sys.stderr.fileno())
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    if os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}":
        handler.setFormatter(JournalFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("sensord").setLevel(level.upper())
