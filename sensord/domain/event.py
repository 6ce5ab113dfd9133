"""The event type: one occurrence of a tag, with its own levels."""

from dataclasses import dataclass

# The field names in JSON and CSV, in order. Each names an attribute of Event.
EVENT_FIELDS = (
    "sensor_id", "tag", "started_at", "ended_at", "probability", "laeq", "lamax", "sel",
    "laeq_dbfs", "lamax_dbfs", "sel_dbfs", "measured_s", "conditions",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Event:
    """Times are Unix milliseconds. Levels in dB SPL are None unless the whole event is calibrated."""

    sensor_id: str
    tag: str  # A key, such as "coarse.dog".
    started_at: int
    ended_at: int
    probability: float  # The maximum over the event's segments.
    laeq: float | None
    lamax: float | None  # LAFmax.
    sel: float | None
    laeq_dbfs: float
    lamax_dbfs: float
    sel_dbfs: float
    measured_s: float  # The time that the levels cover: the duration less gaps between and within segments.
    conditions: tuple[str, ...] = ()  # Any of wind, rain and clipped.

    @property
    def duration_s(self) -> float:
        return (self.ended_at - self.started_at) / 1000

    def to_json_object(self) -> dict[str, object]:
        """Return EVENT_FIELDS, with the conditions comma-separated."""
        return {name: getattr(self, name) for name in EVENT_FIELDS} | {
            "conditions": ",".join(self.conditions)
        }
