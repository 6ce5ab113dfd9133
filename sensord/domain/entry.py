"""The outcome of processing a message: an entry or a rejection."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from sensord.domain.entry_details import EntryDetails
from sensord.domain.measurement import ExtendedLevels, Measurement

DEFAULT_THRESHOLD = 0.5
LEVEL_FIELDS = ("laeq_dbfs", "lamax_dbfs", "laeq", "lamax")
# The field names in Redis, JSON and CSV, in order. Each names a public attribute of Entry.
ENTRY_FIELDS = (
    "sensor_id", "segment_id", "recorded_at", "received_at", "duration",
    "latitude", "longitude", "model", "flags", *LEVEL_FIELDS,
)  # fmt: skip
# The fields that follow those for a sensor with `extended_levels`. The last two are comma-separated lists.
EXTENDED_FIELDS = ("lceq_dbfs", "lcpeak_dbfs", "lceq", "lcpeak", "third_octaves_dbfs", "third_octaves")


def group_tags_by_level(tags: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Convert {"coarse.dog": 0.5} to the JSON form {"coarse": {"dog": 0.5}}."""
    levels: dict[str, dict[str, float]] = {}
    for key, probability in tags.items():
        level, _, name = key.partition(".")
        levels.setdefault(level, {})[name] = probability
    return levels


def select_present_tags(tags: Mapping[str, float], thresholds: Mapping[str, float]) -> tuple[str, ...]:
    """Return the keys whose probability is positive and at or above their threshold."""
    return tuple([key for key, p in tags.items() if p > 0 and p >= thresholds.get(key, DEFAULT_THRESHOLD)])


def rank_tags_by_name(tags: Mapping[str, float], keys: Iterable[str]) -> dict[str, float]:
    """Return the probabilities of `keys` by bare name, highest first. A duplicate name keeps its highest."""
    probabilities: dict[str, float] = {}
    for key in sorted(keys, key=lambda key: -tags[key]):
        probabilities.setdefault(key.partition(".")[2], tags[key])
    return probabilities


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """A tagged segment. Times are Unix milliseconds, and `duration` is in seconds."""

    sensor_id: str
    segment_id: str
    recorded_at: int
    received_at: int
    duration: float
    latitude: float | None = None
    longitude: float | None = None
    model: str
    flags: tuple[str, ...] = ()
    laeq_dbfs: float
    lamax_dbfs: float
    laeq: float | None = None
    lamax: float | None = None
    tags: Mapping[str, float]  # Probabilities by key, such as "coarse.engine", to three decimals.
    extended: ExtendedLevels | None = None

    # These control how the entry is stored, and are not in ENTRY_FIELDS.
    identity: str  # The deduplication key: equal only for two deliveries of one segment.
    thresholds: Mapping[str, float] = field(default_factory=dict)  # The model's, by key.
    timezone: str = "UTC"  # The sensor's: an IANA name, or an offset such as "+05:30".
    seq: int | None = None
    seq_count: int = 1  # A segment joined from chunks covers this many `seq` values.
    boot_id: str | None = None
    details: EntryDetails | None = field(default=None, repr=False)

    @property
    def calibration_db(self) -> float | None:
        """The offset from dBFS to dB SPL. It is part of a hash field's name, so never -0.0."""
        return None if self.laeq is None else round(self.laeq - self.laeq_dbfs, 2) + 0.0

    @property
    def duration_ms(self) -> int:
        return max(1, round(self.duration * 1000))

    @property
    def counts_in_levels(self) -> bool:
        """Whether the entry contains sound that was recorded in a known hour."""
        return "silent" not in self.flags and "time_unknown" not in self.flags

    @property
    def present(self) -> tuple[str, ...]:
        return select_present_tags(self.tags, self.thresholds)

    def to_redis_fields(self) -> dict[str, str]:
        """Return the fields of the entry's Redis stream record."""
        fields = {name: _format_optional(getattr(self, name)) for name in ENTRY_FIELDS}
        fields["flags"] = ",".join(self.flags)
        for name, value in self.get_extended_fields().items():
            fields[name] = ",".join(map(str, value)) if isinstance(value, list) else _format_optional(value)
        return fields | {key: f"{probability:.3f}" for key, probability in self.tags.items()}

    def to_json_object(self) -> dict[str, object]:
        """Return ENTRY_FIELDS, and the tags grouped by level."""
        fields: dict[str, object] = {name: getattr(self, name) for name in ENTRY_FIELDS}
        fields |= self.get_extended_fields()
        return {**fields, "flags": ",".join(self.flags), **group_tags_by_level(self.tags)}

    def get_extended_fields(self) -> dict[str, float | list[float] | None]:
        """Return EXTENDED_FIELDS, or nothing for an entry without extended levels."""
        if self.extended is None:
            return {}
        offset_db, bands = self.calibration_db, list(self.extended.third_octaves_dbfs)
        levels = self.extended.lceq_dbfs, self.extended.lcpeak_dbfs
        spl_bands = None if offset_db is None else [round(level + offset_db, 2) for level in bands]
        values = *levels, *(convert_to_spl(level, offset_db) for level in levels), bands, spl_bands
        return dict(zip(EXTENDED_FIELDS, values, strict=True))


def convert_to_spl(level_dbfs: float, calibration_db: float | None) -> float | None:
    """Return the level in dB SPL, or None without a calibration."""
    return None if calibration_db is None else round(level_dbfs + round(calibration_db, 2), 2)


def build_entry(
    measurement: Measurement,
    *,
    sensor_id: str,
    segment_id: str,
    identity: str,
    recorded_at: int,
    received_at: int,
    timezone: str,
    duration_s: float,
    model: str,
    thresholds: Mapping[str, float],
    flags: tuple[str, ...] = (),
    dropouts_s: Sequence[tuple[float, float]] = (),
    calibration_db: float | None = None,
    latitude: float | None = None,
    longitude: float | None = None,
    seq: int | None = None,
    seq_count: int = 1,
    boot_id: str | None = None,
) -> Entry:
    """Return the entry of a tagged segment. A silent segment has no level in dB SPL."""
    levels = measurement.levels
    calibration_db = None if "silent" in flags else calibration_db
    dropouts_ms = tuple((round(start * 1000), round(end * 1000)) for start, end in dropouts_s)
    steps = levels.step_laeq_dbfs, levels.step_lamax_dbfs
    return Entry(
        sensor_id=sensor_id,
        segment_id=segment_id,
        recorded_at=recorded_at,
        received_at=received_at,
        duration=round(duration_s, 3),
        latitude=latitude,
        longitude=longitude,
        model=model,
        flags=flags,
        laeq_dbfs=levels.laeq_dbfs,
        lamax_dbfs=levels.lamax_dbfs,
        laeq=convert_to_spl(levels.laeq_dbfs, calibration_db),
        lamax=convert_to_spl(levels.lamax_dbfs, calibration_db),
        tags=measurement.tags,
        extended=levels.extended,
        identity=identity,
        thresholds=thresholds,
        timezone=timezone,
        seq=seq,
        seq_count=seq_count,
        boot_id=boot_id,
        details=EntryDetails(*steps, levels.fast_histogram_ms, measurement.spans, dropouts_ms),
    )


def _format_optional(value: object) -> str:
    return "" if value is None else str(value)


@dataclass(frozen=True, slots=True, kw_only=True)
class Rejection:
    """A message that could not be tagged. `reason` is a stable code, and `detail` is human-readable."""

    sensor_id: str
    topic: str
    reason: str
    detail: str
    received_at: int
    identity: str  # The deduplication key: equal only for two deliveries of one message.


Outcome = Entry | Rejection
