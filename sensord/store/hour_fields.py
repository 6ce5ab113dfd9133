"""The fields and binary values of the per-day hashes. entry.lua uses the same layouts.

    summaries        "START:CALIBRATION:CONDITIONS"    sums (version 1 has no ":CONDITIONS")
    distributions    the same field                    distributions
                     "hour:START"                      "COUNTED_MS OFFSET_S", the offset being optional
                     "covered:START"                   the covered intervals of a UTC hour
    events           "START:CALIBRATION:TAG"           fragments, sorted by time

START is in Unix milliseconds, and the times within a value are milliseconds from it.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

import numpy as np

from sensord.analytics.events import FRAGMENT_DTYPE, Fragments
from sensord.analytics.sound import Sound
from sensord.domain.entry_details import Interval
from sensord.domain.measurement import TagSpan

HEADER_PREFIX, COVERAGE_PREFIX = "hour:", "covered:"
EDGE_BYTES = 3
# `probability` is in thousandths, and `lamax_dbfs` in hundredths.
STORED_FRAGMENT_DTYPE = np.dtype([
    ("start", ">u4"), ("end", ">u4"), ("measured_ms", ">u4"), ("energy", ">f8"),
    ("probability", ">u2"), ("lamax_dbfs", ">i4"), ("conditions", "u1"),
])  # fmt: skip

StoredFragment = tuple[int, int, int, float, int, int, int]


def format_field(start_ms: int, calibration_db: float | None, suffix: int | str) -> str:
    """Return the field of an hour's sums, with its conditions as `suffix`, or of a tag's fragments."""
    return f"{start_ms}:{'' if calibration_db is None else calibration_db}:{suffix}"


def parse_field(field: bytes) -> tuple[int, float | None, str]:
    """Return the arguments of `format_field`. The suffix is empty in version 1."""
    start_ms, _, rest = field.decode().partition(":")
    calibration_db, _, suffix = rest.partition(":")
    return int(start_ms), float(calibration_db) if calibration_db else None, suffix


def encode_fragment(hour_ms: int, span: TagSpan, sound: Sound, conditions: int) -> StoredFragment:
    """Return the values of STORED_FRAGMENT_DTYPE."""
    times = sound.start_ms - hour_ms, sound.end_ms - hour_ms, sound.duration_ms
    return *times, sound.energy, round(span.probability * 1000), round(sound.lamax_dbfs * 100), conditions


def parse_fragments(fields: Mapping[bytes, bytes], tag_indices: dict[str, int]) -> Fragments:
    """Return the fragments in fields of an events hash, and add their tags to `tag_indices`."""
    size = STORED_FRAGMENT_DTYPE.itemsize
    fields = {field: data for field, data in fields.items() if len(data) % size == 0}
    headers = [
        (start_ms, calibration_db, tag_indices.setdefault(tag, len(tag_indices)))
        for start_ms, calibration_db, tag in map(parse_field, fields)
    ]
    counts = np.array([len(data) // size for data in fields.values()], int)
    hours_ms, calibrations_db, tags = np.repeat(np.array(headers, float).reshape(-1, 3), counts, axis=0).T
    stored = np.frombuffer(b"".join(fields.values()), STORED_FRAGMENT_DTYPE)
    fragments = np.empty(len(stored), FRAGMENT_DTYPE)
    for name in ("measured_ms", "energy", "conditions"):
        fragments[name] = stored[name]
    fragments["tag"], fragments["probability"] = tags, stored["probability"] / 1000
    fragments["start"], fragments["end"] = hours_ms + stored["start"], hours_ms + stored["end"]
    fragments["lamax_dbfs"] = stored["lamax_dbfs"] / 100
    fragments["lamax"] = fragments["lamax_dbfs"] + calibrations_db
    fragments["spl_energy"] = fragments["energy"] * np.exp(calibrations_db * (np.log(10) / 10))
    return fragments


def pack_coverage(hour_ms: int, intervals: Iterable[Interval]) -> bytes:
    """Return the stored form of intervals within one UTC hour."""
    return b"".join((edge - hour_ms).to_bytes(EDGE_BYTES) for edge in chain.from_iterable(intervals))


def iter_coverage(hour_ms: int, data: bytes) -> Iterator[Interval]:
    """Parse the output of `pack_coverage`."""
    edges = (hour_ms + int.from_bytes(data[i : i + EDGE_BYTES]) for i in range(0, len(data), EDGE_BYTES))
    return zip(edges, edges, strict=False)
