"""Detects whether messages come from the broker's queue, which MQTT does not signal.

A message with no timestamp is filed at its arrival time, which is wrong if it waited in that queue.
"""

import time
from collections import defaultdict
from dataclasses import dataclass, field, replace

from sensord.domain.entry import Entry, Outcome

INTERVAL_S = 1.0
MIN_IDLE_FRACTION = 0.05
# A backlog fills the broker's in-flight window: 10 messages on RabbitMQ, and at least 128 on Mosquitto.
MIN_FULL_WINDOW_COUNT, MAX_FULL_WINDOW_COUNT, FULL_WINDOW_FRACTION = 8, 100, 0.8
MAX_EXCESS_AUDIO_S = 30
ARRIVAL_TIME_FLAGS = frozenset({"time_estimated", "clock"})


@dataclass(slots=True)
class OutageBacklog:
    """The duration of each sensor's audio that was queued while the daemon was disconnected."""

    audio_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def flag_unknown_time(self, outcome: Outcome, queued_since_ms: int) -> Outcome:
        """Flag an entry with no timestamp if its sensor has queued more audio than fits into the outage."""
        if not isinstance(outcome, Entry) or ARRIVAL_TIME_FLAGS.isdisjoint(outcome.flags):
            return outcome
        excess_s = self.audio_s[outcome.sensor_id] - (outcome.received_at - queued_since_ms) / 1000
        self.audio_s[outcome.sensor_id] += outcome.duration
        if excess_s <= MAX_EXCESS_AUDIO_S or "time_unknown" in outcome.flags:
            return outcome
        return replace(outcome, flags=(*outcome.flags, "time_unknown"))


class BacklogTracker:
    """The daemon is caught up in an interval in which it waits for input, and the window is never full."""

    def __init__(self, caught_up_at_ms: int) -> None:
        self.caught_up_at_ms = caught_up_at_ms  # Every message published earlier has been received.
        self.outage: OutageBacklog | None = None  # Set from a resumed session until it is caught up.
        self._max_in_flight_count = 0
        self.start_interval(0)

    @property
    def lag_s(self) -> float:
        """An upper bound on the time that a message which arrives now has waited at the broker."""
        return time.time() - self.caught_up_at_ms / 1000

    def start_connection(self, *, session_present: bool) -> None:
        self._max_in_flight_count = 0
        self.outage = (self.outage or OutageBacklog()) if session_present else None
        self.start_interval(0)
        if not session_present:
            self.caught_up_at_ms = self._started_at_ms

    def start_interval(self, in_flight_count: int) -> None:
        """Discard the current interval's observations."""
        self._started_at_s, self._started_at_ms = time.monotonic(), time.time_ns() // 10**6
        self._peak_count, self._idle_s, self._was_throttled = in_flight_count, 0.0, False

    def record_idle_time(self, duration_s: float) -> None:
        """Count time spent waiting for the start of a packet."""
        self._idle_s += duration_s

    def record_throttling(self) -> None:
        """Note that the daemon has stopped reading, or the broker has stopped sending."""
        self._was_throttled = True

    def check_caught_up(self, in_flight_count: int) -> bool:
        """Call after each message, and at least once per INTERVAL_S. Return True if the time advanced."""
        self._peak_count = max(self._peak_count, in_flight_count)
        if (elapsed_s := time.monotonic() - self._started_at_s) < INTERVAL_S:
            return False
        self._max_in_flight_count = max(self._max_in_flight_count, self._peak_count)
        full_count = min(FULL_WINDOW_FRACTION * self._max_in_flight_count, MAX_FULL_WINDOW_COUNT)
        is_window_full = self._was_throttled or self._peak_count >= max(full_count, MIN_FULL_WINDOW_COUNT)
        if is_caught_up := not is_window_full and self._idle_s >= MIN_IDLE_FRACTION * elapsed_s:
            self.caught_up_at_ms, self.outage = self._started_at_ms, None
        self.start_interval(in_flight_count)
        return is_caught_up
