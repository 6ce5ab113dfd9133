"""A segment's recording time and position, and their encoding as a model's 16 context inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from sensord.util.serialization import StoredModel

Encoding = Literal["raw", "cyclic"]

CONTEXT_SIZE = 16
# Table 3 of Liu et al. Each key names a Context attribute, and is stored in manifest.json under `ranges`.
FIELD_SLICES = {
    "year": slice(0, 4),
    "week": slice(4, 8),
    "day": slice(8, 10),
    "hour": slice(10, 14),
    "latitude": slice(14, 15),
    "longitude": slice(15, 16),
}
FIELD_PERIODS = {"week": 365.25 / 7, "day": 7, "hour": 24}
# A value within this margin of the training range is clamped to the range. Beyond it, the value is unknown.
RANGE_MARGINS = {"year": 1, "latitude": 0.1, "longitude": 0.1}


@dataclass(frozen=True, slots=True)
class Context:
    """Local time in SONYC's convention (ISO week; day 0 is Monday), and position. None is unknown."""

    year: Annotated[int | None, Field(alias="year")] = None  # The aliases are the stored JSON keys.
    week: Annotated[int | None, Field(alias="week")] = None
    day: Annotated[int | None, Field(alias="day")] = None
    hour: Annotated[int | None, Field(alias="hour")] = None
    latitude: Annotated[float | None, Field(alias="latitude")] = None
    longitude: Annotated[float | None, Field(alias="longitude")] = None

    @classmethod
    def from_local_time(
        cls, local_time: datetime, latitude: float | None = None, longitude: float | None = None
    ) -> Self:
        """Return the context with the ISO year, which for 31 December can be the next calendar year."""
        year, week, weekday = local_time.isocalendar()
        return cls(year, week, weekday - 1, local_time.hour, latitude, longitude)


class ContextEncoder(StoredModel):
    """Encodes a context. Fields that are unknown or outside the training range get the training mean."""

    encoding: Encoding = Field(default="cyclic", alias="encoding")
    ranges: dict[str, tuple[float, float]] = Field(default={}, alias="ranges")  # Other fields are ignored.
    neutral: tuple[float, ...] = Field(default=(0.0,) * CONTEXT_SIZE, alias="neutral")  # The training mean.

    @classmethod
    def from_contexts(cls, contexts: Sequence[Context], encoding: Encoding) -> Self:
        """Fit the range and the mean of each field to the training clips' contexts."""
        known = {name: [v for c in contexts if (v := getattr(c, name)) is not None] for name in FIELD_SLICES}
        ranges = {name: (min(values), max(values)) for name, values in known.items() if values}
        encoder, mean = cls(encoding=encoding, ranges=ranges), np.zeros(CONTEXT_SIZE)
        for name in ranges:
            mean[FIELD_SLICES[name]] = np.mean([encoder._encode_field(name, v) for v in known[name]], axis=0)
        return cls(encoding=encoding, ranges=ranges, neutral=tuple(mean.tolist()))

    def encode_context(self, context: Context) -> NDArray[np.float32]:
        """Return the model input, of shape (16,)."""
        known = {name: v for name in self.ranges if self._is_in_range(name, v := getattr(context, name))}
        if not {"latitude", "longitude"} <= known.keys():  # A position requires both coordinates.
            known.pop("latitude", None)
            known.pop("longitude", None)
        encoded = np.array(self.neutral, np.float32)
        for name, value in known.items():
            encoded[FIELD_SLICES[name]] = self._encode_field(name, value)
        return encoded

    def _is_in_range(self, name: str, value: float | None) -> bool:
        low, high = self.ranges[name]
        margin = RANGE_MARGINS.get(name, math.inf)
        return value is not None and low - margin <= value <= high + margin

    def _encode_field(self, name: str, value: float) -> list[float]:
        width = FIELD_SLICES[name].stop - FIELD_SLICES[name].start
        if name in RANGE_MARGINS:
            low, high = self.ranges[name]
            value = min(max(value, low), high)
            if self.encoding == "cyclic":
                value = (2 * value - low - high) / (high - low or 1)
        elif self.encoding == "cyclic":
            angle = math.tau * value / FIELD_PERIODS[name]
            return [math.sin(angle), math.cos(angle), math.sin(2 * angle), math.cos(2 * angle)][:width]
        return [value] * width
