"""Builds the keys and arguments of entry.lua."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import chain

from sensord.analytics.events import MAX_PAUSE_MS
from sensord.analytics.gaps import get_sequence_field
from sensord.analytics.intervals import clip_intervals, subtract_intervals
from sensord.analytics.sums import compute_hour_contributions, get_conditions
from sensord.domain.entry import Entry
from sensord.domain.entry_details import Interval
from sensord.domain.timezones import DAY_MS, HOUR_MS
from sensord.store.connection import ScriptCall
from sensord.store.coverage import has_exact_time
from sensord.store.hour_fields import COVERAGE_PREFIX, HEADER_PREFIX, encode_fragment, format_field
from sensord.store.keys import RedisKeys


def build_entry_call(
    entry: Entry, covered: Sequence[Interval], keys: RedisKeys, shared_arguments: Mapping[str, object]
) -> ScriptCall:
    """Return the call that writes `entry`, if the summaries cover exactly `covered` of its time."""
    if not math.isfinite(entry.laeq_dbfs + entry.lamax_dbfs):
        raise ValueError(f"the levels {entry.laeq_dbfs} and {entry.lamax_dbfs} dBFS are not finite")
    start_ms, end_ms = entry.recorded_at, entry.recorded_at + entry.duration_ms
    counted = subtract_intervals([(start_ms, end_ms)], covered)
    days: dict[int, int] = {}  # Lua's index of each day, whose keys follow the sensor's in that order.

    def get_day_index(time_ms: int) -> int:
        return days.setdefault(time_ms // DAY_MS, len(days) + 1)

    claims = [
        {
            "day": get_day_index(hour_ms),
            "field": f"{COVERAGE_PREFIX}{hour_ms}",
            "origin": hour_ms,
            "interval": [
                edge - hour_ms for edge in clip_intervals([(start_ms, end_ms)], hour_ms, hour_ms + HOUR_MS)[0]
            ],
            "covered": [
                edge for part in clip_intervals(covered, hour_ms, hour_ms + HOUR_MS) for edge in part
            ],
        }
        for hour_ms in (
            range(start_ms - start_ms % HOUR_MS, end_ms, HOUR_MS) if has_exact_time(entry) else ()
        )
    ]
    calibration_db, conditions = entry.calibration_db, get_conditions(entry)
    hours = [
        {
            "day": get_day_index(hour.start_ms),
            "start": str(hour.start_ms),
            "header_field": f"{HEADER_PREFIX}{hour.start_ms}",
            "field": format_field(hour.start_ms, calibration_db, conditions),
            "offset": hour.utc_offset_ms // 1000,
            "counted_ms": hour.counted_ms,
            "sums": hour.sums,
            "distributions": hour.distributions,
            "fragments": [
                (
                    format_field(hour.start_ms, calibration_db, span.tag),
                    encode_fragment(hour.start_ms, span, sound, conditions),
                )
                for span, sound in hour.spans
            ],
        }
        for hour in (() if "time_unknown" in entry.flags else compute_hour_contributions(entry, counted))
    ]
    arguments = {
        **shared_arguments,
        "fields": list(chain.from_iterable(entry.to_redis_fields().items())),
        "details": entry.details.to_bytes() if entry.details else b"",
        "json": json.dumps(entry.to_json_object(), separators=(",", ":")),
        "channel": keys.live,
        "recorded_at": entry.recorded_at,
        "timezone": entry.timezone,
        "days": list(map(str, days)),
        "claims": claims,
        "hours": hours,
        "max_pause_ms": MAX_PAUSE_MS,
        "is_imported": "imported" in entry.flags,
        "is_covered": not counted,
        "is_extended": entry.extended is not None,
    }
    if sequence_field := get_sequence_field(entry):
        boot_hash = sequence_field.rpartition(":")[2]
        arguments["sequence"] = {
            "field": sequence_field,
            "boot": boot_hash,
            "seq": entry.seq,
            "count": entry.seq_count,
        }
    day_keys = chain.from_iterable(keys.get_day_keys(entry.sensor_id, day) for day in days)
    return ScriptCall("entry", [*keys.get_sensor_keys(entry.sensor_id), *day_keys], arguments)
