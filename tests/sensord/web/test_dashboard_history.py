"""The sensor page's calendar periods, hours and events, and the comparison page."""

import csv
import math
import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import redis
from playwright.sync_api import expect
from typer.testing import CliRunner

from sensord.cli import app
from sensord.domain.timezones import HOUR_MS
from sensord.store.keys import RedisKeys
from tests.support.browser import PHONE_OPTIONS
from tests.support.entries import get_now_ms, parse_time_ms
from tests.support.servers import run_redis
from tests.support.web import make_engine_entry, run_web_server, write_entries

TIMEZONE = "Asia/Kathmandu"
TODAY = datetime.now(ZoneInfo(TIMEZONE)).date()
MONDAY = TODAY - timedelta(days=TODAY.weekday() + 14)
WEDNESDAY = MONDAY + timedelta(days=2)
WEEK_START = parse_time_ms(f"{MONDAY}T00:00", TIMEZONE)
PEAK_HOUR = WEEK_START + 49 * HOUR_MS  # Wednesday, 01:00.
DOG = {"coarse.engine": 0.1, "coarse.human-voice": 0.0, "coarse.dog": 0.83}
NIGHT_RULE = {"name": "Night", "above_db": 55, "period_s": 900, "during": "23:00-07:00"}


def make_local_entry(sensor_id: str, at: int, **overrides):
    return make_engine_entry(sensor_id, at=at, timezone=TIMEZONE, received_at=get_now_ms(), **overrides)


@pytest.fixture(scope="module")
def store():
    """Sensor 41 has 10 s per hour at 60 dB for a week, 90 dB outside it, and a dog on Wednesday at 01:30."""
    with run_redis() as server:
        hours = {WEEK_START + n * HOUR_MS: 60 if 0 <= n < 168 else 90 for n in range(-2, 170)}
        write_entries(
            server.url,
            make_local_entry("41", PEAK_HOUR + HOUR_MS // 2, level=95, tags=DOG),
            *(make_local_entry("41", time, level=level) for time, level in hours.items()),
            make_local_entry("42", PEAK_HOUR, level=48),
        )
        yield server


@pytest.fixture(scope="module")
def url(store):
    with run_web_server(redis_url=store.url, timezone=TIMEZONE, alerts={"rules": [NIGHT_RULE]}) as client:
        yield str(client.base_url)


def open_period(page, url: str, period: str, sensor_id: str = "41", date=WEDNESDAY, **state) -> None:
    query = "".join(f"&{name}={value}" for name, value in state.items())
    page.goto(f"{url}/#/sensor?id={sensor_id}&period={period}&date={date}{query}")


def find_stat(page, label: str, section: str = "#history"):
    return page.locator(f"{section} .stat", has_text=label)


def match_day(date, suffix: str = "") -> re.Pattern[str]:
    """Browsers differ in the commas of a date, and in the abbreviation of September."""
    return re.compile(f"{date:%a},? {date.day} {date:%b}t?{suffix}")


def test_week_and_day_are_local_calendar_periods_equal_to_export(open_page, url, store):
    page = open_page(timezone_id="America/Los_Angeles")
    for period, first, last in (("week", MONDAY, MONDAY + timedelta(days=6)), ("day", WEDNESDAY, WEDNESDAY)):
        options = ["--sensor", "41", "--from", str(first), "--to", str(last), "--redis-url", store.url]
        export = CliRunner().invoke(app, ["export", "--hourly", "--out", "-", *options]).stdout
        rows = [(float(row["laeq"]), float(row["covered_s"])) for row in csv.DictReader(export.splitlines())]
        covered_s = sum(duration_s for _, duration_s in rows)
        energy = sum(10 ** (level / 10) * duration_s for level, duration_s in rows)
        open_period(page, url, period)
        expect(find_stat(page, "Coverage")).to_contain_text(f"{covered_s / 60:.0f} min of audio")
        laeq = float(find_stat(page, "LAeq").locator("strong").text_content().removesuffix("dB(A)"))
        assert laeq == pytest.approx(10 * math.log10(energy / covered_s), abs=0.06)


def test_coverage_counts_only_elapsed_time(page, url, store):
    # Choose a zone in which today began 10 to 70 minutes ago.
    midnight_ms = (get_now_ms() - 600_000) // HOUR_MS * HOUR_MS
    offset_h = (12 - midnight_ms // HOUR_MS) % 24 - 12
    times = range(midnight_ms, get_now_ms(), 120_000)
    entries = [make_engine_entry("new", at=t, duration=120, timezone=f"{offset_h:+03d}:00") for t in times]
    write_entries(store.url, *entries)
    page.goto(f"{url}/#/sensor?id=new&period=day")
    expect(find_stat(page, "Coverage so far")).to_contain_text(re.compile(r"(100|9\d(\.\d)?)%"))
    expect(page.get_by_role("button", name="Next day")).to_be_disabled()
    page.locator("#history .chart").press("End")
    expect(page.locator("#history .readout")).to_contain_text("In the future")


def test_partly_calibrated_period_shows_coverage_of_its_figure(page, url, store):
    times = range(PEAK_HOUR - HOUR_MS, PEAK_HOUR + 23 * HOUR_MS, 120_000)
    uncalibrated = {"level": 90, "laeq": None, "lamax": None}
    entries = [
        make_local_entry("late", time, duration=120, **({} if index >= 540 else uncalibrated))
        for index, time in enumerate(times)
    ]
    write_entries(store.url, *entries)
    open_period(page, url, "day", "late")
    expect(find_stat(page, "LAeq")).to_contain_text("60.0dB(A)")
    expect(find_stat(page, "Coverage")).to_have_text("Coverage25%6 h of calibrated audio")
    page.get_by_role("link", name="Show all audio in dBFS").click()
    expect(find_stat(page, "LAeq")).to_contain_text(re.compile(r"21\.[23]dBFS"))
    expect(find_stat(page, "Coverage")).to_have_text("Coverage100%24 h of audio")
    expect(page.locator(".shares tbody td").last).to_have_text("\N{MINUS SIGN}21")


def test_peak_has_date_and_time_and_lden_rows_name_their_span(page, url):
    open_period(page, url, "month")
    expect(find_stat(page, "LAmax")).to_contain_text(match_day(WEDNESDAY, ", 01:30"))
    page.get_by_role("button", name="Day", exact=True).click()
    expect(page.locator(".days tbody tr")).to_have_count(2)
    night_row = page.locator(".days tbody tr").last
    expect(night_row).to_contain_text(match_day(WEDNESDAY - timedelta(days=1), ", 07:00 . Wed.*07:00"))
    expect(night_row.locator('[data-label="Lnight"]')).to_have_text("85.5 dB(A)")


def test_address_restores_period_date_and_hour(page, url):
    page.goto(f"{url}/#/sensor?id=41")
    page.get_by_label("Date").fill(str(WEDNESDAY))
    page.get_by_role("button", name="Day", exact=True).click()
    find_stat(page, "LAmax").filter(has_text="100.0").get_by_role("link").click()
    page.get_by_role("button", name="Next hour").click()
    page.reload()
    expect(page.locator("#hour h2")).to_contain_text(match_day(WEDNESDAY, ", 02:00"))
    expect(page.get_by_role("button", name="Day", exact=True)).to_have_attribute("aria-pressed", "true")
    page.go_back()
    expect(find_stat(page, "LAmax", "#hour")).to_contain_text("100.0")
    page.go_back()
    expect(page.locator("#hour")).to_have_count(0)
    page.go_back()
    expect(page.get_by_role("button", name="Week", exact=True)).to_have_attribute("aria-pressed", "true")
    expect(page.get_by_label("Date")).to_have_value(str(WEDNESDAY))


def test_invalid_address_falls_back_to_current_week(page, url):
    page.goto(f"{url}/#/sensor?id=41&period=constructor&date=2026-02-31&hour=1e99&events_page=-1&heat=x")
    expect(page.get_by_label("Date")).to_have_value(str(datetime.now(ZoneInfo(TIMEZONE)).date()))
    expect(page.locator("#history")).to_contain_text("No audio in this period")
    page.get_by_role("link", name="Go to the latest audio").click()
    expect(find_stat(page, "LAmax")).to_contain_text("95.0")


def test_last_period_request_wins_after_double_click(page, url):
    held_routes = []
    open_period(page, url, "day", date=MONDAY)
    expect(find_stat(page, "LAmax")).to_contain_text("65.0")
    page.route(f"**/history?*first={MONDAY + timedelta(days=1)}*", lambda route: held_routes.append(route))
    page.get_by_role("button", name="Next day").dblclick()
    expect(find_stat(page, "LAmax")).to_contain_text("100.0")
    for route in held_routes:
        route.continue_()
    # Double-clicking into the current period must stop there.
    open_period(page, url, "week", date=TODAY - timedelta(days=7))
    page.get_by_role("button", name="Next week").dblclick(force=True)
    expect(page.get_by_label("Date")).to_have_value(str(MONDAY + timedelta(days=14)))
    expect(page.locator("#history")).to_contain_text("No audio in this period")
    expect(page.locator("#connection")).to_have_text("Live")


def test_hour_opened_during_outage_retries(page, url, store):
    open_period(page, url, "day")
    peak_link = find_stat(page, "LAmax").get_by_role("link")
    expect(peak_link).to_be_visible()
    store.stop()
    peak_link.click()
    expect(page.locator("#hour")).to_contain_text("Could not load")
    expect(page.locator("#live h2")).to_have_text("Last 15 minutes")
    store.start()
    expect(find_stat(page, "LAmax", "#hour")).to_contain_text("100.0")


def test_past_view_shows_backlog_then_summary_after_entries_expire(page, url, store):
    write_entries(store.url, make_local_entry("slow", WEEK_START))
    open_period(page, url, "day", "slow", hour=PEAK_HOUR)
    expect(page.locator("#hour")).to_contain_text("No audio in this hour")
    write_entries(store.url, *(make_local_entry("slow", PEAK_HOUR + ms, level=72) for ms in (0, 1_800_000)))
    for section in ("#history", "#hour"):
        expect(find_stat(page, "LAeq", section).first).to_contain_text("72.0")
    with redis.from_url(store.url) as client:
        client.xtrim(RedisKeys().get_entries_key("slow"), 1, approximate=False)
    page.reload()
    expect(page.locator("#hour")).to_contain_text("entries have expired")
    page.locator("#hour .chart").press("Home")
    expect(page.locator("#hour .readout")).to_contain_text(re.compile("01:00 . 01:15LAeq 72.0.*Engine 100%"))


def test_values_and_limits_are_read_by_keyboard(page, url):
    open_period(page, url, "day")
    expect(page.locator("#history path.limit")).to_be_attached()
    chart = page.locator("#history .chart")
    for _ in range(7):
        chart.press("ArrowRight")
    readout = page.locator("#history .readout")
    expect(readout).to_contain_text(re.compile("01:30 . 01:45LAeq 95.0.*Limit 55.0.dB.A. LAeq over 15"))
    chart.press("Enter")
    expect(page.locator("#hour h2")).to_contain_text("01:00")
    heat_map = page.locator("#heat .chart")
    for key in ("Home", "ArrowDown", "ArrowDown", "ArrowRight"):
        heat_map.press(key)
    expect(page.locator("#heat .readout")).to_have_text("Wed 01:00LAeq 92.0 dB(A)")


def test_values_are_read_by_tap_before_hour_opens(open_page, url):
    page = open_page(**PHONE_OPTIONS)
    open_period(page, url, "day")
    for section, text in (("#heat", "No audio|LAeq"), ("#history", r"1\d:\d\d")):
        page.locator(f"{section} .chart").tap()
        expect(page.locator(f"{section} .readout")).to_contain_text(re.compile(text))
    expect(page.locator("#hour")).to_have_count(0)
    page.get_by_role("button", name="Open this hour").tap()
    expect(find_stat(page, "LAeq", "#hour").first).to_contain_text("60.0")
    expect(page.locator("#hour")).to_be_in_viewport()


def test_events_are_sorted_filtered_and_paged_and_report_opens(page, url):
    open_period(page, url, "day")
    rows = page.locator(".events tbody tr")
    expect(rows.first).to_contain_text(re.compile(r"01:30:00Dog10 s95.0.dB.A.100.0.dB.A.105.0.dB.A.0.83"))
    page.get_by_label("Event order").select_option("time")
    page.get_by_role("button", name="Next events").click()
    expect(rows.first).to_contain_text("09:00:00Engine")
    page.get_by_label("Event source").select_option("coarse.dog")
    expect(rows).to_have_count(1)
    with page.expect_popup() as popup:
        page.get_by_role("link", name="Report").click()
    expect(popup.value.locator("body")).to_contain_text("01:30")
    assert popup.value.evaluate("document.styleSheets.length") == 1


def test_year_lists_events_on_request_and_opens_day(page, url):
    open_period(page, url, "year")
    page.get_by_role("button", name="List this year's events").click()
    expect(page.locator(".events tbody tr").first).to_contain_text("Dog")
    expect(page.locator(".days tbody tr").first).to_contain_text("whole period")
    for key in ("Home", "Enter"):
        page.locator("#history .chart").press(key)
    expect(page.locator("#history h2")).to_contain_text(f"1 Jan {WEDNESDAY.year}")


def test_comparison_shows_selected_sensors_side_by_side(page, url):
    open_period(page, url, "day")
    page.locator("#history").get_by_role("link", name="Compare").click()
    page.get_by_role("button", name="42").click()
    page.reload()
    expect(page.locator('.comparison td[data-label="LAmax"]')).to_have_text(["100.0 dB(A)", "53.0 dB(A)"])
    for key in ("Home", "ArrowRight"):
        page.locator(".chart").press(key)
    expect(page.locator(".readout span")).to_have_text(["41 92.0 dB(A)", "42 48.0 dB(A)"])
