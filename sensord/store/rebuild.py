"""Recomputes an hour's stored fields from its entries, for when part of the hour is deleted."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgpack
import numpy as np

from sensord.analytics.intervals import clip_intervals, subtract_intervals
from sensord.analytics.sums import Sums, add_sums, compute_hour_contributions, get_conditions
from sensord.domain.entry import Entry
from sensord.domain.entry_details import Interval
from sensord.domain.timezones import HOUR_MS
from sensord.store.coverage import has_exact_time
from sensord.store.hour_fields import (
    HEADER_PREFIX,
    STORED_FRAGMENT_DTYPE,
    StoredFragment,
    encode_fragment,
    format_field,
)


class DayFields(NamedTuple):
    """Fields of a day's hashes, in the order of `RedisKeys.get_day_keys`."""

    summaries: dict[bytes, bytes]
    distributions: dict[bytes, bytes]
    events: dict[bytes, bytes]


def rebuild_hour(
    hour_ms: int, utc_offset_s: int, entries: Iterable[Entry], intervals: Sequence[Interval]
) -> tuple[DayFields, list[Interval]]:
    """Return the fields that `entries` give within `intervals`, and the time that no entry covers.

    `entries` have their details, and are in the order of writing.
    """
    sums: defaultdict[str, Sums] = defaultdict(lambda: {"offset": utc_offset_s})
    distributions: defaultdict[str, Sums] = defaultdict(dict)
    fragments: defaultdict[str, list[StoredFragment]] = defaultdict(list)
    counted_ms, unclaimed = 0, list(intervals)
    for entry in entries:
        counted = [extent := (entry.recorded_at, entry.recorded_at + entry.duration_ms)]
        if has_exact_time(entry):
            counted = clip_intervals(unclaimed, *extent)
            unclaimed = subtract_intervals(unclaimed, counted)
        conditions = get_conditions(entry)
        for hour in compute_hour_contributions(entry, counted):
            has_contribution = hour.counted_ms or hour.sums["segments"]
            if hour.start_ms != hour_ms or not has_contribution or counted_ms + hour.counted_ms > HOUR_MS:
                continue
            counted_ms += hour.counted_ms
            field = format_field(hour_ms, entry.calibration_db, conditions)
            add_sums(sums[field], hour.sums)
            add_sums(distributions[field], hour.distributions)
            for span, sound in hour.spans:
                field = format_field(hour_ms, entry.calibration_db, span.tag)
                fragments[field].append(encode_fragment(hour_ms, span, sound, conditions))
    fields = DayFields(
        {field.encode(): msgpack.packb(value) for field, value in sums.items()},
        {field.encode(): msgpack.packb(value) for field, value in distributions.items() if value},
        {
            field.encode(): np.array(sorted(rows), STORED_FRAGMENT_DTYPE).tobytes()
            for field, rows in fragments.items()
        },
    )
    if sums:
        fields.distributions[f"{HEADER_PREFIX}{hour_ms}".encode()] = f"{counted_ms} {utc_offset_s}".encode()
    return fields, unclaimed
