"""The screen of `top`: processes, then one's functions, then their callers, and theirs."""

import asyncio
import os
import termios
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar, NamedTuple

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import DataTable, Footer, Static

from perfmapd import interrupts
from perfmapd.cli import shares
from perfmapd.cli.lookback import Lookback
from perfmapd.cli.table import cells
from perfmapd.errors import PerfmapdError
from perfmapd.escapes import printable
from perfmapd.query.rows.reports import ReportRow
from perfmapd.query.rows.status import StatusRow

_MAX_ROWS = 300
_LEAVE_FULL_SCREEN = (
    b"\x1b[?1000l\x1b[?1003l\x1b[?1015l\x1b[?1006l"  # reports of the mouse
    b"\x1b[?1004l\x1b[?2004l\x1b[?2048l\x1b[<u"  # and of focus, pastes, sizes and keys
    b"\x1b[?1049l\x1b[?7h\x1b[?25h"  # the main screen, with wrapping and a cursor
)


class _Level(NamedTuple):
    title: str
    view: dict[str, Any]  # parameters of Report


def _identity(row: ReportRow) -> tuple[object, ...]:
    return shares.function_of(row), row["path"], row.get("pid"), row.get("cmdline")


class LiveView(App[None]):
    """The Textual app of `top`. Queries run on `executor`, so the screen stays responsive."""

    ENABLE_COMMAND_PALETTE = False
    CSS = "#trail { text-style: bold reverse } #notes { color: $warning } DataTable { height: 1fr }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,right,l", "descend", "open", priority=True),
        Binding("escape,left,h,backspace", "ascend", "back", priority=True),
        Binding("f", "functions", "all functions"),
        Binding("e", "event", "next event"),
        Binding("space", "pause", "pause"),
        Binding("q,ctrl+c", "quit", "quit", key_display="q", priority=True),
    ]

    def __init__(self, lookback: Lookback, executor: ThreadPoolExecutor, seconds: float) -> None:
        super().__init__()
        self._lookback, self._executor, self._seconds = lookback, executor, seconds
        self._levels = [_Level("processes", {"by": "process"})]
        self._shown: _Level | None = None
        self._rows: list[ReportRow] = []
        self._cursors: dict[int, tuple[object, ...]] = {}  # by depth: the row that it is on
        self._event = 0
        self._is_paused = False
        self._wake = asyncio.Event()
        self._table: DataTable[Text] = DataTable(cursor_type="row")

    def compose(self) -> ComposeResult:
        yield Static(id="trail")
        yield Static(id="heading")
        yield self._table
        yield Static(id="notes")
        yield Footer()

    def on_mount(self) -> None:
        self.run_worker(self._follow())

    def _say(self, where: str, *lines: str) -> None:
        """Shows lines in a widget, as Text, since a string would be read as markup."""
        self.query_one(where, Static).update(Text("\n".join(map(printable, lines))))

    def _ask(self, level: _Level) -> tuple[StatusRow, list[ReportRow], list[str]]:
        return *self._lookback.ask(level.view), self._lookback.source.notes()

    async def _follow(self) -> None:
        while True:
            self._wake.clear()
            level, is_live = self._levels[-1], False
            try:
                answer = await asyncio.wrap_future(self._executor.submit(self._ask, level))
            except (PerfmapdError, OSError) as error:
                self._say("#notes", *str(error).split("\n"))
            else:
                is_live = answer[0]["recording"] and not self._is_paused
                if level is self._levels[-1]:
                    self._show(level, *answer)
            try:
                await asyncio.wait_for(self._wake.wait(), self._seconds if is_live else None)
            except TimeoutError:
                continue

    def _show(
        self, level: _Level, status: StatusRow, rows: list[ReportRow], notes: list[str]
    ) -> None:
        if events := sorted({row["event"] for row in rows}):
            rows = [row for row in rows if row["event"] == events[self._event % len(events)]]
        if "callers" in level.view:
            rows.sort(key=lambda row: -row["total_share"])
        if level is self._shown and self._table.cursor_row:
            self._remember_cursor()
        elif level is self._shown:
            self._cursors.pop(len(self._levels), None)
        self._shown, self._rows = level, rows[:_MAX_ROWS]
        self._say("#trail", " > ".join(each.title for each in self._levels))
        heading = shares.heading(rows, status["lost_by_cause"])
        self._say("#heading", f"{self._lookback.describe(status)}: {heading}")
        self._say("#notes", *notes)
        columns, scrolled = shares.columns(level.view["by"], rows), self._table.scroll_y
        self._table.clear(columns=True).add_columns(*(column.title for column in columns))
        for row in self._rows:
            texts = zip(cells(columns, row), columns, strict=True)
            self._table.add_row(
                *(Text(t, justify="right" if c.is_number else None) for t, c in texts)
            )
        places = {_identity(row): index for index, row in enumerate(self._rows)}
        self._table.scroll_y = scrolled
        self._table.move_cursor(row=places.get(self._cursors.get(len(self._levels), ()), 0))

    def _remember_cursor(self) -> ReportRow | None:
        if not self._rows or self._shown is not self._levels[-1]:
            return None
        self._cursors[len(self._levels)] = _identity(row := self._rows[self._table.cursor_row])
        return row

    def _enter(self, level: _Level) -> None:
        self._levels.append(level)
        self._cursors.pop(len(self._levels), None)
        self._wake.set()

    def action_descend(self) -> None:
        if not (row := self._remember_cursor()):
            return
        if "pid" in row:
            view = {"by": "function", "pids": [row["pid"]]}
            self._enter(_Level(f"{row['comm'] or '?'} ({row['pid']})", view))
        elif function := shares.function_of(row):
            view = self._levels[-1].view | {"callers": function}
            self._enter(_Level(f"callers of {function}", view))

    def action_ascend(self) -> None:
        if len(self._levels) > 1:
            self._levels.pop()
            self._wake.set()

    def action_functions(self) -> None:
        del self._levels[1:]
        self._enter(_Level("all functions", {"by": "function"}))

    def action_event(self) -> None:
        self._event += 1
        self._wake.set()

    def action_pause(self) -> None:
        self._is_paused = not self._is_paused
        self._wake.set()


def _restore_terminal(modes: list[Any]) -> None:
    termios.tcsetattr(0, termios.TCSANOW, modes)
    os.write(1, _LEAVE_FULL_SCREEN)


def browse(lookback: Lookback, seconds: float) -> None:
    """Runs the screen until the user quits, and refreshes it every so many seconds."""
    executor = ThreadPoolExecutor(1)
    executor.submit(lookback.ask, {"by": "process"}).result()  # to fail before the screen is taken
    with interrupts.restoring(partial(_restore_terminal, termios.tcgetattr(0))):
        LiveView(lookback, executor, seconds).run()
    executor.submit(lookback.source.notes).result()
