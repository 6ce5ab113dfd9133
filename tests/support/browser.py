"""One headless Chromium for the whole test run."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import Browser, Page, expect, sync_playwright

EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]
TIMEOUT_MS = 60_000
PHONE_OPTIONS = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


def find_chromium() -> str | None:
    return os.environ.get("SENSORD_TEST_CHROMIUM") or next(
        filter(None, map(shutil.which, EXECUTABLE_NAMES)), None
    )


@contextmanager
def run_chromium() -> Iterator[Browser]:
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@pytest.fixture(scope="session")
def chromium():
    if not find_chromium():
        pytest.skip("needs Chromium: add it to PATH, or set SENSORD_TEST_CHROMIUM")
    with run_chromium() as browser:
        yield browser


@pytest.fixture
def open_page(chromium):
    """A factory of pages in separate browser contexts, which takes the options of `Browser.new_context`.

    A script error or a content security policy violation on any of the pages fails the test.
    """
    errors = []
    with ExitStack() as stack:

        def create_page(**options) -> Page:
            context = chromium.new_context(**{"viewport": {"width": 1280, "height": 800}} | options)
            new_page = stack.enter_context(context).new_page()
            new_page.set_default_timeout(TIMEOUT_MS)
            new_page.on("pageerror", lambda error: errors.append(error))
            new_page.on("console", lambda message: _is_console_error(message) and errors.append(message.text))
            return new_page

        yield create_page
    assert not errors


@pytest.fixture
def page(open_page):
    return open_page()


def _is_console_error(message) -> bool:
    return message.type == "error" and not message.text.startswith("Failed to load resource")
