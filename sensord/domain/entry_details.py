"""The time-resolved part of an entry, from which summaries and events are computed."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import msgpack

from sensord.domain.measurement import TagSpan

_NO_LEVEL = -(2**15)

Interval = tuple[int, int]  # [start, end) in milliseconds.


@dataclass(frozen=True, slots=True)
class EntryDetails:
    """The fields have the meanings given in `Levels` and `Measurement`. Each may be empty."""

    step_laeq_dbfs: tuple[float | None, ...] = ()
    step_lamax_dbfs: tuple[float | None, ...] = ()
    fast_histogram_ms: Mapping[int, int] = field(default_factory=dict)
    spans: tuple[TagSpan, ...] = ()
    dropouts_ms: tuple[Interval, ...] = ()  # Offsets from the start of the segment.

    def to_bytes(self) -> bytes:
        """Return the MessagePack form that Redis and the outbox store. Levels have two decimals."""
        spans = [
            (span.tag, round(span.start * 1000), round(span.end * 1000), round(span.probability * 1000),
             round(span.laeq_dbfs * 100), round(span.lamax_dbfs * 100))
            for span in self.spans
        ]  # fmt: skip
        steps = _pack_levels(self.step_laeq_dbfs), _pack_levels(self.step_lamax_dbfs)
        return bytes(msgpack.packb((*steps, dict(self.fast_histogram_ms), spans, self.dropouts_ms)))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parse the output of `to_bytes`."""
        laeq, lamax, histogram, rows, dropouts = msgpack.unpackb(data, use_list=False, strict_map_key=False)
        spans = tuple(
            TagSpan(tag, start / 1000, end / 1000, probability / 1000, mean / 100, peak / 100)
            for tag, start, end, probability, mean, peak in rows
        )
        return cls(_unpack_levels(laeq), _unpack_levels(lamax), histogram, spans, dropouts)


def _pack_levels(levels: Sequence[float | None]) -> bytes:
    values = [_NO_LEVEL if level is None else round(level * 100) for level in levels]
    return struct.pack(f">{len(values)}h", *values)


def _unpack_levels(data: bytes) -> tuple[float | None, ...]:
    return tuple(None if value == _NO_LEVEL else value / 100 for (value,) in struct.iter_unpack(">h", data))
