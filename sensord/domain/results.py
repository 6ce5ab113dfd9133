"""Everything that is known about a segment from its audio alone."""

from collections.abc import Mapping
from dataclasses import dataclass

from sensord.domain.measurement import Measurement


@dataclass(frozen=True, slots=True)
class SegmentResults:
    """A measurement with its model and the properties of its audio. A results-only sensor sends this."""

    measurement: Measurement
    model: str
    thresholds: Mapping[str, float]
    duration_s: float
    flags: tuple[str, ...] = ()
    dropouts_s: tuple[tuple[float, float], ...] = ()
