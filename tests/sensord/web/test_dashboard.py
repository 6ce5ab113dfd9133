import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from sensord.capture.excerpts import ExcerptStore
from tests.support.browser import PHONE_OPTIONS
from tests.support.entries import get_now_ms, parse_time_ms
from tests.support.sounds import make_audio, make_tone
from tests.support.web import (
    HEALTHY_PROBES,
    make_alert,
    make_engine_entry,
    run_web_server,
    write_alerts,
    write_entries,
)

HOUR_MS = 3_600_000
MARKUP = '<img src=x onerror=alert(1)> & "é" #?/{}'
DOG = {"coarse.engine": 0.1, "coarse.human-voice": 0.0, "coarse.dog": 0.83}
# Returns the texts with a unit that are hidden, truncated or off screen.
CLIPPED_UNITS_SCRIPT = """() => [...document.querySelectorAll("main :is(em, small, td, strong)")]
  .filter((element) => element.textContent.includes("dB"))
  .filter((element) => !element.checkVisibility() || element.getBoundingClientRect().right > innerWidth
    || element.scrollWidth > element.clientWidth + 1)
  .map((element) => element.textContent)"""


@pytest.fixture
def url(redis_server):
    with run_web_server(redis_url=redis_server.url) as client:
        yield str(client.base_url)


def test_overview_shows_empty_state_then_new_sensors(page, url, redis_server):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    expect(page.locator("main")).to_contain_text("No sensors yet")
    write_entries(
        redis_server.url,
        make_engine_entry("loud", level=81, tags=DOG),
        make_engine_entry(
            "raw", level=100, laeq=None, lamax=None, latitude=40.74, flags=("clipped", "simulated")
        ),
        make_engine_entry("lost", at=get_now_ms() - 5 * HOUR_MS, level=99, latitude=None, longitude=None),
        make_engine_entry("recorder", at=get_now_ms() - 50 * HOUR_MS, flags=("imported",), latitude=None),
    )
    expect(page.locator(".sensors tbody tr")).to_have_text(
        [
            re.compile(text)
            for text in (
                "^loud81dB.A.DogOK",
                "^rawSimulated.10dBFSEngineClipping",
                "^lost.Not rep",
                "^recorder.Imported",
            )
        ]
    )
    expect(page.locator(".dot")).to_have_count(2)
    expect(page.locator(".stat").last).to_contain_text("1of 42 with a fault, 1 imported")
    expect(page.locator(".stat").first).to_contain_text("81dB(A)at sensor loud")
    assert all(request.startswith(url) for request in requests)


def test_sensor_page_updates_live(page, url, redis_server):
    write_entries(redis_server.url, make_engine_entry(at=get_now_ms() - 20_000, level=62.5))
    page.goto(url)
    page.locator(".marker").click()
    expect(page.locator("#now")).to_contain_text("62.5")
    write_entries(redis_server.url, make_engine_entry(level=71.5, tags=DOG, flags=("simulated",)))
    expect(page.locator("#now")).to_contain_text("71.5")
    expect(page.locator(".probability.present")).to_have_text("Dog0.83")
    expect(page.locator("#live")).to_contain_text("Simulated")


def test_refresh_keeps_focus_selection_and_click(page, url, redis_server):
    def set_levels(**levels):
        entries = [make_engine_entry(sensor_id, level=level) for sensor_id, level in levels.items()]
        write_entries(redis_server.url, *entries)

    set_levels(north=70, south=60, west=50)
    page.goto(url)
    links, locate_button = page.locator(".sensors a"), page.get_by_role("button", name="Locate west")
    locate_button.focus()
    links.last.evaluate("link => getSelection().selectAllChildren(link)")
    set_levels(west=80)
    expect(links).to_have_text(["west", "north", "south"])
    expect(locate_button).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "west"

    links.first.hover()
    page.mouse.down()
    set_levels(south=90)
    with page.expect_response(
        lambda response: "/sensors" in response.url and b'"laeq":90' in response.body()
    ):
        pass
    page.evaluate("new Promise((resolve) => setTimeout(resolve, 100))")
    page.mouse.up()
    expect(page.locator("h1")).to_have_text("Sensor west")


def test_alerts_are_paged_with_local_start_and_end(page, url, redis_server):
    write_entries(redis_server.url, make_engine_entry(timezone="Europe/Oslo"))
    start = parse_time_ms("2026-06-02T02:30", "Europe/Oslo")
    write_alerts(redis_server.url, *(make_alert(n, started_at=start + n * HOUR_MS) for n in range(7)))
    page.goto(url)
    expect(page.locator(".alert strong")).to_have_text([f"Rule {n}" for n in (6, 5, 4, 3)])
    page.get_by_role("button", name="Next alerts").click()
    page.reload()
    expect(page.locator(".alert strong")).to_have_text(["Rule 2", "Rule 1", "Rule 0"])
    page.get_by_role("link", name=re.compile("Tue,? 2 Jun( 2026)?, 02:30 . 02:31")).click()
    expect(page.get_by_label("Date")).to_have_value("2026-06-02")
    expect(page.locator("#alerts .alert")).to_have_count(4)


def test_alert_plays_its_excerpt_after_review_token(page, redis_server, tmp_path):
    start = get_now_ms() - 60_000
    write_entries(redis_server.url, make_engine_entry())
    write_alerts(redis_server.url, make_alert(0, started_at=start, state="open"))
    ExcerptStore(tmp_path / "captures").add_excerpt(make_engine_entry(at=start), make_audio(make_tone(500)))
    rules = [{"name": "Rule 0", "above_db": 70, "keep_audio": True}]
    with run_web_server(
        redis_url=redis_server.url, state_dir=tmp_path, review_token="sesame", alerts={"rules": rules}
    ) as client:
        page.goto(str(client.base_url))
        page.get_by_role("button", name="Show audio").click()
        page.get_by_label("Review token").fill("sesame")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="▶").click()
        expect(page.locator(".alert audio")).to_have_js_property("duration", 1)


def test_markup_is_escaped_and_pages_fit_320_px(open_page, url, redis_server):
    name = MARKUP + "w" * 60
    entry = make_engine_entry(name, tags={f"coarse.{MARKUP}": 0.9}, timezone="+05:30", model=MARKUP)
    write_entries(redis_server.url, entry)
    write_alerts(redis_server.url, make_alert(0, state="open", rule=MARKUP, sensor_id=name))
    page = open_page(**PHONE_OPTIONS | {"viewport": {"width": 320, "height": 640}})

    def check_layout():
        assert page.locator("main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        assert page.evaluate(CLIPPED_UNITS_SCRIPT) == []

    page.goto(url)
    expect(page.locator(".alert.open strong")).to_have_text(MARKUP)
    expect(page.locator(".marker .name")).to_have_text(name)
    check_layout()
    page.locator(".sensors a").tap()
    expect(page.locator("h1")).to_have_text(f"Sensor {name}")
    for selector in (".shares", ".events"):
        expect(page.locator(selector)).to_contain_text(MARKUP)
    check_layout()
    page.locator("#history").get_by_role("link", name="Compare").tap()
    expect(page.locator(".comparison")).to_contain_text("60.0 dB(A)")
    check_layout()


def test_page_reports_redis_or_daemon_outage_and_recovers(page, redis_server):
    write_entries(redis_server.url, make_engine_entry())
    with run_web_server(redis_url=redis_server.url) as client:
        page.goto(f"{client.base_url}/#/sensor?id=unknown")
        expect(page.locator("main")).to_contain_text("No such sensor")
        redis_server.stop()
        page.get_by_role("link", name="Sensors").click()
        expect(page.get_by_role("alert")).to_contain_text("Redis at")
        redis_server.start()
        expect(page.locator("#connection")).to_have_text("Live")
    expect(page.get_by_role("alert")).to_contain_text("The daemon is not responding. Last updated at")
    expect(page.locator("#connection")).to_have_text("Disconnected")
    expect(page.locator(".sensors a")).to_have_text("41")


def test_dashboard_loads_with_token_and_renders_tiles(chromium, redis_server):
    write_entries(redis_server.url, make_engine_entry())
    tiles = {"map_tiles": "/static/icon.svg?{z}/{x}/{y}", "map_attribution": "Tiles by us"}
    with (
        run_web_server(redis_url=redis_server.url, http_token="sesame", **tiles) as client,
        chromium.new_context(http_credentials={"username": "", "password": "sesame"}) as context,
    ):
        page = context.new_page()
        page.goto(str(client.base_url))
        expect(page.locator(".map")).to_contain_text("Tiles by us")
        # The tile that contains 40.73 N, 73.99 W.
        expect(page.locator('img[src$="?17/38597/49272"]')).to_be_attached()


def test_cross_site_page_cannot_fetch_data(chromium):
    metrics_calls = []
    probes = replace(HEALTHY_PROBES, render_metrics=lambda: metrics_calls.append(1) or b"")
    with run_web_server(probes) as client, chromium.new_context() as context:
        page = context.new_page()
        page.route(
            "http://localhost:*/other-site", lambda route: route.fulfill(body="", content_type="text/html")
        )
        page.goto(f"http://localhost:{client.base_url.port}/other-site")
        with page.expect_event("requestfailed", lambda request: request.url.endswith("/metrics")):
            page.evaluate(
                "url => fetch(url, {mode: 'no-cors'}).catch(() => {})", f"{client.base_url}/metrics"
            )
        assert not metrics_calls
        page.goto(f"{client.base_url}/metrics")
        assert metrics_calls
