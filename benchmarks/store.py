"""Measure the store: CPU time to write an entry and to evaluate rules, and the time to read history.

python -m benchmarks.store
"""

import random
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from datetime import date, timedelta
from functools import partial
from itertools import count
from pathlib import Path

from redis import Redis

from sensord.alerts.evaluator import RuleEvaluator
from sensord.alerts.state_store import AlertStateStore
from sensord.domain.entry import Entry
from sensord.domain.entry_details import EntryDetails
from sensord.domain.measurement import TagSpan
from sensord.domain.taxonomy import SONYC
from sensord.domain.timezones import DAY_MS, HOUR_MS
from sensord.export.csv_file import write_csv
from sensord.export.tables import Selection, build_entry_table
from sensord.settings import Settings
from sensord.store.deletion import delete_range
from sensord.store.outbox import Outbox
from sensord.store.reader import Reader
from sensord.store.writer import Writer
from tests.support.entries import get_now_ms, make_entry
from tests.support.servers import run_redis

RULES = [
    {"name": "works", "tag": "jackhammer", "above_db": 70, "count": 3, "of": 6, "outside": "mon-fri 7-18"},
    {"name": "offline", "quiet_s": 600},
]
THRESHOLDS = dict.fromkeys(SONYC.keys, 0.5)
EVENT_DAY_COUNT = 90
rng = random.Random(0)


def make_street_entry(sensor_id: str, time_ms: int, common_count: int = 12) -> Entry:
    """Return an entry with all SONYC tags, of which the first `common_count` are sometimes present."""
    tags = {
        key: round(rng.random() * (0.6 if i < common_count else 0.3), 3) for i, key in enumerate(SONYC.keys)
    }
    level = round(rng.gauss(-58, 5), 2)
    steps = tuple(round(rng.gauss(level, 2), 2) for _ in range(20))
    spans = tuple(
        TagSpan(
            tag,
            start := rng.choice([0, 0, 0, 2, 5]),
            rng.choice([start + 2, 10, 10]),
            probability,
            level,
            level + 5,
        )
        for tag, probability in tags.items()
        if probability >= THRESHOLDS[tag]
    )
    histogram_ms = {index: 500 * size for index, size in Counter(round(2 * step) for step in steps).items()}
    return make_entry(
        time_ms,
        sensor_id=sensor_id,
        level=level,
        details=EntryDetails(steps, steps, histogram_ms, spans),
        calibration_db=120,
        tags=tags,
        thresholds=THRESHOLDS,
        timezone="America/New_York",
        seq=time_ms // 10_000,
    )


def measure_operation(client: Redis, label: str, item_count: int, operation: Callable[[], object]) -> None:
    """Print the CPU time of `operation` in this process and in Redis, divided by `item_count`."""

    def get_redis_cpu_s() -> float:
        return sum(client.info("cpu")[f"used_cpu_{kind}"] for kind in ("user", "sys"))

    before = time.process_time(), get_redis_cpu_s(), time.perf_counter()
    operation()
    after = time.process_time(), get_redis_cpu_s(), time.perf_counter()
    python, redis, wall = (
        (end - start) * 1000 / item_count for start, end in zip(before, after, strict=True)
    )
    print(f"{label:46} Python {python:8.3f} ms   Redis {redis:7.3f} ms   wall {wall:8.3f} ms", flush=True)


def write_year_of_summaries(writer: Writer, client: Redis, start: int) -> None:
    """Write one whole day, and copy its summaries to the 364 after it, and its events to the last 90."""
    writer.write_outcomes([make_street_entry("year", start + 10_000 * i) for i in range(8640)])
    first_day = start // DAY_MS
    for name in ("summaries", "distributions", "events"):
        fields = client.hgetall(f"sensord:{{year}}:{name}:{first_day}")
        for day_offset in range(365 - EVENT_DAY_COUNT if name == "events" else 1, 365):
            shifted = {shift_field(field, day_offset * DAY_MS): value for field, value in fields.items()}
            client.hset(f"sensord:{{year}}:{name}:{first_day + day_offset}", mapping=shifted)
    client.zadd("sensord:{year}:days", {str(first_day + offset): get_now_ms() for offset in range(365)})


def shift_field(field: bytes, shift_ms: int) -> bytes:
    return re.sub(rb"\d{13}", lambda match: b"%d" % (int(match[0]) + shift_ms), field, count=1)


def main(url: str, directory: Path) -> None:
    settings = Settings(redis_url=url, timezone="America/New_York", alerts={"rules": RULES})
    client, writer, reader = Redis.from_url(url), Writer(settings), Reader(settings)
    start = (get_now_ms() // DAY_MS - 365) * DAY_MS
    end, first_day = start + 365 * DAY_MS, date(1970, 1, 1) + timedelta(milliseconds=start)
    write_year_of_summaries(writer, client, start)

    times = count(start, 10_000)
    for size in (1, 16):
        batches = [[make_street_entry("new", next(times)) for _ in range(size)] for _ in range(1600 // size)]
        measure_operation(
            client,
            f"write an entry, in batches of {size}",
            1600,
            lambda b=batches: [*map(writer.write_outcomes, b)],
        )

    outbox, entries = (
        Outbox(directory, 10**9),
        [make_street_entry("year", start) for _ in range(2000)],
    )
    measure_operation(client, "put an entry in the outbox", 2000, lambda: outbox.put_outcomes(entries))
    print(f"{'an entry in the outbox':46} {outbox.size_bytes / 2000:.0f} bytes")

    evaluator = RuleEvaluator(reader, AlertStateStore(reader.connection, "benchmark"), settings, lambda: True)
    writer.write_outcomes([make_street_entry(str(index), get_now_ms() - 10_000) for index in range(1000)])
    while evaluator.evaluate_batch():
        pass
    cpu_s = 0.0
    for tick in range(40):  # Simulates 100 segments and two evaluations per second.
        writer.write_outcomes(
            [make_street_entry(str((50 * tick + i) % 1000), get_now_ms()) for i in range(50)]
        )
        cpu_s -= time.process_time()
        evaluator.evaluate_batch()
        cpu_s += time.process_time()
    print(f"{'two alert rules, for an entry of 1,000 sensors':46} Python {cpu_s / 2:8.3f} ms")

    selection = Selection(["year"])
    for label, operation in {
        "overview of 1,000 sensors": reader.overview,
        "a year of hourly summaries": lambda: list(reader.hourly("year")),
        "one summary of a year": lambda: reader.summarize_range("year"),
        "a year of quarter hours": lambda: reader.quarter_hourly("year"),
        "a day of events": lambda: list(reader.events("year", end - DAY_MS, end)),
        "the loudest events of 90 days": lambda: reader.find_loudest_events("year", start, end),
        "a year of Lden": lambda: reader.daily("year", first_day, first_day + timedelta(364)),
        "a year as a series of days": lambda: reader.series("year", start, end, 86400),
        "a year as a series of hours": lambda: reader.series("year", start, end, 3600),
        "20 hours as a series of minutes": lambda: reader.series(
            "year", start + 4 * HOUR_MS, start + DAY_MS, 60
        ),
    }.items():
        measure_operation(client, label, 1, operation)
    measure_operation(
        client,
        "export an entry",
        8640,
        lambda: write_csv(build_entry_table(reader, selection), directory / "a.csv.gz"),
    )
    delete_minute = partial(delete_range, reader.connection, "year", start + 60_000, start + 120_000)
    measure_operation(client, "delete a minute", 1, delete_minute)
    measure_operation(
        client, "delete a year", 1, partial(delete_range, reader.connection, "year", start, end)
    )


if __name__ == "__main__":
    with run_redis() as server, tempfile.TemporaryDirectory() as directory:
        main(server.url, Path(directory))
