"""Query parameters of the data API, and their limits. Every model refuses unknown parameters."""

import re
import time
from collections.abc import Callable
from datetime import date, datetime, timedelta
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AwareDatetime, BaseModel, BeforeValidator, Field, model_validator

from sensord.analytics.sums import CONDITIONS
from sensord.domain.timestamps import parse_datetime
from sensord.domain.timezones import DAY_MS, QUARTER_MS
from sensord.util.errors import SensordError

MAX_ROW_COUNT = 10_000
MAX_OFFSET = 100_000
MAX_RANGE_DAYS = 400
MAX_ENTRY_RANGE_DAYS = 2  # A step that is not a multiple of QUARTER_HOUR_S requires reading every entry.
QUARTER_HOUR_S = QUARTER_MS // 1000
MAX_YEAR = 9000


def _parse_query_time(value: object) -> datetime:
    # In a query string, the unescaped "+" of a UTC offset is decoded as a space.
    parsed = parse_datetime(re.sub(r"(:[\d.]+) ", r"\1+", str(value)))
    if not 1970 <= parsed.year <= MAX_YEAR:
        raise ValueError(f"must be in the years 1970 to {MAX_YEAR}")
    return parsed


def _parse_conditions(text: str) -> tuple[str, ...]:
    names = tuple(filter(None, text.split(",")))
    if unknown := [name for name in names if name not in CONDITIONS]:
        raise SensordError(f"`exclude` may contain {', '.join(CONDITIONS)}, not {unknown[0]!r}.")
    return names


QueryTime = Annotated[AwareDatetime, BeforeValidator(_parse_query_time)]
QueryDate = Annotated[date, Field(ge=date(1970, 1, 1), le=date(MAX_YEAR, 12, 31))]
Limit = Annotated[int, Field(ge=1, le=MAX_ROW_COUNT)]
Offset = Annotated[int, Field(ge=0, le=MAX_OFFSET)]
Step = Annotated[int, Field(ge=1, le=MAX_RANGE_DAYS * 86_400, description="In seconds.")]
LocalTimeResolver = Callable[[datetime], int]  # Converts a naive local time to Unix milliseconds.


class TimeRange(NamedTuple):
    """A half-open range of recording time, in Unix milliseconds."""

    start: int
    end: int


class Parameters(BaseModel):
    """No parameters. A misspelled filter must not silently return unfiltered data."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_names(cls, values: dict[str, Any]) -> dict[str, Any]:
        names = [field.alias or name for name, field in cls.model_fields.items()]
        if unknown := [name for name in values if name not in names]:
            expected = f"expected {', '.join(names)}" if names else "this route has none"
            raise SensordError(f"Unknown parameter {unknown[0]!r}: {expected}.")
        return values


class SensorParameters(Parameters):
    """The sensor ID is a query parameter, because it may contain characters that a path segment cannot."""

    sensor_id: str


class ExcludeParameters(Parameters):
    exclude: str = Field("", description=f"Time to leave out, comma-separated: {', '.join(CONDITIONS)}.")

    @property
    def conditions(self) -> tuple[str, ...]:
        return _parse_conditions(self.exclude)


class RangeParameters(Parameters):
    """Either times, or local dates."""

    start: QueryTime | None = Field(None, alias="from", description="Default: a day before `to`.")
    end: QueryTime | None = Field(None, alias="to", description="Default: now.")
    first: QueryDate | None = Field(None, description="The first local date, instead of `from`.")
    last: QueryDate | None = Field(None, description="The last local date, inclusive, instead of `to`.")

    @model_validator(mode="after")
    def _validate_form(self) -> Self:
        if (self.first or self.last) and (self.start or self.end or not (self.first and self.last)):
            raise SensordError("Give either `from` and `to`, or both `first` and `last`.")
        return self

    def resolve_bounds(self, to_unix_ms: LocalTimeResolver) -> tuple[int | None, int | None]:
        """Return the start and end in Unix milliseconds, with None for a bound that was not given."""
        if self.first and self.last:
            _validate_date_order(self.first, self.last)
            start, end = (datetime.combine(day, datetime.min.time()) for day in (self.first, self.last))
            return to_unix_ms(start), to_unix_ms(end + timedelta(days=1))
        start_ms, end_ms = (round(t.timestamp() * 1000) if t else None for t in (self.start, self.end))
        if start_ms is not None and end_ms is not None:
            _validate_time_order(start_ms, end_ms)
        return start_ms, end_ms

    def resolve_range(self, to_unix_ms: LocalTimeResolver) -> TimeRange:
        """Return the range with its defaults applied."""
        start_ms, end_ms = self.resolve_bounds(to_unix_ms)
        end_ms = get_now_ms() if end_ms is None else end_ms
        start_ms = end_ms - DAY_MS if start_ms is None else start_ms
        _validate_time_order(start_ms, end_ms)
        if end_ms - start_ms > MAX_RANGE_DAYS * DAY_MS:
            raise SensordError(f"A range may span at most {MAX_RANGE_DAYS} days.")
        return TimeRange(start_ms, end_ms)


class SensorRangeParameters(RangeParameters, SensorParameters):
    pass


class EntryParameters(SensorRangeParameters):
    limit: Limit = 1000


class SummaryParameters(ExcludeParameters, SensorRangeParameters):
    pass


class SeriesParameters(SummaryParameters):
    step: Step | None = None

    def resolve_step_s(self, span: TimeRange, entry_days: float) -> int:
        """Return the validated step. The default is 60 s for up to a day of retained entries, else 3600 s."""
        length_ms, has_entries = span.end - span.start, span.start >= get_now_ms() - entry_days * DAY_MS
        step_s = self.step or (60 if length_ms <= DAY_MS and has_entries else 3600)
        if step_s % QUARTER_HOUR_S and length_ms > MAX_ENTRY_RANGE_DAYS * DAY_MS:
            raise SensordError(
                f"Over {MAX_ENTRY_RANGE_DAYS} days, `step` must be a multiple of {QUARTER_HOUR_S}."
            )
        if length_ms > MAX_ROW_COUNT * step_s * 1000:
            raise SensordError(f"Over {MAX_ROW_COUNT:,} points: increase `step` or shorten the range.")
        return step_s


class HistoryParameters(SensorRangeParameters):
    step: Step = 3600
    dbfs: bool = Field(False, description="Compute `sources` in dBFS, from uncalibrated time as well.")


class EventParameters(SummaryParameters):
    tag: str | None = Field(None, description="A key, such as coarse.dog.")
    order: Literal["time", "loudest"] = "time"
    limit: Limit = 1000
    offset: Offset = 0


class DateParameters(ExcludeParameters, SensorParameters):
    first: QueryDate
    last: QueryDate

    @model_validator(mode="after")
    def _validate_length(self) -> Self:
        _validate_date_order(self.first, self.last)
        if (self.last - self.first).days >= MAX_RANGE_DAYS:
            raise SensordError(f"`first` to `last` may span at most {MAX_RANGE_DAYS} days.")
        return self


class AlertParameters(RangeParameters):
    sensor_id: str | None = None
    state: Literal["open", "closed"] | None = None
    limit: Limit = 20
    offset: Offset = 0


def get_now_ms() -> int:
    return round(time.time() * 1000)


def _validate_time_order(start_ms: int, end_ms: int) -> None:
    if start_ms >= end_ms:
        raise SensordError("`from` must be before `to`.")


def _validate_date_order(first: date, last: date) -> None:
    if first > last:
        raise SensordError(f"`first` ({first}) must not be after `last` ({last}).")
