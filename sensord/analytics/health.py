"""The sensor-health rule that `sensord status`, the HTTP API and the dashboard share."""

from collections.abc import Sequence
from dataclasses import dataclass

from sensord.domain.entry import Entry, Rejection

FAULT_FLAGS = ("silent", "clipped", "clock", "truncated", "dropout", "time_unknown")
MAX_MISSING_RATIO = 0.05


@dataclass(frozen=True, slots=True)
class SensorState:
    """A sensor's current state. `missing` and `counted` count `seq` values over the entry retention."""

    sensor_id: str
    heard_at: int  # When the last entry was received, in Unix milliseconds.
    latest: Entry | None
    timezone: str
    quiet: bool  # No entry was received for `quiet_s`.
    missing: int
    counted: int
    clock_step_ms: int = 0  # Negative if the clock stepped back. `latest` is then the last entry received.


@dataclass(frozen=True, slots=True)
class SensorHealth:
    """A sensor that is stored, configured or rejected. The rejections are those of the last 24 hours."""

    sensor_id: str
    state: SensorState | None
    faults: list[str]
    last_rejection: Rejection | None
    rejection_count: int


def is_stale(state: SensorState, now_ms: float, quiet_s: float) -> bool:
    """Return whether the sensor has no recent recording. One that sends a backlog is stale but not quiet."""
    entry = state.latest
    return state.quiet or entry is None or now_ms - entry.recorded_at > 1000 * (quiet_s + entry.duration)


def find_faults(state: SensorState, now_ms: float, quiet_s: float) -> list[str]:
    """Return the sensor's fault codes, which are empty if it is healthy. "imported" needs no attention."""
    if state.latest and "imported" in state.latest.flags:
        return ["imported"]
    if state.quiet:
        return ["quiet"]
    if state.latest is None:
        return ["no_entry"]
    if state.clock_step_ms:
        return ["clock"]
    if is_stale(state, now_ms, quiet_s):
        return ["stale"]
    faults = [flag for flag in FAULT_FLAGS if flag in state.latest.flags]
    return [*faults, "losing_segments"] if state.missing > MAX_MISSING_RATIO * state.counted else faults


def assess_sensor(
    sensor_id: str, state: SensorState | None, rejections: Sequence[Rejection], now_ms: float, quiet_s: float
) -> SensorHealth:
    """Return a sensor's health, which can also be "rejected" or "never heard". `rejections` is sorted."""
    last_rejection = rejections[-1] if rejections else None
    if last_rejection and (state is None or (state.quiet and last_rejection.received_at > state.heard_at)):
        faults = ["rejected"]
    else:
        faults = ["never heard"] if state is None else find_faults(state, now_ms, quiet_s)
    return SensorHealth(sensor_id, state, faults, last_rejection, len(rejections))
