"""Tracks the daemon's MQTT session, and detects session loss, takeover and dropped messages."""

import logging
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from sensord.util.files import write_atomically

log = logging.getLogger(__name__)

SESSION_FILE = "session.json"
MAX_SESSION_TAKEOVER_COUNT = 3


class SessionRecord(BaseModel):
    """A client id's subscriptions, and the broker's last dropped total. The aliases are the stored keys."""

    version: Literal[1] = Field(1, alias="version")
    name: str = Field(alias="name")
    filters: list[str] = Field([], alias="filters")
    dropped_total: int | None = Field(None, alias="dropped")


def read_session_record(state_dir: Path) -> SessionRecord | None:
    """Return the record in `state_dir`, or None if it is missing or invalid."""
    try:
        return SessionRecord.model_validate_json((state_dir / SESSION_FILE).read_bytes())
    except (OSError, ValidationError):
        return None


class SessionTracker:
    """Compares the broker's state with a record on disk, which also detects losses during downtime."""

    def __init__(self, client_id: str, state_dir: Path) -> None:
        self.connection_count = self.lost_count = self.takeover_count = self.broker_dropped_count = 0
        self.resumed_at_startup = False
        self._path, self._short_connection_count = state_dir / SESSION_FILE, 0
        record = read_session_record(state_dir)
        if record and record.name != client_id and record.filters:
            log.warning(
                "the broker may still queue messages for %s, this daemon's previous name: consume them "
                "with `sensord drain`, that --name and an empty --state-dir",
                record.name,
            )
        self.record = record if record and record.name == client_id else SessionRecord(name=client_id)

    def set_filters(self, filters: list[str]) -> None:
        """Persist the session's current subscriptions."""
        if self.record.filters != filters:
            self.record.filters = filters
            self._save_record()

    def record_connect(self, *, session_present: bool) -> None:
        """Count an accepted connection, and report a lost session."""
        self.resumed_at_startup = self.resumed_at_startup if self.connection_count else session_present
        self.connection_count += 1
        if not session_present and self.record.filters:
            self.lost_count += 1
            log.error(
                "the broker has lost the session of %s, including its queue and all messages published "
                "since: enable the broker's persistence, or raise session_days",
                self.record.name,
            )

    def record_disconnect(self, reason: str, *, short_lived: bool) -> None:
        """Detect a takeover. Mosquitto 2.0 sends no reason code, so consecutive short connections count."""
        self._short_connection_count = self._short_connection_count + 1 if short_lived else 0
        if self._short_connection_count >= MAX_SESSION_TAKEOVER_COUNT or "taken over" in reason:
            self.takeover_count += 1
            self._short_connection_count = 0
            log.error(
                "probable session takeover by another client with the id %s: "
                "give each daemon its own --name, and the same --group",
                self.record.name,
            )

    def record_dropped_total(self, total: int) -> None:
        """Update from the broker's counter of dropped messages, which resets to 0 when it restarts."""
        if total == (previous := self.record.dropped_total):
            return
        if previous is not None and (increase := total - previous if total > previous else total):
            self.broker_dropped_count += increase
            log.error(
                "the broker dropped %d messages for this or another client: "
                "raise its max_queued_messages and max_queued_bytes",
                increase,
            )
        self.record.dropped_total = total
        self._save_record()

    def _save_record(self) -> None:
        try:
            with write_atomically(self._path) as temporary_path:
                temporary_path.write_text(self.record.model_dump_json(by_alias=True))
        except OSError as error:  # A full disk must not stop ingestion.
            log.warning("cannot write %s: %s", self._path, error.strerror)
