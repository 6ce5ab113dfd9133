"""The payload of a sensor that tags its own audio, and sends only the results.

Version 1 is `RESULTS_SIGNATURE`, a version byte, and a zlib-compressed MessagePack map with the fields of
`_Payload`. Times are milliseconds, levels are hundredths of a dBFS, and probabilities are thousandths.
"""

import math
import zlib
from itertools import pairwise
from typing import Annotated, Literal, Self

import msgpack
from pydantic import BaseModel, Field, ValidationError, model_validator

from sensord.audio.decode import ENCODER_PADDING_S, MAX_SECONDS
from sensord.domain.entry import DEFAULT_THRESHOLD
from sensord.domain.measurement import (
    HISTOGRAM_BIN_DB,
    LEVEL_STEP_S,
    THIRD_OCTAVE_CENTERS_HZ,
    ExtendedLevels,
    Levels,
    Measurement,
    TagSpan,
)
from sensord.domain.results import SegmentResults
from sensord.util.errors import SegmentRejectedError

RESULTS_SIGNATURE, FORMAT_VERSION = b"sensord", 1
MAX_UNCOMPRESSED_BYTES = 2**18
MAX_TAG_COUNT = 1000
MIN_LEVEL_DBFS, MAX_LEVEL_DBFS = -200, 200
TIME_TOLERANCE_MS = 50

_Level = Annotated[int, Field(ge=100 * MIN_LEVEL_DBFS, le=100 * MAX_LEVEL_DBFS)]
_Time = Annotated[int, Field(ge=0, le=round(1000 * (MAX_SECONDS + ENCODER_PADDING_S)))]
_Probability = Annotated[int, Field(ge=0, le=1000)]
_Bin = Annotated[int, Field(ge=MIN_LEVEL_DBFS / HISTOGRAM_BIN_DB, le=MAX_LEVEL_DBFS / HISTOGRAM_BIN_DB)]
# Tags become Redis fields and CSV columns, beside fields such as `laeq` that they must not replace.
_TagKey = Annotated[str, Field(pattern=r"^(coarse|fine)\.[^\p{Cc}]{1,100}$")]


class _Payload(BaseModel):
    model: Annotated[str, Field(pattern=r"^[^\p{Cc}]{1,100}@[0-9a-f]{12}$")]
    duration: Annotated[_Time, Field(gt=0)]
    flags: tuple[Literal["silent", "clipped", "narrowband", "truncated", "dropout"], ...]
    dropouts: tuple[tuple[_Time, _Time], ...]
    tags: Annotated[tuple[_TagKey, ...], Field(min_length=1, max_length=MAX_TAG_COUNT)]
    probabilities: tuple[_Probability, ...]
    thresholds: tuple[Annotated[int, Field(ge=0, le=1001)], ...]
    spans: tuple[tuple[Annotated[int, Field(ge=0)], _Time, _Time, _Level, _Level], ...]
    laeq: _Level
    lamax: _Level
    step_laeq: tuple[_Level | None, ...]
    step_lamax: tuple[_Level | None, ...]
    histogram_start: _Bin
    histogram: tuple[_Time, ...]
    extended: Annotated[tuple[_Level, ...], Field(max_length=2 + len(THIRD_OCTAVE_CENTERS_HZ))]

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        """Summaries add these values up, so one inconsistent message would corrupt a whole hour."""
        end_ms, tag_count = self.duration + TIME_TOLERANCE_MS, len(self.tags)
        edges = [edge for dropout in self.dropouts for edge in dropout]
        max_step_count = math.ceil(end_ms / 1000 / LEVEL_STEP_S)
        checks = {
            "tags must be unique, each with a probability and a threshold": (
                tag_count == len(set(self.tags)) == len(self.probabilities) == len(self.thresholds)
            ),
            "dropouts must be sorted, and within the duration": all(
                a <= b for a, b in pairwise([*edges, end_ms])
            ),
            "spans must index a tag, and be within the duration": all(
                index < tag_count and start <= end <= end_ms for index, start, end, *_ in self.spans
            ),
            "laeq must not exceed lamax": self.laeq <= self.lamax,
            "step_laeq and step_lamax must have a value for each step": (
                [level is None for level in self.step_laeq] == [level is None for level in self.step_lamax]
                and len(self.step_laeq) <= max_step_count
            ),
            "histogram must be within the duration and the range of levels": (
                sum(self.histogram) <= end_ms
                and (self.histogram_start + len(self.histogram)) * HISTOGRAM_BIN_DB <= MAX_LEVEL_DBFS
            ),
            "extended must be empty, or start with LCeq and LCpeak": len(self.extended) != 1,
        }
        if failed := [message for message, is_met in checks.items() if not is_met]:
            raise ValueError(failed[0])
        return self


def encode_results(results: SegmentResults) -> bytes:
    """Return the payload. It has only probabilities and broad levels, and no audio."""
    tags, levels = results.measurement.tags, results.measurement.levels
    keys, histogram, extended = list(tags), levels.fast_histogram_ms, levels.extended
    bins = range(min(histogram, default=0), max(histogram, default=-1) + 1)
    extended_levels = (
        (extended.lceq_dbfs, extended.lcpeak_dbfs, *extended.third_octaves_dbfs) if extended else ()
    )
    thresholds = (results.thresholds.get(key, DEFAULT_THRESHOLD) for key in keys)
    fields = {
        "model": results.model,
        "duration": round(results.duration_s * 1000),
        "flags": results.flags,
        "dropouts": [(round(start * 1000), round(end * 1000)) for start, end in results.dropouts_s],
        "tags": keys,
        "probabilities": [round(probability * 1000) for probability in tags.values()],
        # Probabilities have three decimals, so rounding up selects the same tags.
        "thresholds": [math.ceil(round(threshold * 1000, 6)) for threshold in thresholds],
        "spans": [
            (keys.index(span.tag), round(span.start * 1000), round(span.end * 1000),
             round(span.laeq_dbfs * 100), round(span.lamax_dbfs * 100))
            for span in results.measurement.spans
        ],
        "laeq": round(levels.laeq_dbfs * 100),
        "lamax": round(levels.lamax_dbfs * 100),
        "step_laeq": [level if level is None else round(level * 100) for level in levels.step_laeq_dbfs],
        "step_lamax": [level if level is None else round(level * 100) for level in levels.step_lamax_dbfs],
        "histogram_start": bins.start,
        "histogram": [histogram.get(index, 0) for index in bins],
        "extended": [round(level * 100) for level in extended_levels],
    }  # fmt: skip
    return RESULTS_SIGNATURE + bytes([FORMAT_VERSION]) + zlib.compress(msgpack.packb(fields), 9)


def decode_results(data: bytes) -> SegmentResults:
    """Parse and validate a payload, or raise `SegmentRejectedError`."""
    payload = _parse_payload(data)
    tags = {key: value / 1000 for key, value in zip(payload.tags, payload.probabilities, strict=True)}
    spans = tuple(
        TagSpan(
            payload.tags[index], start / 1000, end / 1000, tags[payload.tags[index]], laeq / 100, lamax / 100
        )
        for index, start, end, laeq, lamax in payload.spans
    )
    extended = [level / 100 for level in payload.extended]
    levels = Levels(
        payload.laeq / 100,
        payload.lamax / 100,
        tuple(level if level is None else level / 100 for level in payload.step_laeq),
        tuple(level if level is None else level / 100 for level in payload.step_lamax),
        {
            index: time_ms
            for index, time_ms in enumerate(payload.histogram, payload.histogram_start)
            if time_ms
        },
        ExtendedLevels(extended[0], extended[1], tuple(extended[2:])) if extended else None,
    )
    return SegmentResults(
        Measurement(tags, levels, spans),
        payload.model,
        {key: value / 1000 for key, value in zip(payload.tags, payload.thresholds, strict=True)},
        payload.duration / 1000,
        tuple(dict.fromkeys(payload.flags)),
        tuple((start / 1000, end / 1000) for start, end in payload.dropouts),
    )


def _parse_payload(data: bytes) -> _Payload:
    header = RESULTS_SIGNATURE + bytes([FORMAT_VERSION])
    if not data.startswith(header):
        detail = f"the results are not in format version {FORMAT_VERSION}: upgrade the daemon"
        raise SegmentRejectedError("bad_results", detail)
    decompressor = zlib.decompressobj()
    try:
        packed = decompressor.decompress(memoryview(data)[len(header) :], MAX_UNCOMPRESSED_BYTES)
        if not decompressor.eof:
            raise ValueError(f"they are truncated, or exceed {MAX_UNCOMPRESSED_BYTES:,} bytes")
        return _Payload.model_validate(msgpack.unpackb(packed))
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = ": ".join(
            [*map(str, first_error["loc"][:1]), first_error["msg"].removeprefix("Value error, ")]
        )
    except (zlib.error, ValueError) as error:
        cause = str(error) or "they are not MessagePack"
    raise SegmentRejectedError("bad_results", f"the results are invalid: {cause}")
