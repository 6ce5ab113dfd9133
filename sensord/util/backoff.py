"""Exponential backoff for retry loops."""

import random


class ExponentialBackoff:
    """Delays grow by `factor` from `initial_s` to `max_s`. `jitter` scales each by a random 0.5 to 1."""

    def __init__(self, initial_s: float, max_s: float, *, factor: float = 2, jitter: bool = False) -> None:
        self._initial_s, self._max_s, self._factor, self._jitter = initial_s, max_s, factor, jitter
        self.reset()

    def reset(self) -> None:
        """Restart from `initial_s`, after a successful attempt."""
        self.failure_count, self._delay_s = 0, 0.0

    def record_failure(self, max_s: float | None = None) -> float:
        """Return the delay in seconds before the next attempt. `max_s` overrides the limit for this call."""
        self.failure_count += 1
        self._delay_s = min(self._factor * self._delay_s or self._initial_s, max_s or self._max_s)
        return self._delay_s * random.uniform(0.5, 1) if self._jitter else self._delay_s
