"""The overview's map and search, by mouse, keyboard and touch."""

import re
from urllib.parse import parse_qs

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE_OPTIONS
from tests.support.entries import get_now_ms
from tests.support.servers import run_redis, wait_until
from tests.support.web import make_engine_entry, run_web_server, write_entries

LABELS = {"cafe": "Café Østerbro", "mast-low": "Mast, low", "mast-high": "Mast, high"}
POSITIONS = {
    "cafe": (55.70, 12.58),
    "harbor": (55.69, 12.60),
    "mast-low": (55.68, 12.56),
    "mast-high": (55.68, 12.56),
    "sydney": (-33.87, 151.21),
    "van": (None, None),
}


@pytest.fixture(scope="module")
def url():
    sensors = {sensor_id: {"label": label} for sensor_id, label in LABELS.items()}
    with run_redis() as server, run_web_server(redis_url=server.url, sensors=sensors, quiet_s=3000) as client:
        entries = [
            make_engine_entry(sensor_id, level=60 + index, latitude=latitude, longitude=longitude)
            for index, (sensor_id, (latitude, longitude)) in enumerate(POSITIONS.items())
        ]
        idle_entry = make_engine_entry("idle", at=get_now_ms() - 7_200_000, latitude=55.71, longitude=12.55)
        write_entries(server.url, *entries, idle_entry)
        yield str(client.base_url)


def get_map_position(page) -> list[float]:
    """Return the zoom, latitude and longitude in the address, or an empty list."""
    query = parse_qs(page.evaluate("location.hash").partition("?")[2])
    return [float(value) for value in query["map"][0].split("_")] if "map" in query else []


def find_marker(page, name: str):
    return page.locator(f'.marker[aria-label^="{name}"]')


def test_map_accounts_for_colocated_distant_and_unpositioned_sensors(page, url):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    expect(page.locator(".marker .name")).to_have_count(3)
    expect(find_marker(page, "Café")).to_be_in_viewport()
    cluster = page.get_by_role("button", name="2 sensors, up to 63.0")
    cluster.press("Enter")
    expect(page.locator(".marker .name", has_text="Mast")).to_have_count(2)
    page.get_by_role("button", name=re.compile(r"Show \d outside")).click()
    expect(find_marker(page, "sydney")).to_be_in_viewport()
    page.get_by_role("link", name="1 sensor without a position").click()
    expect(page.locator(".sensors a")).to_have_text(["van"])
    assert all(request.startswith(url) for request in requests)


def test_search_ignores_accents_and_word_order_and_finds_health(page, url):
    page.goto(url)
    for text, expected in (
        ("osterbro CAFE", ["Café Østerbro"]),
        ("high mast", ["Mast, high"]),
        ("reporting not", ["idle"]),
        ("engine harbor ok", ["harbor"]),
    ):
        page.get_by_label("Search sensors").fill(text)
        expect(page.locator(".sensors a")).to_have_text(expected)


def test_search_result_is_located_on_map_and_address_restores_view(page, open_page, url):
    page.goto(url)
    page.get_by_label("Order").select_option("name")
    page.get_by_label("Search sensors").fill("mast")
    page.keyboard.press("Enter")
    expect(find_marker(page, "Mast, high")).to_be_focused()
    expect(find_marker(page, "Mast, high")).to_be_in_viewport()
    position, link = get_map_position(page), page.url
    assert position[1:] == pytest.approx([55.68, 12.56], abs=1e-4)
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Mast, high")
    page.go_back()
    other_page = open_page()
    other_page.goto(link)
    for restored_page in (page, other_page):
        expect(restored_page.locator(".sensors a")).to_have_text(["Mast, high", "Mast, low"])
        expect(restored_page.get_by_label("Search sensors")).to_have_value("mast")
        expect(restored_page.get_by_label("Order")).to_have_value("name")
        expect(restored_page.locator(".marker")).to_have_count(1)
        assert get_map_position(restored_page) == position


def test_wheel_zooms_map(page, url):
    page.goto(f"{url}/#/?map=12_55.69_12.58")
    page.locator(".leaflet-container").hover()
    page.mouse.wheel(0, -200)
    wait_until(lambda: get_map_position(page)[0] > 12)


def test_touch_pans_and_pinches_map_and_opens_sensor(open_page, url):
    page = open_page(**PHONE_OPTIONS)
    page.goto(f"{url}/#/?map=12_55.69_12.58")
    expect(find_marker(page, "harbor")).to_be_in_viewport()
    box, session = page.locator(".map").bounding_box(), page.context.new_cdp_session(page)
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] - 60

    def perform_gesture(get_points) -> None:
        for step in range(6):
            points = [{"x": x + dx, "y": y + dy, "id": i} for i, (dx, dy) in enumerate(get_points(step))]
            event = {"type": "touchMove" if step else "touchStart", "touchPoints": points}
            session.send("Input.dispatchTouchEvent", event)
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    perform_gesture(lambda step: [(0, -12 * step)])
    wait_until(lambda: get_map_position(page)[1] < 55.685)
    assert page.evaluate("scrollY") == 0
    perform_gesture(lambda step: [(-20 - 10 * step, 0), (20 + 10 * step, 0)])
    wait_until(lambda: get_map_position(page)[0] > 12.5)
    page.get_by_role("button", name="Locate harbor").tap()
    find_marker(page, "harbor").tap()
    expect(page.locator("h1")).to_have_text("Sensor harbor")


def test_trusted_types_policy_still_blocks_markup(chromium, url):
    with chromium.new_context() as context:
        page = context.new_page()
        page.goto(url)
        expect(page.locator(".leaflet-control-scale")).to_contain_text("m")
        script = "() => { try { document.body.innerHTML = '<b>x</b>' } catch (error) { return error.name } }"
        assert page.evaluate(script) == "TypeError"
