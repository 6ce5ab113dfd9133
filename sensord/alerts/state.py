"""Evaluator state and its format in Redis. Aliases are JSON keys, and named tuples are JSON arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter

from sensord.analytics.limits import Span
from sensord.domain.alert import Alert
from sensord.settings.alert_rules import Rule

DAEMON_STATE_ID = ""  # The episodes of daemons are stored under this sensor ID, which no sensor can have.


class RuleMatch(NamedTuple):
    tag: str
    probability: float | None
    laeq: float | None
    laeq_dbfs: float
    lamax: float | None = None
    lamax_dbfs: float | None = None  # None in format version 1.


class EvaluatedSegment(NamedTuple):
    start: int
    end: int
    match: RuleMatch | None


class OutOfOrderRun(NamedTuple):
    """A run of consecutive segments that predate the window: a backlog, or a clock that stepped back."""

    received_at: int  # This and `recorded_at` are those of the first segment.
    recorded_at: int
    segment_count: int


@dataclass
class RuleState:
    """The state of one rule on one sensor. `late_span` covers the out-of-order matches pending replay."""

    window: Annotated[list[EvaluatedSegment], Field(alias="window")] = field(default_factory=list)
    # The write time of the last segment that entered the window. For a `quiet_s` rule that lists the sensor,
    # the first last-seen time that the rule found, which distinguishes a retired sensor from a new one.
    updated_at: Annotated[int, Field(alias="fed_at")] = 0
    open_alert: Annotated[Alert | None, Field(alias="open")] = None  # With the end and maxima so far.
    closed_spans: Annotated[list[Span], Field(alias="past")] = field(default_factory=list)
    late_span: Annotated[Span | None, Field(alias="late")] = None
    late_updated_at: Annotated[int, Field(alias="late_at")] = 0
    out_of_order_run: Annotated[OutOfOrderRun | None, Field(alias="rewind")] = None


class PendingPeriod(NamedTuple):
    end: int
    updated_at: int  # The write time of the period's last entry, or when the period became pending.
    has_entry: bool  # False for a period that is pending only because it adjoins another.


@dataclass
class LimitEpisode:
    alert: Annotated[Alert, Field(alias="alert")]  # With the end and maxima so far.
    end: Annotated[int, Field(alias="end")]  # The end of the last period that exceeds the limit.


@dataclass
class LimitState:
    """The state of one limit rule on one sensor. A backlog can open several `episodes` at once."""

    # By the period's start.
    pending: Annotated[dict[int, PendingPeriod], Field(alias="pending")] = field(default_factory=dict)
    episodes: Annotated[list[LimitEpisode], Field(alias="open")] = field(default_factory=list)
    closed_spans: Annotated[list[Span], Field(alias="past")] = field(default_factory=list)
    latest_end: Annotated[int, Field(alias="latest_end")] = 0  # Of the last entry written.
    timezone: Annotated[str, Field(alias="timezone")] = "UTC"
    evaluated_at: Annotated[int, Field(alias="evaluated_at")] = 0


@dataclass
class SensorRuleStates:
    cursor: Annotated[str, Field(alias="cursor")] = ""  # The stream ID of the last evaluated entry.
    states: Annotated[dict[str, RuleState], Field(alias="tracks")] = field(default_factory=dict)
    limits: Annotated[dict[str, LimitState], Field(alias="limits")] = field(default_factory=dict)

    def iter_open_alerts(self) -> Iterator[Alert]:
        yield from (state.open_alert for state in self.states.values() if state.open_alert)
        yield from (episode.alert for state in self.limits.values() for episode in state.episodes)

    def select_quiet_markers(self) -> "SensorRuleStates | None":
        """Return only the state by which `quiet_s` rules recognize the sensor as retired, if there is any."""
        states = {
            key: RuleState(updated_at=state.updated_at)
            for key, state in self.states.items()
            if key.startswith("quiet:") and state.updated_at
        }
        return SensorRuleStates(states=states) if states else None


class StateTable:
    """Every sensor's state in memory. The `get_` and `pop_` methods mark a sensor as changed."""

    def __init__(self) -> None:
        self.sensors: dict[str, SensorRuleStates] = {}
        self.dirty_ids: set[str] = set()

    def get_sensor_state(self, sensor_id: str) -> SensorRuleStates:
        self.dirty_ids.add(sensor_id)
        return self.sensors.setdefault(sensor_id, SensorRuleStates())

    def get_rule_state(self, sensor_id: str, key: str) -> RuleState:
        return self.get_sensor_state(sensor_id).states.setdefault(key, RuleState())

    def get_limit_state(self, sensor_id: str, key: str) -> LimitState:
        return self.get_sensor_state(sensor_id).limits.setdefault(key, LimitState())

    def pop_rule_state(self, sensor_id: str, key: str) -> RuleState:
        state = self.get_sensor_state(sensor_id).states.pop(key)
        self._discard_if_empty(sensor_id)
        return state

    def pop_limit_state(self, sensor_id: str, key: str) -> LimitState:
        state = self.get_sensor_state(sensor_id).limits.pop(key)
        self._discard_if_empty(sensor_id)
        return state

    def list_rule_keys(self, sensor_id: str) -> list[str]:
        return list(sensor.states) if (sensor := self.sensors.get(sensor_id)) else []

    def has_open_alert(self, sensor_id: str, key: str) -> bool:
        sensor = self.sensors.get(sensor_id)
        return bool(sensor and key in sensor.states and sensor.states[key].open_alert)

    def has_reported(self, sensor_id: str, key: str) -> bool:
        sensor = self.sensors.get(sensor_id)
        return bool(sensor and key in sensor.states and sensor.states[key].updated_at)

    def _discard_if_empty(self, sensor_id: str) -> None:
        if not (self.sensors[sensor_id].states or self.sensors[sensor_id].limits):
            del self.sensors[sensor_id]


_STATE_ADAPTER = TypeAdapter(SensorRuleStates)


def serialize_sensor_state(sensor: SensorRuleStates) -> str:
    return _STATE_ADAPTER.dump_json(sensor, by_alias=True).decode()


def parse_sensor_state(text: str) -> SensorRuleStates:
    """Parse format version 1 or 2. Version 2 only adds fields."""
    sensor = _STATE_ADAPTER.validate_json(text)
    for key, state in sensor.states.items():
        if state.open_alert and not state.open_alert.kind:
            state.open_alert = replace(
                state.open_alert, kind="quiet" if key.startswith("quiet:") else "sound"
            )
    return sensor


def format_state_key(rule: Rule) -> str:
    """Return the key of the rule's state. It omits the conditions, so an episode survives a rule edit."""
    if rule.period_s:
        return f"limit:{rule.period_s}:{rule.name}"
    return f"{'quiet' if rule.quiet_s else 'sound'}:{rule.name}"


def format_activation_key(rule: Rule) -> str:
    """Return the key of the rule's activation time. Any edit of the rule changes it."""
    # A rule that format version 1 can express keeps its version 1 key.
    additions = (rule.keep_audio, rule.period_s, rule.min_coverage)
    suffix = (
        ""
        if additions == (False, None, 0.5)
        else " keep_audio={} period_s={} min_coverage={}".format(*additions)
    )
    return (
        f"Rule(name={rule.name!r}, sensors={rule.sensors}, during={rule.during}, outside={rule.outside}, "
        f"tag={rule.tag!r}, threshold={rule.threshold}, above_db={rule.above_db}, "
        f"above_dbfs={rule.above_dbfs}, level={rule.level!r}, count={rule.count}, of={rule.of}, "
        f"max_gap_s={rule.max_gap_s}, quiet_s={rule.quiet_s}){suffix}"
    )
