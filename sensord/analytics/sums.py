"""The additive sums from which all aggregates are computed. They are integers, so order does not matter.

Redis stores two MessagePack maps per local hour, calibration and set of conditions. A "triple" is
[milliseconds, low word of energy, high word of energy]. The first map is all that long ranges need:

    segments, simulated    counts
    silent, dropout        milliseconds
    offset                 the hour's UTC offset in seconds
    models                 {model: milliseconds of sound}
    sound                  a triple
    peak                   LAmax and its time, from `encode_peak`
    tags                   {tag: the triple of the segments with the tag, then the triple of its events}

The second has the distributions:

    fast                   {bin of the fast-weighted level in dBFS: milliseconds}
    levels                 {bin of a segment's LAeq, in dB SPL if calibrated: milliseconds}, without `fast`
    quarters               {"0" to "3": {sound, peak}}
    bands                  {"C" or a third-octave band's index: a triple}
    lcpeak                 {max: hundredths of a dBFS}

Schema version 1 has one map, with `levels`, `max` instead of `peak`, and only the first triple of each tag.
"""

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sensord.analytics.energy import compute_energy
from sensord.analytics.intervals import clip_intervals, sum_lengths
from sensord.analytics.sound import SegmentMeter, Sound
from sensord.domain.entry import Entry, select_present_tags
from sensord.domain.entry_details import Interval
from sensord.domain.measurement import TagSpan
from sensord.domain.timezones import HOUR_MS, QUARTER_MS, get_utc_offset_ms, parse_timezone
from sensord.util.errors import SensordError

LOW_WORD_MODULUS = 2**32  # An hour's energy needs 85 bits and a Lua number has 53, so it is split in two.
BINS_PER_DB = 2
ZERO_DB_BIN = 2000  # Offsets the bins from 1, 2, 3..., which Lua would pack as an array.
PEAK_TIME_MODULUS, PEAK_ZERO_DB = 2**33, 20_000
CONDITIONS = ("wind", "rain", "clipped")  # In the order of their stored bits.
MAXIMUM_KEYS = ("max", "peak")

Sums = dict[str, Any]
Thresholds = Mapping[str, Mapping[str, float]]  # By model, then by tag.


class IntervalSums(NamedTuple):
    """The sums of one time interval under one calibration and one bit set of CONDITIONS."""

    start_ms: int
    calibration_db: float | None
    sums: Sums
    conditions: int = 0


class HourContribution(NamedTuple):
    """What an entry adds to one local hour."""

    start_ms: int
    utc_offset_ms: int
    counted_ms: int  # Sound, silence and dropouts.
    sums: Sums
    distributions: Sums
    spans: list[tuple[TagSpan, Sound]]


def encode_conditions(names: Collection[str]) -> int:
    """Return the bit set of `names`."""
    if unknown := sorted(set(names) - set(CONDITIONS)):
        raise SensordError(f"cannot exclude {unknown[0]!r}: expected any of {', '.join(CONDITIONS)}")
    return sum(1 << bit for bit, name in enumerate(CONDITIONS) if name in names)


def get_conditions(entry: Entry) -> int:
    """Return the bit set of the CONDITIONS under which the entry was recorded."""
    weather = {key: entry.tags[key] for key in ("coarse.wind", "coarse.rain") if key in entry.tags}
    present = select_present_tags(weather, entry.thresholds)
    return ("coarse.wind" in present) | ("coarse.rain" in present) << 1 | ("clipped" in entry.flags) << 2


def encode_peak(lamax_dbfs: float, time_ms: int) -> int:
    """Return an integer whose maximum is the highest level at its earliest second. Time 0 is unknown."""
    return (round(lamax_dbfs * 100) + PEAK_ZERO_DB + 1) * PEAK_TIME_MODULUS - 1 - time_ms // 1000


def compute_hour_contributions(entry: Entry, counted: Sequence[Interval]) -> Iterator[HourContribution]:
    """Yield the entry's contribution to each local hour that it overlaps.

    `counted` is the part of its time that no other entry has contributed.
    """
    zone, meter = parse_timezone(entry.timezone), SegmentMeter(entry)
    time_ms, end_ms = entry.recorded_at, entry.recorded_at + entry.duration_ms
    while time_ms < end_ms:
        utc_offset_ms = get_utc_offset_ms(time_ms, zone)
        start_ms = time_ms - (time_ms + utc_offset_ms) % HOUR_MS
        intervals = clip_intervals(counted, time_ms, start_ms + HOUR_MS)
        sound = None if "silent" in entry.flags else meter.measure_sound(intervals)
        spans = list(meter.measure_spans(intervals)) if sound else []
        sums = compute_sums(entry, sum_lengths(intervals), sound, spans)
        sums["segments"] = int(time_ms == entry.recorded_at)
        distributions = _compute_distributions(entry, sound, meter.live_ms) if sound else {}
        if "minute_unknown" in entry.flags:
            spans = []
        elif sound:
            distributions["quarters"] = _compute_quarters(meter, intervals, sound, start_ms)
        yield HourContribution(start_ms, utc_offset_ms, sum_lengths(intervals), sums, distributions, spans)
        time_ms = start_ms + HOUR_MS


def compute_sums(
    entry: Entry, counted_ms: int, sound: Sound | None, spans: Iterable[tuple[TagSpan, Sound]] = ()
) -> Sums:
    """Return the sums, except for "segments", of `counted_ms` of an entry, which contain `sound`."""
    sound_ms = sound.duration_ms if sound else 0
    sums: Sums = {"models": {entry.model: sound_ms}}
    if "simulated" in entry.flags:
        sums["simulated"] = 1
    if counted_ms > sound_ms:
        sums["silent" if "silent" in entry.flags else "dropout"] = counted_ms - sound_ms
    if sound:
        sums |= _compute_sound_sums(sound)
        tags = {tag: [*sums["sound"], 0, 0, 0] for tag in entry.present}
        for span, span_sound in spans:
            if values := tags.get(span.tag):
                values[3:] = map(operator.add, values[3:], _split_energy(*span_sound[2:4]))
        if tags:
            sums["tags"] = tags
    return sums


def add_sums(total: Sums, increment: Sums) -> None:
    """Add `increment` to `total` in place, as `add_sums` in entry.lua does in Redis."""
    for name, value in increment.items():
        if isinstance(value, dict):
            add_sums(total.setdefault(name, {}), value)
        elif name not in total:
            total[name] = value
        elif isinstance(value, list):
            total[name] = list(map(operator.add, total[name], value))
        else:
            total[name] = max(total[name], value) if name in MAXIMUM_KEYS else total[name] + value


def exclude_conditions(interval: IntervalSums, conditions: int) -> IntervalSums:
    """Return the interval with its sound counted as "excluded" if it has any of the `conditions` bits."""
    if not interval.conditions & conditions or "sound" not in interval.sums:
        return interval
    kept = {key: interval.sums[key] for key in ("segments", "offset", "dropout") if key in interval.sums}
    models = dict.fromkeys(interval.sums["models"], 0)
    excluded = {"excluded": interval.sums["sound"][0], "sound": [0, 0, 0], "peak": 0, "models": models}
    return interval._replace(sums=kept | excluded)


def _split_energy(duration_ms: int, energy: float) -> list[float]:
    high, low = divmod(max(1, round(energy)), LOW_WORD_MODULUS)
    return [duration_ms, low, high if high < 2**53 else float(high)]


def _compute_sound_sums(sound: Sound) -> Sums:
    peak = encode_peak(sound.lamax_dbfs, sound.lamax_at_ms)
    return {"sound": _split_energy(sound.duration_ms, sound.energy), "peak": peak}


def _compute_quarters(meter: SegmentMeter, intervals: Sequence[Interval], sound: Sound, hour_ms: int) -> Sums:
    first, last = (sound.start_ms - hour_ms) // QUARTER_MS, (sound.end_ms - 1 - hour_ms) // QUARTER_MS
    if first == last:
        return {str(first): _compute_sound_sums(sound)}
    quarters = {}
    for index in range(first, last + 1):
        start_ms = hour_ms + index * QUARTER_MS
        if part := meter.measure_sound(clip_intervals(intervals, start_ms, start_ms + QUARTER_MS)):
            quarters[str(index)] = _compute_sound_sums(part)
    return quarters


def _compute_distributions(entry: Entry, sound: Sound, live_ms: int) -> Sums:
    """These are known only for the whole segment, so a part of it gets them in proportion to its time."""
    duration_ms, sums = sound.duration_ms, dict[str, Any]()
    if histogram := entry.details and entry.details.fast_histogram_ms:
        fraction = duration_ms / live_ms
        sums["fast"] = {index + ZERO_DB_BIN: round(ms * fraction) for index, ms in histogram.items()}
    else:
        level = entry.laeq_dbfs if entry.laeq is None else entry.laeq
        sums["levels"] = {round(level * BINS_PER_DB) + ZERO_DB_BIN: duration_ms}
    if extended := entry.extended:
        levels = ("C", extended.lceq_dbfs), *enumerate(extended.third_octaves_dbfs)
        energies = ((str(band), compute_energy(level, duration_ms)) for band, level in levels)
        sums["bands"] = {band: _split_energy(duration_ms, energy) for band, energy in energies}
        sums["lcpeak"] = {"max": round(extended.lcpeak_dbfs * 100)}
    return sums
