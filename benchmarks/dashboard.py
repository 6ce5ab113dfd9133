"""Time the overview of 1,000 sensors and a year of one sensor, in Chromium against a real Redis.

python -m benchmarks.dashboard [--sensors COUNT] [--runs COUNT] [--screenshots DIR]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from playwright.sync_api import Browser, Page
from redis import Redis

from benchmarks.store import make_street_entry, write_year_of_summaries
from sensord.domain.timezones import HOUR_MS
from sensord.settings import Settings
from sensord.store.writer import Writer
from tests.support.browser import run_chromium
from tests.support.entries import get_now_ms
from tests.support.servers import run_redis
from tests.support.web import run_web_server

YEAR = datetime.now(UTC).year - 1
# The URL fragment of each view, and an element that requires its data.
VIEWS = {
    "overview": ("#/", ".marker"),
    "week": (f"#/sensor?id=year&period=week&date={YEAR}-12-10", ".days tr:nth-child(7)"),
    "year": (f"#/sensor?id=year&period=year&date={YEAR}-12-10", ".days tr:nth-child(7)"),
}
IS_LOADED_SCRIPT = "(selector) => document.querySelector(selector) && !document.querySelector('[aria-busy]')"
AFTER_PAINT_SCRIPT = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def fill_redis(redis_url: str, sensor_count: int) -> None:
    """Write last year's summaries and the last hour for sensor "year", and one entry per other sensor."""
    with (
        Writer(Settings(redis_url=redis_url, max_sensors=sensor_count + 1)) as writer,
        Redis.from_url(redis_url) as client,
    ):
        now_ms = get_now_ms()
        write_year_of_summaries(writer, client, round(datetime(YEAR, 1, 1, tzinfo=UTC).timestamp() * 1000))
        writer.write_outcomes(
            [
                make_street_entry("year", time_ms)
                for time_ms in range(now_ms - HOUR_MS, now_ms - 10_000, 10_000)
            ]
        )
        entries = [make_street_entry(str(index), now_ms - 10_000) for index in range(sensor_count)]
        writer.write_outcomes(
            [
                replace(e, latitude=random.gauss(40.7, 0.02), longitude=random.gauss(-74, 0.04))
                for e in entries
            ]
        )


def measure_render_time(page: Page, action: Callable[[], object], selector: str) -> float:
    """Return the seconds from `action` until `selector` matches and every query's data is painted."""
    start_s = time.perf_counter()
    action()
    page.wait_for_function(IS_LOADED_SCRIPT, arg=selector)
    page.evaluate(AFTER_PAINT_SCRIPT)
    return time.perf_counter() - start_s


def measure_views(browser: Browser, url: str, screenshot_directory: Path | None) -> dict[str, float]:
    """Open each view's link in a new context, which has an empty cache."""
    seconds = {}
    for name, (fragment, selector) in VIEWS.items():
        with browser.new_context() as context:
            page = context.new_page()
            open_link = partial(page.goto, f"{url}/{fragment}", wait_until="commit")
            seconds[name] = measure_render_time(page, open_link, selector)
            if screenshot_directory:
                page.screenshot(path=screenshot_directory / f"{name}.png", full_page=True)
            if name == "week":
                click_year = partial(page.get_by_role("button", name="Year").dispatch_event, "click")
                seconds["year, from the week"] = measure_render_time(page, click_year, selector)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sensors", type=int, default=1000, metavar="COUNT")
    parser.add_argument("--runs", type=int, default=5, metavar="COUNT")
    parser.add_argument("--screenshots", type=Path, metavar="DIR")
    options = parser.parse_args()
    random.seed(0)
    with run_redis() as redis, run_web_server(redis_url=redis.url) as client, run_chromium() as browser:
        fill_redis(redis.url, options.sensors)
        runs = [
            measure_views(browser, str(client.base_url), options.screenshots) for _ in range(options.runs)
        ]
    for name in runs[0]:
        seconds = sorted(run[name] for run in runs)
        print(f"{name}: median {statistics.median(seconds):.2f} s, {seconds[0]:.2f} to {seconds[-1]:.2f} s")


if __name__ == "__main__":
    main()
