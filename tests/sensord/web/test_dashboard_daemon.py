"""The dashboard of a real daemon, broker and Redis, during outages and alerts."""

import re
import signal

import pytest
import redis
from playwright.sync_api import expect

from sensord.domain.timezones import HOUR_MS, parse_timezone, to_local_time
from sensord.store.keys import RedisKeys
from tests.support.daemon import SensorClient, make_wav, run_daemon
from tests.support.entries import get_now_ms
from tests.support.servers import run_broker, run_redis
from tests.support.sounds import encode_audio, make_tone
from tests.support.web import make_engine_entry, write_entries

TIMEZONE = "Asia/Kolkata"
CALIBRATION_DB = 120
RULES = [
    {"name": "Average", "sensors": ["yard", "backlog", "retired"], "above_db": 70},
    {"name": "Impulse", "sensors": ["yard"], "above_db": 75, "level": "lamax"},
    {"name": "Raw", "sensors": ["raw"], "above_dbfs": -50},
]
SENSORS = {
    **{sensor_id: {"calibration_db": CALIBRATION_DB} for sensor_id in ("yard", "backlog", "retired")},
    "unplugged": {"label": "Town hall", "latitude": 59.91, "longitude": 10.73},
}


@pytest.fixture(scope="module")
def servers():
    with run_broker() as broker, run_redis() as redis_server:
        yield broker, redis_server


@pytest.fixture(scope="module")
def daemon(servers):
    urls = {"mqtt_url": servers[0].url, "redis_url": servers[1].url}
    with run_daemon(**urls, timezone=TIMEZONE, sensors=SENSORS, alerts={"rules": RULES}) as process:
        yield process


def publish_tone(daemon, sensor_id: str, level_db: float, **metadata) -> dict[str, str]:
    """Publish 2 s of a 1 kHz tone of about `level_db` after calibration, and return its entry."""
    samples = make_tone(1000, seconds=2, amplitude=10 ** ((level_db - CALIBRATION_DB) / 20))
    entry_count = len(daemon.read_entries(sensor_id))
    with SensorClient(daemon.settings.mqtt_url) as client:
        client.publish_message(sensor_id, encode_audio(samples), **metadata)
    return daemon.read_entries(sensor_id, entry_count + 1)[-1]


def find_alert(page, rule: str, sensor_id: str):
    return page.locator(".alert", has_text=rule).filter(has=page.locator(".subject", has_text=sensor_id))


def format_level(entry: dict[str, str], field: str) -> str:
    return f"{float(entry[field]):.1f}".replace("-", "\N{MINUS SIGN}")


def test_overview_lists_configured_and_rejected_sensors_with_cause(page, daemon):
    with SensorClient(daemon.settings.mqtt_url) as client:
        client.publish_message("broken", b"this is not audio")
    [rejection] = daemon.read_rejections(1)
    page.goto(daemon.url)
    expect(page.locator("tr", has_text="Town hall")).to_contain_text("Never reported")
    expect(page.locator("tr", has_text="broken")).to_contain_text(f"Last rejection: {rejection['detail']}")
    expect(page.locator(".stat", has_text="Healthy")).to_contain_text("5 with a fault")
    page.get_by_role("link", name="broken").click()
    expect(page.locator("main")).to_contain_text(f"({rejection['reason']})")


def test_open_alert_shows_current_value_of_own_quantity(page, daemon):
    now_ms = get_now_ms()
    first_entry = publish_tone(daemon, "yard", 80, recorded_at=now_ms - 4000)
    raw_entry = publish_tone(daemon, "raw", 90)
    page.goto(daemon.url)
    average = find_alert(page, "Average", "yard")
    expect(average).to_contain_text(f"LAeq {format_level(first_entry, 'laeq')} dB(A) · limit 70.0 dB(A)")
    expect(find_alert(page, "Raw", "raw")).to_contain_text(
        f"LAeq {format_level(raw_entry, 'laeq_dbfs')} dBFS"
    )
    entry = publish_tone(daemon, "yard", 100, recorded_at=now_ms - 2000)
    expect(average).to_contain_text(f"LAeq {format_level(entry, 'laeq')} dB(A)")
    expect(find_alert(page, "Impulse", "yard")).to_contain_text(f"LAmax {format_level(entry, 'lamax')} dB(A)")


def test_alert_of_old_clip_shows_real_duration_and_links_to_local_time(open_page, daemon):
    recorded_at = get_now_ms() - 5 * HOUR_MS
    publish_tone(daemon, "backlog", 90, recorded_at=recorded_at)
    page = open_page(timezone_id="America/Chicago")
    page.goto(f"{daemon.url}/#/sensor?id=backlog")
    local_time = to_local_time(recorded_at, parse_timezone(TIMEZONE))
    time_text = page.locator(".alert .time")
    expect(time_text).to_contain_text(re.compile(f"{local_time:%H:%M}.* · 2 s"))
    time_text.get_by_role("link").click()
    expect(page.locator("#hour h2")).to_contain_text(f"{local_time:%H}:00 \N{EN DASH}")
    expect(page.locator("#hour")).to_be_in_viewport()
    expect(page.locator("#hour .stat").last).to_contain_text("2 s of audio")


def test_alert_closes_when_sensor_is_retired_or_rule_is_removed(page, daemon, servers):
    publish_tone(daemon, "retired", 90)
    publish_tone(daemon, "raw", 90)
    page.goto(f"{daemon.url}/#/")
    for rule, sensor_id in (("Average", "retired"), ("Raw", "raw")):
        expect(find_alert(page, rule, sensor_id).locator(".badge")).to_have_text("Open")
    with redis.from_url(servers[1].url) as client:
        client.zrem(RedisKeys().sensors, "retired")
    expect(page.locator(".alert.open", has_text="retired")).to_have_count(0)
    daemon.update_settings(alerts={"rules": []})
    daemon.send_signal(signal.SIGHUP)
    expect(page.locator(".alert.open")).to_have_count(0)
    expect(page.locator(".alert").first).to_contain_text("closed because its rule or sensor was removed")


def test_banner_names_full_redis(page, daemon, servers):
    page.goto(daemon.url)
    expect(page.locator("#connection")).to_have_text("Live")
    with redis.from_url(servers[1].url) as client, SensorClient(daemon.settings.mqtt_url) as sensor:
        client.config_set("maxmemory", 1)
        sensor.publish_message("yard", make_wav())
        expect(page.get_by_role("alert")).to_contain_text(re.compile("Redis.*memory"))
        expect(page.locator("#connection")).to_have_text("Not receiving")
        client.config_set("maxmemory", 0)
    expect(page.locator("#connection")).to_have_text("Live")


def test_banner_names_broker_outage_and_sensors_are_not_blamed(page, daemon, servers):
    broker, redis_server = servers
    write_entries(redis_server.url, make_engine_entry("idle", at=get_now_ms() - HOUR_MS))
    page.goto(daemon.url)
    expect(page.locator("tr", has_text="idle")).to_contain_text("Not reporting")
    broker.stop()
    expect(page.get_by_role("alert")).to_contain_text("MQTT broker: ")
    expect(page.locator("#connection")).to_have_text("Not receiving")
    expect(page.locator("tr", has_text="idle")).to_contain_text("Unknown during outage")
    broker.start()
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.get_by_role("alert")).to_be_hidden()
