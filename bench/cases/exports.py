"""Each export of a million samples, the opening of its page, and an import of as many."""

from functools import partial
from pathlib import Path

from browser import browser_tab, seconds_to_draw
from cases.reports import MILLION, TOOLS, recorded
from costs import cost, disk_mb
from loads import scratch
from perfmapd.export import FORMATS
from recorders import PERFMAPCTL
from table import Figures, compare


def _one_run(*command: object) -> Figures:
    with scratch():
        seconds, _, peak_mb = cost(*command)
        figures = {"time, s": seconds, "peak memory, MB": peak_mb}
        for written in Path().glob("out.*"):
            figures["written, MB"] = disk_mb(written)
            if written.suffix == ".html":
                with browser_tab() as tab:
                    url = written.absolute().as_uri()
                    figures["opening the page, s"] = seconds_to_draw(tab, url)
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
