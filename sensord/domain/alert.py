"""The alert type: the state of an episode, as stored in Redis and delivered to webhooks and MQTT."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from sensord.domain.timezones import parse_timezone, to_local_time

AlertKind = Literal["sound", "limit", "quiet", "daemon", ""]  # Empty in format version 1.
CloseReason = Literal["ended", "no_data", "clock", "removed", "reset"]

_CLOSE_DESCRIPTIONS = {
    "ended": "ended",
    "no_data": "closed because the audio stopped",
    "clock": "closed because the sensor's clock stepped back",
    "removed": "closed because its rule or sensor was removed",
    "reset": "closed because Redis lost its data",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Alert:
    """Times are recording times in Unix milliseconds. `probability` and the levels are the episode's maxima.

    All of an episode's alerts have the same `episode` ID. `level` is the maximum of the rule's `quantity`, in
    `unit`, and `current_level` is its latest matching value. The aliases are the stored keys.
    """

    episode: Annotated[str, Field(alias="episode")]
    state: Annotated[Literal["open", "closed"], Field(alias="state")]
    rule: Annotated[str, Field(alias="rule")]
    sensor_id: Annotated[str, Field(alias="sensor_id")] = ""  # Empty if `kind` is "daemon".
    started_at: Annotated[int, Field(alias="started_at")]
    ended_at: Annotated[int | None, Field(alias="ended_at")] = None
    tag: Annotated[str, Field(alias="tag")] = ""
    probability: Annotated[float | None, Field(alias="probability")] = None
    laeq: Annotated[float | None, Field(alias="laeq")] = None
    laeq_dbfs: Annotated[float | None, Field(alias="laeq_dbfs")] = None
    late: Annotated[bool, Field(alias="late")] = False  # The episode was detected in a backlog.
    reason: Annotated[CloseReason | Literal[""], Field(alias="reason")] = ""
    message: Annotated[str, Field(alias="message")] = ""

    # Added in format version 2.
    kind: Annotated[AlertKind, Field(alias="kind")] = ""
    label: Annotated[str, Field(alias="label")] = ""
    timezone: Annotated[str, Field(alias="timezone")] = ""
    daemon: Annotated[str, Field(alias="daemon")] = ""
    duration_s: Annotated[float | None, Field(alias="duration_s")] = None
    lamax: Annotated[float | None, Field(alias="lamax")] = None
    lamax_dbfs: Annotated[float | None, Field(alias="lamax_dbfs")] = None
    quantity: Annotated[Literal["laeq", "lamax", ""], Field(alias="quantity")] = ""
    unit: Annotated[Literal["dB", "dBFS", ""], Field(alias="unit")] = ""
    period_s: Annotated[int | None, Field(alias="period_s")] = None
    limit: Annotated[float | None, Field(alias="limit")] = None
    level: Annotated[float | None, Field(alias="level")] = None
    current_level: Annotated[float | None, Field(alias="current_level")] = None

    @property
    def quantity_name(self) -> str:
        """The display name of `quantity`, such as "LAmax" or "LAeq,15min"."""
        return format_quantity_name(self.quantity, self.period_s)

    def to_json_object(self) -> dict[str, object]:
        """Return ALERT_FIELDS, for the HTTP API, exports, webhooks and MQTT."""
        return {**_ALERT_ADAPTER.dump_python(self, by_alias=True), "quantity_name": self.quantity_name}

    def to_redis_fields(self) -> dict[str, str]:
        """Return the fields of a Redis stream entry. None is stored as an empty string."""
        values = self.to_json_object() | {"late": int(self.late)}
        return {key: "" if value is None else str(value) for key, value in values.items()}

    @classmethod
    def from_redis_fields(cls, fields: Mapping[str, str]) -> "Alert":
        """Parse the output of `to_redis_fields`."""
        return _ALERT_ADAPTER.validate_python({key: value for key, value in fields.items() if value})

    @classmethod
    def from_redis_json(cls, text: str) -> "Alert":
        """Parse the output of `to_redis_fields`, serialized as a JSON object."""
        return cls.from_redis_fields(json.loads(text))


_ALERT_ADAPTER = TypeAdapter(Alert)
ALERT_FIELDS = (*(field.name for field in fields(Alert)), "quantity_name")


def format_quantity_name(quantity: str, period_s: int | None = None) -> str:
    """Return "LAeq", "LAmax", a name with a period such as "LAeq,8h", or "" for no quantity."""
    name = {"laeq": "LAeq", "lamax": "LAmax"}.get(quantity, "")
    if not period_s:
        return name
    return f"{name},{period_s // 60}min" if period_s % 3600 else f"{name},{period_s // 3600}h"


def format_exact_duration(seconds: float) -> str:
    """Return the two most significant units, such as "6 s", "15 min" or "2 h 15 min"."""
    remainder, parts = round(seconds), list[str]()
    for unit, scale in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        count, remainder = divmod(remainder, scale)
        if count or parts:
            parts.append(f"{count} {unit}" if count else "")
    return " ".join(filter(None, parts[:2])) or f"{seconds:.1g} s"


def finalize_alert(alert: Alert) -> Alert:
    """Return the alert as it is published: with `duration_s` and `message`, and no `ended_at` while open.

    The evaluator keeps an open episode's end so far in `ended_at`.
    """
    if alert.ended_at is not None:
        alert = replace(alert, duration_s=max(0, alert.ended_at - alert.started_at) / 1000)
    ended_at = alert.ended_at if alert.state == "closed" else None
    return replace(alert, ended_at=ended_at, message=_format_message(alert))


def close_alert(alert: Alert, reason: CloseReason, now_ms: int) -> Alert:
    """Return the closing record of an open alert. An episode without audio, such as an outage, ends now."""
    ended_at = alert.ended_at
    if ended_at is None:
        ended_at = now_ms if alert.duration_s is None else alert.started_at + round(alert.duration_s * 1000)
    return finalize_alert(replace(alert, state="closed", reason=reason, ended_at=ended_at))


def _format_message(alert: Alert) -> str:
    sensor = f"{alert.label} (sensor {alert.sensor_id})" if alert.label else f"sensor {alert.sensor_id}"
    if alert.kind == "daemon":
        subject = f"daemon {alert.daemon} down"
    elif alert.kind == "quiet":
        subject = f"nothing from {sensor}"
    else:
        subject = f"{alert.tag.partition('.')[2] or 'noise'} at {sensor}"
    local_time = to_local_time(alert.started_at, parse_timezone(alert.timezone or "UTC"))
    text = f"{alert.rule}: {subject} {'from' if alert.reason else 'since'} {local_time:%a %Y-%m-%d %H:%M %Z}"
    if alert.duration_s is not None:
        text += f" for {format_exact_duration(alert.duration_s)}"
    if alert.level is not None:
        text += f", {alert.quantity_name} up to {alert.level:.1f} {alert.unit}"
        text += "" if alert.limit is None else f" (limit {alert.limit:g} {alert.unit})"
    return f"{text}; {_CLOSE_DESCRIPTIONS[alert.reason]}" if alert.reason else text
