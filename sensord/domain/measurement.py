"""The tagger's result for one segment, before it has a sensor, a time or a calibration.

Levels are in dB relative to a full-scale sine, with two decimals. Times are in seconds from the start of
the segment. Dropouts count in no level.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

LEVEL_STEP_S = 0.5
HISTOGRAM_BIN_DB = 0.5
# IEC 61260's nominal center frequencies.
THIRD_OCTAVE_CENTERS_HZ = (
    25, 31.5, 40, 50, 63, 80, 100, 125, 160, 200, 250, 315, 400, 500, 630,
    800, 1000, 1250, 1600, 2000, 2500, 3150, 4000, 5000, 6300, 8000, 10_000, 12_500, 16_000, 20_000,
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class ExtendedLevels:
    """The optional levels. `third_octaves_dbfs` is unweighted, and ends below the Nyquist frequency."""

    lceq_dbfs: float
    lcpeak_dbfs: float
    third_octaves_dbfs: tuple[float, ...]  # For the first bands of THIRD_OCTAVE_CENTERS_HZ.


@dataclass(frozen=True, slots=True)
class Levels:
    laeq_dbfs: float
    lamax_dbfs: float  # LAFmax.
    # LAeq and LAFmax per LEVEL_STEP_S. The last step can be shorter, and a step within a dropout is None.
    step_laeq_dbfs: tuple[float | None, ...] = field(default=(), repr=False)
    step_lamax_dbfs: tuple[float | None, ...] = field(default=(), repr=False)
    # Milliseconds of the fast-weighted level per bin. Bin b starts at b * HISTOGRAM_BIN_DB dBFS.
    fast_histogram_ms: Mapping[int, int] = field(default_factory=dict, repr=False, hash=False)
    extended: ExtendedLevels | None = None


@dataclass(frozen=True, slots=True)
class TagSpan:
    """An interval of one segment in which a tag is active. Adjacent segments' spans join into events."""

    tag: str  # A key, such as "coarse.dog".
    start: float  # A multiple of LEVEL_STEP_S.
    end: float  # A multiple of LEVEL_STEP_S, or the duration of the segment.
    probability: float  # The tag's probability for the segment.
    laeq_dbfs: float
    lamax_dbfs: float


@dataclass(frozen=True, slots=True)
class Measurement:
    tags: dict[str, float]  # The probability of each trained tag, by key, to three decimals.
    levels: Levels
    spans: tuple[TagSpan, ...] = ()  # At least one for each present tag, and none for the others.
