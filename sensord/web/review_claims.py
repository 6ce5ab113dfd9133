"""Leases that give concurrent reviewers different clips."""

import time
from collections.abc import Sequence
from threading import Lock

LEASE_S = 90  # The page renews its lease every few seconds, or once a minute in a background tab.
MAX_REVIEWER_COUNT = 1000


class ClipClaims:
    """At most one claim per reviewer. Claims are advisory: the revision check is what protects labels."""

    def __init__(self) -> None:
        self._claims: dict[str, tuple[str, float]] = {}  # The clip name and the expiry time, by reviewer.
        self._lock = Lock()

    def claim_clip(self, reviewer: str, names: Sequence[str], current_name: str | None) -> str | None:
        """Renew `current_name` if given, else claim the first of `names` that no other reviewer holds."""
        with self._lock:
            now_s, recent_claims = time.monotonic(), list(self._claims.items())[-MAX_REVIEWER_COUNT:]
            self._claims = {
                key: claim for key, claim in recent_claims if key != reviewer and claim[1] > now_s
            }
            claimed_names = {name for name, _ in self._claims.values()}
            if name := current_name or next((name for name in names if name not in claimed_names), None):
                self._claims[reviewer] = name, now_s + LEASE_S
            return name
