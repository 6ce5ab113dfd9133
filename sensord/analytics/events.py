"""Joins the spans in which a tag is active into events.

A span, measured and placed in time, is a fragment. Fragments of one tag that are at most MAX_PAUSE_MS apart
form one event. Joining is associative and commutative, so entry.lua can join the fragments of an hour as
they arrive, and `join_fragments` can join the hours.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from sensord.analytics.energy import compute_energy, compute_mean_level, round_levels
from sensord.analytics.sums import CONDITIONS
from sensord.domain.event import Event
from sensord.domain.measurement import TagSpan

MAX_PAUSE_MS = 1000

# `tag` is an index into a list of keys. The two values in dB SPL are NaN for an uncalibrated fragment.
FRAGMENT_DTYPE = np.dtype([
    ("tag", "i4"), ("start", "i8"), ("end", "i8"), ("measured_ms", "i8"), ("probability", "f8"),
    ("energy", "f8"), ("lamax_dbfs", "f8"), ("spl_energy", "f8"), ("lamax", "f8"), ("conditions", "u1"),
], align=True)  # fmt: skip
_REDUCERS: dict[str, np.ufunc] = {
    **dict.fromkeys(("end", "probability", "lamax_dbfs", "lamax"), np.maximum),
    **dict.fromkeys(("measured_ms", "energy", "spl_energy"), np.add),
    "conditions": np.bitwise_or,
}
_TAG_STRIDE_MS = 2**48  # Separates the tags on one time axis.
_EVENTS_PER_CHUNK = 1024
_CONDITION_NAMES = [
    tuple(name for bit, name in enumerate(CONDITIONS) if conditions >> bit & 1)
    for conditions in range(2 ** len(CONDITIONS))
]

Fragments = NDArray[np.void]


def join_fragments(fragments: Fragments) -> Fragments:
    """Return one row per event, by tag and then by start. The rows of `fragments` may be in any order."""
    if not len(fragments):
        return fragments
    origins = fragments["tag"].astype(np.int64) * _TAG_STRIDE_MS
    order = np.argsort(origins + fragments["start"], kind="stable")
    fragments, origins = fragments.take(order), origins[order]
    pauses_ms = (origins + fragments["start"])[1:] - np.maximum.accumulate(origins + fragments["end"])[:-1]
    first_rows = np.flatnonzero(np.r_[True, pauses_ms > MAX_PAUSE_MS])
    events = fragments.take(first_rows)
    for name, reducer in _REDUCERS.items():
        events[name] = reducer.reduceat(fragments[name], first_rows)
    return events


def sort_events(events: Fragments, tags: Sequence[str]) -> Fragments:
    """Return the rows of `join_fragments` by start and then by tag key."""
    tag_ranks = np.argsort(np.argsort(tags))
    return events.take(np.lexsort((tag_ranks[events["tag"]], events["start"])))


def select_loudest_events(events: Fragments, count: int, tags: Sequence[str]) -> Fragments:
    """Return the `count` rows with the highest LAFmax, highest first. Calibrated events rank first."""
    levels = np.where(np.isnan(events["lamax"]), events["lamax_dbfs"] - 1000, events["lamax"])
    if 0 < count < len(events):
        is_candidate = levels >= np.partition(levels, -count)[-count]
        events, levels = events[is_candidate], levels[is_candidate]
    tag_ranks = np.argsort(np.argsort(tags))
    return events.take(np.lexsort((tag_ranks[events["tag"]], events["start"], -levels))[:count])


def iter_events(sensor_id: str, events: Fragments, tags: Sequence[str]) -> Iterator[Event]:
    """Yield the rows of `join_fragments` as events."""
    for offset in range(0, len(events), _EVENTS_PER_CHUNK):
        rows = events[offset : offset + _EVENTS_PER_CHUNK]
        levels = [
            round_levels(values)
            for energy, lamax in ((rows["spl_energy"], rows["lamax"]), (rows["energy"], rows["lamax_dbfs"]))
            for values in (compute_mean_level(energy, rows["measured_ms"]), lamax, _compute_sel(energy))
        ]
        yield from map(
            Event,
            [sensor_id] * len(rows),
            [tags[index] for index in rows["tag"].tolist()],
            *(rows[name].tolist() for name in ("start", "end", "probability")),
            *levels,
            (rows["measured_ms"] / 1000).tolist(),
            [_CONDITION_NAMES[conditions] for conditions in rows["conditions"].tolist()],
        )


def join_spans(spans: Iterable[TagSpan]) -> list[TagSpan]:
    """Return the events of spans on one time axis, by start and then by tag."""
    tag_indices: dict[str, int] = {}
    rows = []
    for span in spans:
        start_ms, end_ms = round(span.start * 1000), round(span.end * 1000)
        measured_ms, tag_index = max(1, end_ms - start_ms), tag_indices.setdefault(span.tag, len(tag_indices))
        levels = compute_energy(span.laeq_dbfs, measured_ms), span.lamax_dbfs, np.nan, np.nan
        rows.append((tag_index, start_ms, end_ms, measured_ms, span.probability, *levels, 0))
    tags = list(tag_indices)
    events = iter_events("", sort_events(join_fragments(np.array(rows, FRAGMENT_DTYPE)), tags), tags)
    return [
        TagSpan(e.tag, e.started_at / 1000, e.ended_at / 1000, e.probability, e.laeq_dbfs, e.lamax_dbfs)
        for e in events
    ]


def _compute_sel(energy: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the sound exposure level: the level of one second with the same energy."""
    return compute_mean_level(energy, 1000)
