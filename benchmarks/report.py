"""Measures the report, the alert history, limit evaluation and delivery after an outage, on a private Redis.

Run `python -m benchmarks.report`. Times are this process's CPU time, with the wall time in parentheses.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from sensord.alerts import evaluator as evaluator_module
from sensord.alerts.evaluator import RuleEvaluator
from sensord.alerts.sender import AlertSender
from sensord.alerts.state_store import AlertStateStore
from sensord.demo import servers
from sensord.domain.alert import Alert
from sensord.domain.entry import Entry
from sensord.domain.entry_details import EntryDetails
from sensord.domain.measurement import TagSpan
from sensord.domain.timezones import DAY_MS, QUARTER_MS
from sensord.export.report import render_report
from sensord.settings import Settings
from sensord.store.reader import Reader
from sensord.store.writer import Writer
from tests.support.entries import get_now_ms, make_entry

RULE = {"name": "Limit", "above_db": 55, "period_s": 900}
EVENTS = EntryDetails(
    spans=tuple(TagSpan("coarse.engine", s, s + 8, 0.9, -55, -50) for s in range(0, 900, 90))
)
ALERT_COUNT, SENSOR_COUNT = 12_000, 1000


@contextmanager
def measure(name: str, count: int = 1) -> Iterator[None]:
    cpu_s, wall_s = time.process_time(), time.perf_counter()
    yield
    cpu_ms, wall_ms = (1000 * s / count for s in (time.process_time() - cpu_s, time.perf_counter() - wall_s))
    print(f"{name:58} {cpu_ms:9.2f} ms ({wall_ms:.2f})")


def make_quarter(start_ms: int) -> Entry:
    """Return 15 minutes with ten events. One hour in five exceeds the limit."""
    level = -60.0 if start_ms // (4 * QUARTER_MS) % 5 == 0 else -70.0
    entry = make_entry(start_ms, duration=900.0, level=level, calibration_db=120, details=EVENTS)
    return replace(entry, tags={**entry.tags, "coarse.engine": 0.9})


def measure_reports(settings: Settings, reader: Reader, writer: Writer) -> None:
    end_ms = get_now_ms() // DAY_MS * DAY_MS
    writer.write_outcomes(list(map(make_quarter, range(end_ms - 366 * DAY_MS, end_ms, QUARTER_MS))))
    render_report(reader, settings, "41", end_ms - DAY_MS, end_ms)  # Compiles the template.
    for day_count in (1, 7, 35, 70, 366):
        with measure(f"report of {day_count} days, 960 events a day"):
            page = render_report(reader, settings, "41", end_ms - day_count * DAY_MS, end_ms)
        print(f"{'':58} {len(page) / 1000:9.0f} kB")


def measure_limit_evaluation(settings: Settings, reader: Reader, writer: Writer) -> None:
    evaluator_module.LIMIT_INTERVAL_MS = 0  # An upper bound: each segment causes a read.
    evaluator = RuleEvaluator(reader, AlertStateStore(reader.connection, "a"), settings, lambda: True)
    start_ms = get_now_ms() - 60_000
    writer.write_outcomes(
        [
            make_entry(start_ms, sensor_id=f"s{i}", level=-70.0, calibration_db=120)
            for i in range(SENSOR_COUNT)
        ]
    )
    while evaluator.evaluate_batch():
        pass
    with measure(f"reading a pending period, each of {SENSOR_COUNT} sensors", SENSOR_COUNT):
        evaluator.evaluate_batch()


def measure_outage(reader: Reader) -> None:
    store, payloads = AlertStateStore(reader.connection, "a"), list[bytes]()
    store.destinations, sender = ["webhook"], AlertSender(store, "webhook")
    store.initialize_history()
    template = Alert(
        episode="", state="closed", rule="Limit", sensor_id="41", started_at=0, message="x" * 140
    )
    for first in range(0, ALERT_COUNT, 500):
        store.append_alerts(
            [replace(template, episode=f"{i:016x}", started_at=i) for i in range(first, first + 500)]
        )
    sender.send_payload = payloads.append
    with measure(f"delivering each of {ALERT_COUNT:,} alerts after an outage", ALERT_COUNT):
        while sender.send_next_alert():
            pass
    print(f"{'':58} {len(payloads):9,} delivered")
    with measure("listing 50 episodes"):
        list(islice(reader.episodes(), 50))
    with measure(f"listing {ALERT_COUNT:,} episodes"):
        list(reader.episodes())


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, servers.run_redis({"save": '""'}) as server:
        settings = Settings(redis_url=server.url, state_dir=Path(directory), alerts={"rules": [RULE]})
        with Reader(settings) as reader, Writer(settings) as writer:
            measure_reports(settings, reader, writer)
            measure_limit_evaluation(settings, reader, writer)
            measure_outage(reader)


if __name__ == "__main__":
    main()
