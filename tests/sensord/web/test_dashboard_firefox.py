"""The main flows in Firefox. Playwright drives only its own build of Firefox, so this uses Selenium."""

import shutil

import pytest
from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

from sensord.capture.directory import CaptureDirectory
from sensord.capture.split import HELD_OUT_MS, PERIOD_MS
from tests.support.browser import TIMEOUT_MS
from tests.support.entries import get_now_ms
from tests.support.servers import wait_until
from tests.support.web import (
    add_clip,
    make_alert,
    make_engine_entry,
    run_web_server,
    write_alerts,
    write_entries,
)

DAY_MS = 86_400_000


@pytest.fixture(scope="module")
def firefox():
    binary, driver_path = shutil.which("firefox-esr") or shutil.which("firefox"), shutil.which("geckodriver")
    if not (binary and driver_path):
        pytest.skip("needs Firefox and geckodriver on PATH")
    # With both paths given, Selenium does not start its driver manager, which downloads files.
    options = webdriver.FirefoxOptions()
    options.binary_location = binary
    options.add_argument("--headless")
    options.set_preference("network.proxy.type", 0)
    options.set_preference("fission.autostart", False)  # Fewer processes start faster.
    options.set_preference("dom.ipc.processPrelaunch.enabled", False)
    with webdriver.Firefox(options, webdriver.FirefoxService(driver_path)) as driver:
        driver.set_window_size(1280, 900)
        yield driver


def find_element(driver, selector: str, text: str = ""):
    """Wait for a visible element that matches the CSS selector and contains `text`."""

    def find_match(_):
        elements = driver.find_elements(By.CSS_SELECTOR, selector)
        return next((item for item in elements if item.is_displayed() and text in item.text), None)

    wait = WebDriverWait(driver, TIMEOUT_MS / 1000, 0.1, [StaleElementReferenceException])
    return wait.until(find_match, f"no {selector!r} contains {text!r}")


def test_firefox_goes_from_map_to_alert_hour_report_and_comparison(firefox, redis_server):
    start = (get_now_ms() // DAY_MS - 2) * DAY_MS + 90 * 60_000
    write_entries(
        redis_server.url,
        make_engine_entry(at=start, level=88, timezone="+02:00"),
        make_engine_entry(level=62, timezone="+02:00"),
        make_engine_entry("42", at=start, level=51, latitude=40.74),
    )
    write_alerts(redis_server.url, make_alert(0, started_at=start))
    with run_web_server(redis_url=redis_server.url, sensors={"41": {"label": "Café Nord"}}) as client:
        firefox.get(str(client.base_url))
        find_element(firefox, "#connection", "Live")
        find_element(firefox, "input[type=search]").send_keys("nord cafe", Keys.ENTER)
        find_element(firefox, ".marker:focus", "62").click()
        find_element(firefox, "#now", "62.0")
        find_element(firefox, "#live .chart")
        firefox.back()
        assert find_element(firefox, "input[type=search]").get_property("value") == "nord cafe"

        find_element(firefox, ".alert a", "03:30").click()
        find_element(firefox, "#hour .stat", "88.0")
        find_element(firefox, ".events", "03:30:00")
        find_element(firefox, '[aria-label="Next hour"]').click()
        firefox.refresh()
        find_element(firefox, "#hour", "No audio in this hour")
        find_element(firefox, "#history .chart").send_keys(Keys.HOME, *[Keys.ARROW_RIGHT] * 14)
        find_element(firefox, "#history .readout", "LAeq 88.0")

        report_url = find_element(firefox, "#history a", "Report").get_attribute("href")
        find_element(firefox, "#history a", "Compare").click()
        find_element(firefox, ".toggles button", "42").click()
        find_element(firefox, ".comparison", "51.0")
        firefox.get(report_url)
        find_element(firefox, "body", "Café Nord")


def test_firefox_labels_clip(firefox, tmp_path):
    directory = CaptureDirectory(tmp_path / "captures")
    add_clip(directory, "a", recorded_at=200_000 * PERIOD_MS + 2 * HELD_OUT_MS)
    with run_web_server(state_dir=tmp_path, review_token="sesame") as client:
        firefox.get(f"{client.base_url}/#/review")
        find_element(firefox, ".sign-in input").send_keys("sesame", Keys.ENTER)
        find_element(firefox, "main:not([aria-busy]) #clip canvas")
        find_element(firefox, '[data-tag="coarse.dog"]').click()
        find_element(firefox, "button.primary").click()
        labels = wait_until(lambda: directory.read_clip("a").labels)
    assert {key for key, value in labels.items() if value} == {"coarse.engine", "coarse.dog"}
