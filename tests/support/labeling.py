"""Helpers that drive the Review page."""

from collections.abc import Callable, Collection

from playwright.sync_api import Page


def log_in_to_review(page: Page, url: str, token: str) -> None:
    page.goto(f"{url}/#/review")
    page.get_by_label("Review token").fill(token)
    page.keyboard.press("Enter")
    page.locator("main:not([aria-busy]) #progress", has_text="to go").wait_for()


def send_keys(page: Page, *keys: str) -> None:
    """Press each key, and wait until the page is idle before the next."""
    for key in keys:
        page.keyboard.press(key)
        page.locator("main:not([aria-busy])").wait_for()


def get_open_clip_name(page: Page) -> str | None:
    return page.locator("#clip").get_attribute("data-name") if page.locator("#clip").is_visible() else None


def label_clips(page: Page, url: str, token: str, get_tags: Callable[[str], Collection[str]]) -> int:
    """Label each unlabeled clip with the keys from `get_tags(name)`, and return the clip count."""
    log_in_to_review(page, url, token)
    count = 0
    while name := get_open_clip_name(page):
        send_keys(page, "n")
        # Sorting puts coarse tags first, because selecting a fine tag also selects its parent.
        for key in sorted(get_tags(name)):
            page.locator(f'[data-tag="{key}"]').click()
        send_keys(page, "Enter")
        assert not page.locator(".failure").text_content()
        count += 1
    return count
