"""Counts lost segments from gaps in the sensors' sequence numbers.

For each UTC day and `boot_id`, Redis stores a sequence range: the lowest and highest `seq`, their
recording times, and the number of segments received. None of these depends on the order of arrival.
To bound their number, entry.lua folds the oldest ranges into daily totals of missing and received segments.
"""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import xxhash

from sensord.domain.entry import Entry
from sensord.domain.timezones import DAY_MS

SEQ_LIMIT = 2**53  # Lua numbers represent integers exactly below this.
_FIELD_PATTERN = re.compile(r"seq:(\d+):(\w*)")
_TOTAL_PATTERN = re.compile(r"(\d+) (\d+)")
_VALUE_PATTERN = re.compile(r"\d+( \d+){4}")


class _SequenceRange(NamedTuple):
    boot_hash: str
    day: int
    min_seq: int
    min_seq_at_ms: int
    max_seq: int
    max_seq_at_ms: int
    segment_count: int

    @property
    def has_reset(self) -> bool:
        """Whether a counter with no `boot_id` was reset, which makes the day's gaps unknown."""
        return not self.boot_hash and self.min_seq_at_ms > self.max_seq_at_ms + 1000


def get_sequence_field(entry: Entry) -> str | None:
    """Return the field of the sensor's state hash that counts the entry, or None without a valid `seq`."""
    if entry.seq is None or not 0 <= entry.seq < SEQ_LIMIT:
        return None
    boot_hash = xxhash.xxh3_64_hexdigest(ascii(entry.boot_id).encode()) if entry.boot_id else ""
    return f"seq:{entry.recorded_at // DAY_MS}:{boot_hash}"


def count_gaps(state: Mapping[str, str]) -> tuple[int, int]:
    """Return the numbers of missing and of received sequence numbers in a sensor's state hash."""
    ranges = sorted(
        _SequenceRange(match[2], int(match[1]), *map(int, value.split()))
        for field, value in state.items()
        if (match := _FIELD_PATTERN.fullmatch(field)) and _VALUE_PATTERN.fullmatch(value)
    )
    merged = ranges[:1]
    for previous, current in pairwise(ranges):
        if _is_continuation(previous, current):
            merged[-1] = merged[-1]._replace(
                min_seq=min(merged[-1].min_seq, current.min_seq),
                max_seq=max(merged[-1].max_seq, current.max_seq),
                segment_count=merged[-1].segment_count + current.segment_count,
            )
        else:
            merged.append(current)
    gaps = (item.max_seq - item.min_seq + 1 - item.segment_count for item in merged if not item.has_reset)
    missing, received = sum(max(0, gap) for gap in gaps), sum(item.segment_count for item in ranges)
    for field, value in state.items():
        if field.endswith(":total") and (total := _TOTAL_PATTERN.fullmatch(value)):
            missing, received = missing + int(total[1]), received + int(total[2])
    return missing, received


def find_expired_sequence_fields(state: Mapping[str, str], retention_days: float) -> list[str]:
    """Return the fields of ranges that are more than `retention_days` older than the sensor's newest."""
    days = {field: int(match[1]) for field in state if (match := _FIELD_PATTERN.fullmatch(field))}
    oldest_day = max(days.values(), default=0) - max(1, retention_days)
    return [field for field, day in days.items() if day < oldest_day]


def _is_continuation(previous: _SequenceRange, current: _SequenceRange) -> bool:
    if previous.boot_hash != current.boot_hash or previous.has_reset or current.has_reset:
        return False
    return bool(current.boot_hash) or current.min_seq > previous.max_seq
