"""The settings that describe a fleet: its sensors and their MQTT topics."""

import re
from datetime import date, datetime, time, tzinfo
from functools import cached_property
from itertools import zip_longest
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import Field, field_validator, model_validator

from sensord.domain.pcm import CONTAINER_ENCODINGS, ENCODING_EXAMPLES, find_sample_format
from sensord.settings.tables import SettingsTable

SENSOR_ID_PLACEHOLDER = "{sensor_id}"

FieldName = Literal[
    "audio", "sensor_id", "segment_id",
    "recorded_at", "sent_at", "year", "week", "day", "hour",
    "latitude", "longitude", "borough", "block",
    "seq", "boot_id", "encoding", "sample_rate", "channels",
]  # fmt: skip


class Installation(SettingsTable):
    """The settings that change when a sensor is moved or recalibrated."""

    latitude: Annotated[float, Field(ge=-90, le=90)] | None = None
    longitude: Annotated[float, Field(ge=-180, le=180)] | None = None
    calibration_db: Annotated[float, Field(ge=0, le=200)] | None = None

    @model_validator(mode="after")
    def _validate_position(self) -> Self:
        if (self.latitude is None) != (self.longitude is None):
            raise ValueError("set both latitude and longitude, or neither")
        return self


class SensorChange(Installation):
    """One `[[sensors.ID.changes]]` table: values that apply to audio recorded from `since` on."""

    since: datetime  # Without an offset, it is the sensor's local time.

    @field_validator("since", mode="before")
    @classmethod
    def _convert_date(cls, value: object) -> object:
        return datetime.combine(value, time()) if type(value) is date else value

    @model_validator(mode="after")
    def _require_value(self) -> Self:
        if self.latitude is None and self.calibration_db is None:
            raise ValueError("set calibration_db, or latitude and longitude")
        return self

    def get_start_ms(self, zone: tzinfo) -> int:
        """Return `since` in Unix milliseconds. `zone` is the sensor's."""
        return round(self.since.replace(tzinfo=self.since.tzinfo or zone).timestamp() * 1000)


class SensorSettings(Installation):
    """One `[sensors.ID]` table. Its own position and calibration apply before the first of `changes`."""

    label: str | None = None
    borough: str | None = None
    block: str | None = None
    timezone: ZoneInfo | None = None
    capture: bool = True
    extended_levels: bool = False  # Also measure LCeq, LCpeak and third-octave levels.
    changes: tuple[SensorChange, ...] = ()

    def apply_changes(self, time_ms: int, zone: tzinfo) -> Self:
        """Return the settings with the position and calibration in force at `time_ms`."""
        if not self.changes:
            return self
        values: dict[str, float] = {}
        for change in sorted(self.changes, key=lambda change: change.get_start_ms(zone)):
            if change.get_start_ms(zone) <= time_ms:
                values |= change.model_dump(exclude={"since"}, exclude_none=True)
        return self.model_copy(update=values)


class InputSettings(SettingsTable):
    """One `[[inputs]]` table: a topic pattern, a mapping to the payload's field names, and field defaults."""

    topic: str = f"sensors/{SENSOR_ID_PLACEHOLDER}/audio"
    fields: dict[FieldName, str] = Field(default_factory=dict)
    defaults: dict[FieldName, str | int | float] = Field(default_factory=dict)
    # Headerless PCM messages shorter than `join_under_s` with no segment_id are joined. 0 disables joining.
    join_under_s: Annotated[float, Field(ge=0, le=60)] = 2
    join_s: Annotated[float, Field(ge=1, le=60)] = 10  # The duration of a joined segment.
    join_on_disk: bool = False  # Whether chunks may be written to disk until their segment is stored.
    accept_results: bool = False  # Whether sensors may send results instead of audio.

    @field_validator("defaults")
    @classmethod
    def _validate_encoding(cls, defaults: dict[FieldName, object]) -> dict[FieldName, object]:
        encoding = str(defaults.get("encoding", "wav"))
        if not find_sample_format(encoding) and encoding.strip().lower() not in CONTAINER_ENCODINGS:
            raise ValueError(f"unknown encoding {encoding!r}; expected a name such as {ENCODING_EXAMPLES}")
        return defaults

    @field_validator("topic")
    @classmethod
    def _validate_topic(cls, topic: str) -> str:
        levels = topic.split("/")
        has_partial_wildcard = any(("+" in level or "#" in level) and len(level) > 1 for level in levels)
        if not topic or has_partial_wildcard or "#" in levels[:-1] or "\0" in topic:
            raise ValueError("+ and # must each occupy an entire topic level, and # must be last")
        if topic.startswith("$share/"):
            raise ValueError("set `group` for a shared subscription, and omit $share")
        if re.search("[{}]", topic.replace(SENSOR_ID_PLACEHOLDER, "", 1)):
            raise ValueError(f"the only placeholder is {SENSOR_ID_PLACEHOLDER}, at most once")
        return topic

    @property
    def topic_filter(self) -> str:
        """The MQTT topic filter that matches the pattern."""
        return "/".join("+" if SENSOR_ID_PLACEHOLDER in level else level for level in self.topic.split("/"))

    @cached_property
    def topic_regex(self) -> re.Pattern[str]:
        """A regular expression for entire topics, with a `sensor_id` group if the pattern has one."""
        text = re.escape(self.topic).replace(r"\+", "[^/]*")
        text = text.replace(r"/\#", "(?:/.*)?").replace(r"\#", ".*")
        return re.compile(text.replace(re.escape(SENSOR_ID_PLACEHOLDER), "(?P<sensor_id>[^/]*)"), re.DOTALL)

    def has_overlap_with(self, other: "InputSettings") -> bool:
        """Return whether any topic matches both filters."""
        for levels in zip_longest(self.topic_filter.split("/"), other.topic_filter.split("/")):
            if "#" in levels:
                return True
            if None in levels or (levels[0] != levels[1] and "+" not in levels):
                return False
        return True
