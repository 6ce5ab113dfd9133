"""A simulated week of entries for the dashboard, generated without audio and flagged `simulated`.

Each sensor gets a level for every second, and a list of events. Entries are measured from those.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, tzinfo
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from sensord.analytics.energy import FloatArray
from sensord.demo import complaint
from sensord.demo.simulation import CALIBRATION_DB, SEGMENT_S, SENSORS, SimulatedSensor, SoundSource
from sensord.domain.entry import Entry, build_entry
from sensord.domain.measurement import HISTOGRAM_BIN_DB, LEVEL_STEP_S, Levels, Measurement, TagSpan
from sensord.settings import Settings
from sensord.store.writer import Writer

HOUR_S, WEEK_S = 3600, 7 * 86_400
# (age_s, entry duration_s). Older entries are longer, so that the week is written in seconds.
RESOLUTION_TIERS = ((WEEK_S, 900), (3 * HOUR_S, 100), (HOUR_S // 2, SEGMENT_S), (0, 0))
MIN_EVENT_INTERVAL_S = 300  # The mean interval of a short sound whose schedule has a probability of 1.
CREST_DB = 3  # LAFmax above the LAeq of the same second.
THRESHOLDS = dict.fromkeys(
    sorted(
        {tag for sensor in SENSORS for schedule in sensor.schedules for tag in schedule.source.tags}
        | {tag for incident in complaint.INCIDENTS for tag in incident.source.tags}
        | {"coarse.wind"}
    ),
    0.5,
)


class SimulatedEvent(NamedTuple):
    start_s: int  # Unix time.
    end_s: int
    source: SoundSource
    probability: float


def write_simulated_history(settings: Settings, until_s: int) -> None:
    """Write each sensor's entries for the week before `until_s`."""
    rng = np.random.default_rng(0)
    with Writer(settings) as writer:
        for sensor in SENSORS:
            writer.write_outcomes(list(_simulate_entries(sensor, settings, until_s, rng)))


def _simulate_entries(
    sensor: SimulatedSensor, settings: Settings, until_s: int, rng: Generator
) -> Iterator[Entry]:
    zone, origin_s = settings.get_sensor_timezone(sensor.id), until_s - WEEK_S
    events, outage_s, night_s = list(_draw_scheduled_events(sensor, origin_s, zone, rng)), range(0), range(0)
    if sensor.id == complaint.SENSOR_ID:
        today, (days_ago, *hours) = datetime.fromtimestamp(until_s, zone).date(), complaint.OUTAGE
        outage_s = range(*(complaint.compute_time_s(today, days_ago, hour, zone) for hour in hours))
        night_s = range(
            *(complaint.compute_time_s(today, complaint.COMPLAINT_DAYS_AGO, hour, zone) for hour in (22, 27))
        )
        for source, days_ago, *hours, mean_pause_s in complaint.INCIDENTS:
            start_s, end_s = (complaint.compute_time_s(today, days_ago, hour, zone) for hour in hours)
            events += _draw_events(source, max(start_s, origin_s), min(end_s, until_s), mean_pause_s, rng)
    levels_dbfs = _simulate_levels(sensor, events, origin_s, zone, rng) - CALIBRATION_DB
    starts_s, ends_s = np.array([event[:2] for event in events]).T
    for start_s, end_s in _list_segments(until_s, night_s[::60]):
        if start_s in outage_s:
            continue
        overlapping = [events[index] for index in np.flatnonzero((starts_s < end_s) & (start_s < ends_s))]
        segment_dbfs = levels_dbfs[start_s - origin_s : end_s - origin_s]
        yield build_entry(
            _measure_segment(segment_dbfs, start_s, overlapping, with_steps=start_s in night_s),
            sensor_id=sensor.id,
            segment_id=f"simulated-{start_s}",
            identity=f"simulated-{start_s}",
            recorded_at=start_s * 1000,
            received_at=end_s * 1000,
            timezone=zone.key,
            duration_s=end_s - start_s,
            model="simulated",
            thresholds=THRESHOLDS,
            flags=("simulated",),
            calibration_db=settings.get_sensor(sensor.id).calibration_db,
            latitude=sensor.latitude,
            longitude=sensor.longitude,
        )


def _list_segments(until_s: int, extra_bounds_s: range) -> list[tuple[int, int]]:
    """Return each entry's start and end. Within a tier they are aligned, so none spans two quarter hours."""
    bounds_s = {until_s - age_s for age_s, _ in RESOLUTION_TIERS} | set(extra_bounds_s)
    for (max_age_s, step_s), (min_age_s, _) in pairwise(RESOLUTION_TIERS):
        start_s = until_s - max_age_s
        bounds_s.update(range(start_s + -start_s % step_s, until_s - min_age_s, step_s))
    return list(pairwise(sorted(bounds_s)))


def _draw_scheduled_events(
    sensor: SimulatedSensor, origin_s: int, zone: tzinfo, rng: Generator
) -> Iterator[SimulatedEvent]:
    for schedule in sensor.schedules:
        duration_s = schedule.source.duration_s
        mean_pause_s = max(MIN_EVENT_INTERVAL_S, duration_s) / schedule.probability - duration_s
        for event in _draw_events(schedule.source, origin_s, origin_s + WEEK_S, mean_pause_s, rng):
            times = (datetime.fromtimestamp(time_s, zone) for time_s in event[:2])
            if all(
                local.hour in schedule.hours and (schedule.weekends or local.weekday() < 5) for local in times
            ):
                yield event


def _draw_events(
    source: SoundSource, start_s: int, end_s: int, mean_pause_s: float, rng: Generator
) -> Iterator[SimulatedEvent]:
    while (start_s := start_s + math.ceil(rng.exponential(mean_pause_s))) < end_s:
        stop_s = min(end_s, start_s + math.ceil(source.duration_s * rng.uniform(0.5, 1.5)))
        yield SimulatedEvent(start_s, stop_s, source, round(rng.uniform(0.65, 0.98), 3))
        start_s = stop_s


def _simulate_levels(
    sensor: SimulatedSensor, events: Sequence[SimulatedEvent], origin_s: int, zone: tzinfo, rng: Generator
) -> FloatArray:
    """Return the LAeq of each second of the week, in dB SPL."""
    local = datetime.fromtimestamp(origin_s, zone)
    hours = local.hour + (60 * local.minute + np.arange(WEEK_S)) / HOUR_S
    diurnal_db = -5 * np.cos((hours - 3) / 24 * math.tau)  # Minimum at 03:00.
    drift_db = np.interp(np.arange(WEEK_S), np.arange(0, WEEK_S, 600), rng.normal(0, 1, WEEK_S // 600))
    power = 10 ** ((sensor.background_db + diurnal_db + drift_db) / 10)
    for start_s, end_s, source, _ in events:
        power[start_s - origin_s : end_s - origin_s] += 10 ** (rng.normal(source.level_db, 2) / 10)
    return np.asarray(10 * np.log10(power) + rng.normal(0, 1.5, WEEK_S))


def _measure_segment(
    levels_dbfs: FloatArray, start_s: int, events: Sequence[SimulatedEvent], *, with_steps: bool
) -> Measurement:
    """`with_steps` adds the levels over time, which time the maximum but are slow to write."""
    tags, spans = dict.fromkeys(THRESHOLDS, 0.0), []
    for tag in {tag for event in events for tag in event.source.tags}:
        is_active = np.zeros(len(levels_dbfs) + 2, bool)
        for event in (event for event in events if tag in event.source.tags):
            is_active[1:-1][max(0, event.start_s - start_s) : event.end_s - start_s] = True
            tags[tag] = max(tags[tag], event.probability)
        for start, end in np.flatnonzero(np.diff(is_active)).reshape(-1, 2).tolist():
            spans.append(TagSpan(tag, start, end, tags[tag], *_measure_levels(levels_dbfs[start:end])))
    bins, counts = np.unique(np.floor(levels_dbfs / HISTOGRAM_BIN_DB).astype(int), return_counts=True)
    histogram_ms = dict(zip(bins.tolist(), (1000 * counts).tolist(), strict=True))
    levels = Levels(*_measure_levels(levels_dbfs), fast_histogram_ms=histogram_ms)
    if with_steps:
        steps = np.repeat(levels_dbfs, round(1 / LEVEL_STEP_S))
        means, maxima = (tuple(values.round(2).tolist()) for values in (steps, steps + CREST_DB))
        levels = replace(levels, step_laeq_dbfs=means, step_lamax_dbfs=maxima)
    return Measurement(tags, levels, tuple(spans))


def _measure_levels(levels_dbfs: FloatArray) -> tuple[float, float]:
    """Return LAeq and LAFmax."""
    mean_power = float((10 ** (levels_dbfs / 10)).sum()) / len(levels_dbfs)
    return round(10 * math.log10(mean_power), 2), round(float(levels_dbfs.max()) + CREST_DB, 2)
