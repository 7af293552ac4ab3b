"""Reports on the last few seconds, or on the whole of a recording that has ended."""

from typing import Any

from perfmapd.cli.sources import Source
from perfmapd.errors import PerfmapdError
from perfmapd.query.rows.reports import REPORT, ReportRow
from perfmapd.query.rows.status import StatusRow
from perfmapd.times import format_duration


class Lookback:
    """Repeats a report over a sliding window. It is for one thread."""

    def __init__(self, source: Source, filters: dict[str, Any], window_ns: int) -> None:
        self.source, self._filters, self._window_ns = source, filters, window_ns

    def _slides(self, status: StatusRow) -> bool:
        return status["recording"] and not (self._filters["since"] or self._filters["until"])

    def ask(self, view: dict[str, Any]) -> tuple[StatusRow, list[ReportRow]]:
        self.source.refresh()
        status = self.source.status()
        window = {"since": f"-{self._window_ns}ns"} if self._slides(status) else {}
        return status, list(self.source.rows(REPORT, self._filters | window | view))

    def describe(self, status: StatusRow) -> str:
        if self._slides(status):
            return f"the last {format_duration(self._window_ns)}"
        return "live" if status["recording"] else "the recording has ended"

    def has_ended(self) -> bool:
        try:
            return not self.source.status()["recording"]
        except PerfmapdError:
            return True
