"""A running browser, and how long it takes to draw a page."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


@contextmanager
def browser_tab() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright  # few cases need it

    flags = ["--no-first-run", *(f"--disable-{feature}" for feature in _QUIET)]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser.new_page()


def seconds_to_draw(tab: Any, url: str) -> float:
    """Times a page, from asking for its URL until every answer has come and been painted."""
    began = time.monotonic()
    tab.goto(url)
    tab.wait_for_function("() => document.body.classList.contains('ready')")
    tab.evaluate("() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    return time.monotonic() - began
