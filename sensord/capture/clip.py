"""The metadata and labels of a captured clip, as stored in clips/NAME.json."""

from typing import Literal

import xxhash
from pydantic import Field

from sensord.domain.context import Context
from sensord.util.serialization import StoredModel

CaptureReason = Literal["random", "uncertain"]


class CapturedClip(StoredModel, frozen=True, extra="ignore"):
    """Times are Unix milliseconds. Tags are keys, such as "coarse.engine"."""

    name: str = Field(alias="name")
    sensor_id: str = Field(alias="sensor_id")
    recorded_at: int = Field(alias="recorded_at")
    captured_at: int = Field(alias="captured_at")
    timezone: str = Field(alias="timezone")
    context: Context = Field(alias="context")
    reason: CaptureReason = Field(alias="reason")
    uncertain_tag: str | None = Field(None, alias="doubt")  # The tag that uncertainty sampling selected.
    model: str = Field(alias="model")
    probabilities: dict[str, float] = Field(alias="probabilities")
    suggested: tuple[str, ...] = Field(alias="suggested")  # The tags that reached the model's thresholds.
    labels: dict[str, bool] | None = Field(None, alias="labels")  # The label of an omitted tag is unknown.

    @property
    def revision(self) -> str:
        """A hash of the labels, for optimistic concurrency control."""
        items = sorted((self.labels or {}).items())
        return xxhash.xxh3_64_hexdigest("\0".join(f"{key}={value:d}" for key, value in items).encode())
