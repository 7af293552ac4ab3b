"""Each export of a million samples, the opening of its page, and an import of as many."""

import shutil
import time
from functools import partial
from pathlib import Path

from cases.reports import MILLION, TOOLS, recorded
from costs import cost, disk_mb
from loads import scratch
from perfmapd.export import FORMATS
from recorders import PERFMAPCTL
from table import Figures, compare


def _opening_seconds(page: Path) -> float:
    """From asking a running browser for the page until it has been drawn."""
    from playwright.sync_api import sync_playwright  # no other case needs it

    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--no-first-run", *(f"--disable-{feature}" for feature in quiet)]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        tab, began = browser.new_page(), time.monotonic()
        tab.goto(page.absolute().as_uri())
        tab.locator("body.ready").wait_for()
        tab.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        return time.monotonic() - began


def _one_run(*command: object) -> Figures:
    with scratch():
        seconds, _, peak_mb = cost(*command)
        figures = {"time, s": seconds, "peak memory, MB": peak_mb}
        for written in Path().glob("out.*"):
            figures["written, MB"] = disk_mb(written)
            if written.suffix == ".html":
                figures["opening the page, s"] = _opening_seconds(written)
    return figures


def exports(runs: int) -> None:
    state, data = (recorded(tool, MILLION) for tool in TOOLS.values())
    export = PERFMAPCTL, "--state-dir", state, "export", "--format"
    rivals = {f"perfmapd, {f}": partial(_one_run, *export, f, "-o", f"out.{f}") for f in FORMATS}
    rivals["perfmapd, import"] = partial(
        _one_run, PERFMAPCTL, "import", data, "--state-dir", "out.d"
    )
    # perf's samples go through this to any other tool.
    rivals["perf script"] = partial(_one_run, "perf", "script", "-i", data)
    compare("A million samples", runs, rivals)
