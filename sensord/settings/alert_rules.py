"""The `[alerts]` settings: rule conditions, schedules and delivery destinations."""

import math
import re
from collections.abc import Container
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator, model_validator

from sensord.settings.tables import SettingsTable

DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
MINUTES_PER_DAY = 24 * 60
MINUTES_PER_WEEK = 7 * MINUTES_PER_DAY
QUARTER_HOUR_S = 900
_HOURS_PATTERN = re.compile(r"(\d\d?)(?::([0-5]\d))?-(\d\d?)(?::([0-5]\d))?$")


@cache
def parse_schedule(text: str) -> frozenset[int]:
    """Return the minutes of the week in "mon-fri 07:00-18:00". A range may continue into the next day."""
    text = re.sub(r"\s*(?:[-\N{EN DASH}]|\bto\b)\s*", "-", text.strip().lower())
    text = re.sub(r"weekends?", "sat-sun", text.replace("weekdays", "mon-fri"))
    error = ValueError('expected days, hours or both, such as "mon-fri 07:00-18:00" or "sat,sun"')
    start, length = 0, MINUTES_PER_DAY
    if hours := _HOURS_PATTERN.search(text):
        start, end = (int(hours[i]) * 60 + int(hours[i + 1] or 0) for i in (1, 3))
        if start >= MINUTES_PER_DAY or end > MINUTES_PER_DAY or start == end:
            raise error
        length, text = (end - start) % MINUTES_PER_DAY or MINUTES_PER_DAY, text[: hours.start()]
    days: set[int] = set()
    for day_range in text.replace(",", " ").split() or (["mon-sun"] if hours else [""]):
        bounds = [_parse_day_name(name) for name in day_range.split("-")]
        if bounds[0] is None or bounds[-1] is None or len(bounds) > 2:
            raise error
        days |= {bounds[0] + offset for offset in range((bounds[-1] - bounds[0]) % 7 + 1)}
    minutes = range(start, start + length)
    return frozenset(
        (day * MINUTES_PER_DAY + minute) % MINUTES_PER_WEEK for day in days for minute in minutes
    )


@cache
def _compute_window_offsets(during: tuple[str, ...], outside: tuple[str, ...]) -> dict[int, int]:
    """Return, for each active minute of the week, the minutes since its continuous window started."""
    active = set().union(*map(parse_schedule, during)) if during else set(range(MINUTES_PER_WEEK))
    active = active.difference(*map(parse_schedule, outside))
    offsets = {}
    for start in [minute for minute in active if (minute - 1) % MINUTES_PER_WEEK not in active] or [0]:
        for offset in range(MINUTES_PER_WEEK):
            if (minute := (start + offset) % MINUTES_PER_WEEK) not in active:
                break
            offsets[minute] = offset
    return offsets


def _get_minute_of_week(local_time: datetime) -> int:
    return local_time.weekday() * MINUTES_PER_DAY + local_time.hour * 60 + local_time.minute


def _parse_day_name(name: str) -> int | None:
    return next((i for i, day in enumerate(DAY_NAMES) if len(name) >= 3 and day.startswith(name)), None)


def _validate_schedule(text: str) -> str:
    parse_schedule(text)
    return text


_WRAP_SCALAR = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)
Schedules = Annotated[tuple[Annotated[str, AfterValidator(_validate_schedule)], ...], _WRAP_SCALAR]
SegmentCount = Annotated[int, Field(ge=1, le=360)]


class Rule(SettingsTable):
    """One `[[alerts.rules]]` table. A segment matches if it meets every condition that is set."""

    name: Annotated[str, Field(min_length=1, max_length=200)]
    sensors: Annotated[tuple[str, ...], _WRAP_SCALAR] = ()
    during: Schedules = ()
    outside: Schedules = ()

    tag: Annotated[str, Field(min_length=1)] | None = None
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None
    above_db: Annotated[float, Field(ge=0, le=200)] | None = None
    above_dbfs: Annotated[float, Field(ge=-200, le=20)] | None = None
    level: Literal["laeq", "lamax"] = "laeq"
    count: SegmentCount = 1
    of: SegmentCount | None = None
    max_gap_s: Annotated[float, Field(gt=0, le=86400)] = 3600
    keep_audio: bool = False

    period_s: Annotated[int, Field(ge=60, le=86400)] | None = None
    min_coverage: Annotated[float, Field(gt=0, le=1)] = 0.5

    quiet_s: Annotated[float, Field(gt=0)] | None = None

    @property
    def window_size(self) -> int:
        """The number of recent segments among which `count` must match."""
        return self.of or self.count

    @property
    def has_schedule(self) -> bool:
        """Whether the rule depends on the local time."""
        return bool(self.during or self.outside)

    @property
    def limit(self) -> float | None:
        """The level to exceed, in `unit`."""
        return self.above_dbfs if self.above_db is None else self.above_db

    @property
    def unit(self) -> Literal["dB", "dBFS"]:
        return "dBFS" if self.above_db is None else "dB"

    @property
    def step_s(self) -> int:
        """The step of the time series from which a limit rule's periods are computed."""
        return math.gcd(self.period_s or 0, QUARTER_HOUR_S)

    @property
    def schedule_step_s(self) -> int:
        """The longest divisor of 15 minutes on whose multiples the schedule starts and ends."""
        offsets = _compute_window_offsets(self.during, self.outside)
        bounds = [m for m in range(MINUTES_PER_WEEK) if (m in offsets) != (m - 1 in offsets)]
        return 60 * math.gcd(QUARTER_HOUR_S // 60, *bounds)

    def is_applicable_to(self, sensor_id: str) -> bool:
        return not self.sensors or sensor_id in self.sensors

    def is_active_at(self, local_time: datetime) -> bool:
        """Return whether `local_time` is in a `during` schedule (if any) and in no `outside` schedule."""
        return _get_minute_of_week(local_time) in _compute_window_offsets(self.during, self.outside)

    def get_period_start_minute(self, local_time: datetime) -> int | None:
        """Return the minute of the week at which the period of `local_time` starts, or None if inactive.

        Periods are counted from the start of the schedule's window, or from midnight, and restart every 24 h.
        """
        minute = _get_minute_of_week(local_time)
        offset = _compute_window_offsets(self.during, self.outside).get(minute)
        if offset is None or self.period_s is None:
            return None
        return (minute - offset % MINUTES_PER_DAY % (self.period_s // 60)) % MINUTES_PER_WEEK

    def find_tag_key(self, keys: Container[str]) -> str | None:
        """Return the key in `keys` for the rule's tag, such as "fine.jackhammer" for "jackhammer"."""
        candidates = (self.tag, f"coarse.{self.tag}", f"fine.{self.tag}") if self.tag else ()
        return next((key for key in candidates if key in keys), None)

    @model_validator(mode="after")
    def _validate_conditions(self) -> Self:
        segment_fields = self.model_fields_set - {"name", "sensors", "during", "outside", "quiet_s"}
        if self.quiet_s is not None:
            if segment_fields:
                raise ValueError(f"a rule with quiet_s cannot also have {', '.join(sorted(segment_fields))}")
        elif self.tag is None and self.above_db is None and self.above_dbfs is None:
            raise ValueError("a rule requires a tag, above_db, above_dbfs or quiet_s")
        if self.threshold is not None and self.tag is None:
            raise ValueError("threshold is a probability, and requires a tag; for a level, use above_db")
        if self.count > self.window_size:
            raise ValueError("`count` cannot exceed `of`")
        return self

    @model_validator(mode="after")
    def _validate_period(self) -> Self:
        if self.period_s is None:
            if "min_coverage" in self.model_fields_set:
                raise ValueError("min_coverage requires period_s")
            return self
        if self.period_s not in (60, 300) and self.period_s % QUARTER_HOUR_S:
            raise ValueError(f"period_s must be 60, 300 or a multiple of 900, not {self.period_s}")
        if names := self.model_fields_set & {"tag", "threshold", "count", "of"}:
            raise ValueError(f"a rule with period_s cannot also have {', '.join(sorted(names))}")
        if self.level != "laeq" or (self.above_db is None) == (self.above_dbfs is None):
            raise ValueError("a rule with period_s limits LAeq, and requires one of above_db and above_dbfs")
        if self.schedule_step_s % self.step_s:
            raise ValueError(
                f"with period_s = {self.period_s}, the times in during and outside must be "
                f"multiples of {self.step_s // 60} minutes"
            )
        return self


class AlertSettings(SettingsTable):
    """The `[alerts]` table."""

    rules: tuple[Rule, ...] = ()
    webhook_url: SecretStr | None = None  # Webhook URLs often contain a token.
    mqtt_topic: Annotated[str, Field(pattern=r"^[^$+#\x00][^+#\x00]*$")] | None = None

    @field_validator("rules")
    @classmethod
    def _validate_unique_names(cls, rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
        names = [rule.name for rule in rules]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"duplicate rule name {duplicates[0]!r}")
        return rules

    @field_validator("webhook_url")
    @classmethod
    def _validate_webhook_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is None:
            return None
        with suppress(ValueError):
            parts = urlsplit(text := url.get_secret_value())
            if re.fullmatch("https?://[!-~]+", text) and parts.hostname and parts.port != 0:
                return url
        raise ValueError("expected http://HOST/PATH or https://HOST/PATH, percent-encoded")
