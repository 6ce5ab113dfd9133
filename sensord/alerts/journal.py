"""A copy of the open alerts on disk, from which they are closed if Redis loses its data."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from sensord.alerts.state_store import AlertStateStore
from sensord.domain.alert import Alert, close_alert
from sensord.util.files import write_atomically
from sensord.util.formatting import format_count
from sensord.util.serialization import StoredModel

log = logging.getLogger(__name__)

JOURNAL_FILE = "open-alerts.json"


class _Snapshot(StoredModel):
    version: Literal[1] = Field(default=1, alias="version")
    generation: str = Field(default="", alias="generation")  # From `AlertStateStore.initialize_history`.
    alerts: tuple[Alert, ...] = Field(default=(), alias="alerts")


class OpenAlertJournal:
    """Holds the alerts that were open when this daemon last had the lease. `path=None` keeps no file."""

    def __init__(self, store: AlertStateStore, path: Path | None) -> None:
        self._store, self._path, self._snapshot = store, path, _Snapshot()
        try:
            if path and path.exists():
                self._snapshot = _Snapshot.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            log.warning("ignoring %s, which cannot be read: %s", path, error)

    @property
    def alerts(self) -> Sequence[Alert]:
        return self._snapshot.alerts

    def close_lost_alerts(self) -> None:
        """Publish a closing record for each alert, if Redis has lost its data since they were recorded."""
        if (generation := self._store.initialize_history()) == self._snapshot.generation:
            return
        if alerts := self._snapshot.alerts:
            now_ms = self._store.connection.get_time_ms()
            self._store.append_alerts([close_alert(alert, "reset", now_ms) for alert in alerts])
            log.warning("Redis has lost its data: closed %s", format_count(len(alerts), "open alert"))
        self._save_snapshot(_Snapshot(generation=generation))

    def record_open_alerts(self, alerts: Sequence[Alert]) -> None:
        self._save_snapshot(
            _Snapshot.model_construct(generation=self._snapshot.generation, alerts=tuple(alerts))
        )

    def update_open_alerts(self, changes: Sequence[Alert]) -> None:
        """Apply openings, updates and closings, in order."""
        latest = {alert.episode: alert for alert in (*self.alerts, *changes)}
        self.record_open_alerts([alert for alert in latest.values() if alert.state == "open"])

    def _save_snapshot(self, snapshot: _Snapshot) -> None:
        previous, self._snapshot = self._snapshot, snapshot
        # Level updates are not worth a disk write.
        if self._path and {a.episode for a in previous.alerts} != {a.episode for a in snapshot.alerts}:
            try:
                with write_atomically(self._path) as temporary_path:
                    temporary_path.write_text(snapshot.model_dump_json(), encoding="utf-8")
            except OSError as error:  # A full disk must not stop the alerts.
                log.warning("cannot write %s: %s", self._path, error)
