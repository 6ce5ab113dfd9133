"""Timestamps for the segments of a stream, from their sample counts and arrival times."""

import logging
import time
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from sensord.domain.pcm import PcmFormat

log = logging.getLogger(__name__)

MAX_LATENESS_S, MAX_EARLINESS_S = 2.0, 5.0
MAX_SLEW_RATE = 0.001  # Ten times the drift of a low-grade crystal oscillator.
MAX_STEADY_RATE_ERROR = 0.02  # A source that delivers faster than this is still emptying its buffer.
MAX_HOLD_S, MAX_HELD_BYTES = 120, 64 * 2**20


def get_uptime_s() -> float:
    """Return the time since boot. Unlike the wall clock, it does not step when NTP first synchronizes."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def get_boot_time_s() -> float:
    """Return the Unix time of the boot, which changes only when the wall clock steps."""
    return time.time() - get_uptime_s()


@dataclass(frozen=True, slots=True)
class RawSegment:
    pcm: bytes
    pcm_format: PcmFormat
    duration_s: float
    received_at_s: float  # The uptime at which the last sample arrived.


class StampedSegment(NamedTuple):
    raw: RawSegment
    start_s: float  # Unix time.
    gap_s: float  # The duration of the audio that was lost before this segment.


class StreamClock:
    """Timestamps segments by sample count, slewed toward the system clock unless `start_s` is given.

    A late segment means either that samples were lost, or that the source stalled and will deliver its
    buffer next. Only later arrivals distinguish the two, so late segments are held until then.
    """

    def __init__(self, start_s: float | None = None) -> None:
        self._is_live, self._next_start_s = start_s is None, start_s  # Uptime if live, else Unix time.
        self._boot_time_s = get_boot_time_s() if self._is_live else 0.0
        self._held: list[RawSegment] = []
        self._is_interrupted = False

    def add_segment(self, segment: RawSegment) -> list[StampedSegment]:
        """Return the segments whose times are now known, in order."""
        self._held.append(segment)
        *earlier_s, lateness_s = self._compute_lateness_s()
        is_steady = (
            earlier_s and abs(lateness_s - earlier_s[-1]) <= MAX_STEADY_RATE_ERROR * segment.duration_s
        )
        is_full = sum(len(held.pcm) for held in self._held) > MAX_HELD_BYTES
        if lateness_s <= MAX_LATENESS_S or is_steady or is_full or self._is_interrupted:
            return self.release_segments()
        return self.release_expired_segments(segment.received_at_s)

    def release_expired_segments(self, uptime_s: float) -> list[StampedSegment]:
        """Return the held segments once the oldest has waited for `MAX_HOLD_S`."""
        return (
            self.release_segments()
            if self._held and uptime_s - self._held[0].received_at_s > MAX_HOLD_S
            else []
        )

    def release_segments(self) -> list[StampedSegment]:
        """Return the held segments. Each is as late as its own arrival and all later arrivals allow."""
        if self._is_live and abs(get_boot_time_s() - self._boot_time_s) > 0.1:
            self._boot_time_s = get_boot_time_s()
        stamped = []
        while self._held:
            lateness_s = self._compute_lateness_s()
            stamped.append(
                self._stamp_segment(self._held.pop(0), min(lateness_s[0], max(min(lateness_s), 0)))
            )
        return stamped

    def mark_interruption(self) -> None:
        """Declare that the next segment does not continue the previous one, as after a reconnection."""
        self._is_interrupted = self._next_start_s is not None

    def _compute_lateness_s(self) -> list[float]:
        """Return how long after its contiguous end time each held segment arrived."""
        if self._next_start_s is None:
            self._next_start_s = self._held[0].received_at_s - self._held[0].duration_s
        offsets_s = accumulate(segment.duration_s for segment in self._held)
        return [
            segment.received_at_s - self._next_start_s - offset_s if self._is_live else 0
            for segment, offset_s in zip(self._held, offsets_s, strict=True)
        ]

    def _stamp_segment(self, segment: RawSegment, error_s: float) -> StampedSegment:
        gap_s, max_slew_s = 0.0, MAX_SLEW_RATE * segment.duration_s
        if error_s > MAX_LATENESS_S or (self._is_interrupted and error_s > 0):
            log.warning("%.1f s of audio are missing from the stream", gap_s := error_s)
        elif error_s < -MAX_EARLINESS_S:
            log.warning(
                "the stream is %.0f s ahead of the system clock, resynchronizing; if this repeats, "
                "check --sample-rate and --channels, or pass --recorded-at for a recording",
                -error_s,
            )
        else:
            error_s = max(-max_slew_s, min(max_slew_s, error_s))
        start_s = (self._next_start_s or 0) + error_s
        self._next_start_s, self._is_interrupted = start_s + segment.duration_s, False
        return StampedSegment(segment, self._boot_time_s + start_s, gap_s)
