"""Factories of entries and rejections, for tests of the stages after the tagger."""

import math
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from itertools import groupby
from typing import Any
from zoneinfo import ZoneInfo

from sensord.domain.entry import Entry, Rejection, build_entry
from sensord.domain.measurement import Levels, Measurement, TagSpan

THRESHOLDS = {"coarse.engine": 0.5, "coarse.machinery-impact": 0.4, "fine.jackhammer": 0.3}


def get_now_ms() -> int:
    return round(time.time() * 1000)


def parse_time_ms(local: str, zone: str = "UTC") -> int:
    """Return the naive ISO time `local` in `zone` as Unix milliseconds."""
    return round(datetime.fromisoformat(local).replace(tzinfo=ZoneInfo(zone)).timestamp() * 1000)


def make_entry(
    recorded_at: int | None = None,
    *,
    level: float = -50.0,
    calibration_db: float | None = None,
    jackhammer: float = 0.0,
    **overrides: Any,
) -> Entry:
    """Return a unique 10 s entry from sensor 41. `level` is in dBFS, and LAmax is 5 dB above it."""
    values = {
        "sensor_id": "41",
        "segment_id": "clip",
        "recorded_at": get_now_ms() - 10_000 if recorded_at is None else recorded_at,
        "received_at": get_now_ms(),
        "duration": 10.0,
        "model": "street@1",
        "laeq_dbfs": level,
        "lamax_dbfs": round(level + 5, 2),
        "laeq": None if calibration_db is None else round(level + calibration_db, 2),
        "lamax": None if calibration_db is None else round(level + 5 + calibration_db, 2),
        "tags": {"coarse.engine": 0.1, "coarse.machinery-impact": jackhammer, "fine.jackhammer": jackhammer},
        "thresholds": THRESHOLDS,
        "identity": uuid.uuid4().hex,
    }
    return Entry(**values | overrides)


def make_measured_entry(
    recorded_at: int,
    levels: Sequence[float],
    active: Sequence[tuple[float, float]] = (),
    *,
    tag: str = "fine.jackhammer",
    **overrides: Any,
) -> Entry:
    """Return an entry as the tagger gives it, with one of `levels` (dBFS) per 0.5 s and a 120 dB calibration.

    `tag` is active in the `active` spans, which are in seconds. Each step's LAFmax is 1 dB above its LAeq.
    """

    def measure(steps: Sequence[float]) -> tuple[float, float]:
        return round(10 * math.log10(sum(10 ** (step / 10) for step in steps) / len(steps)), 2), max(
            steps
        ) + 1

    histogram_ms = {
        index: 500 * count for index, count in Counter(math.floor(2 * step) for step in levels).items()
    }
    measurement = Measurement(
        dict.fromkeys((*THRESHOLDS, "coarse.wind", "coarse.rain"), 0.0) | {tag: 0.9 * bool(active)},
        Levels(*measure(levels), tuple(levels), tuple(step + 1 for step in levels), histogram_ms),
        tuple(
            TagSpan(tag, start, end, 0.9, *measure(levels[round(2 * start) : round(2 * end)]))
            for start, end in active
        ),
    )
    values = {
        "sensor_id": "41",
        "segment_id": "clip",
        "identity": uuid.uuid4().hex,
        "received_at": get_now_ms(),
        "timezone": "UTC",
        "duration_s": len(levels) / 2,
        "model": "street@2",
        "thresholds": THRESHOLDS,
        "calibration_db": 120,
    }
    return build_entry(measurement, recorded_at=recorded_at, **values | overrides)


def cut_recording(
    start_ms: int, levels: Sequence[float], first_step: int, step_count: int = 20, **overrides: Any
) -> Entry:
    """Return one segment of a recording with `levels` per 0.5 s, whose tag is active above -45 dBFS."""
    steps, active, index = levels[first_step : first_step + step_count], [], 0
    for is_active, run in groupby(steps, lambda level: level > -45):
        start, index = index, index + len(list(run))
        active += [(start / 2, index / 2)] * is_active
    return make_measured_entry(start_ms + 500 * first_step, steps, active, **overrides)


def make_rejection(**overrides: Any) -> Rejection:
    values = {
        "sensor_id": "41",
        "topic": "sensors/41/audio",
        "reason": "corrupt",
        "detail": "this is not audio",
        "received_at": get_now_ms(),
        "identity": uuid.uuid4().hex,
    }
    return Rejection(**values | overrides)
