"""Measures the broker's in-flight window, which MQTT 5 does not report if it is below Receive Maximum."""

import time

MIN_STALL_S = 3.0
MAX_RESUME_DELAY_S = 0.5


class WindowEstimator:
    """The window is full if delivery stops twice at one unacknowledged count, and a PUBACK resumes it."""

    def __init__(self) -> None:
        self.size: int | None = None
        self._suspected_size = self._last_count = 0
        self._last_message_at_s = 0.0

    def record_message(self, unacknowledged_count: int, acknowledged_at_s: float) -> None:
        """Call after each message. `acknowledged_at_s` is the monotonic time of the last PUBACK."""
        now_s = time.monotonic()
        if now_s - self._last_message_at_s >= MIN_STALL_S:
            was_stalled = now_s - acknowledged_at_s <= MAX_RESUME_DELAY_S
            if was_stalled and self._last_count == self._suspected_size > 1:
                self.size = self._last_count
            self._suspected_size = self._last_count if was_stalled else 0
        if self.size and unacknowledged_count > self.size:
            self.size = None
        self._last_count, self._last_message_at_s = unacknowledged_count, now_s
