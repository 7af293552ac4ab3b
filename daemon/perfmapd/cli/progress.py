"""A bar on stderr, once the work has lasted long enough, and only on a terminal."""

import os
import stat
import sys
import threading
from contextlib import ExitStack
from typing import TYPE_CHECKING

from perfmapd import interrupts

if TYPE_CHECKING:
    import rich.progress

_DELAY_SECONDS = 0.5


def _is_watched() -> bool:
    """Says whether to draw the bar. A pipe may lead to a pager, which it would write over."""
    is_piped = stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    return sys.stderr.isatty() and not is_piped and os.environ.get("TERM") != "dumb"


def _erase() -> None:
    """Clears the bar's line and shows the cursor again."""
    os.write(2, b"\r\x1b[2K\x1b[?25h")


class ProgressBar:
    """Shows what a command is doing and how far it has got. Any thread may update it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._bar: rich.progress.Progress | None = None
        self._on_screen = ExitStack()
        self._doing = "Reading"
        self._done: float | None = None

    def start(self) -> None:
        if _is_watched():
            self._timer = threading.Timer(_DELAY_SECONDS, self._appear)
            self._timer.start()

    def _appear(self) -> None:
        from rich import console, progress  # slow to import

        with self._lock:
            if self._timer:
                self._bar = progress.Progress(
                    progress.TextColumn("{task.description}"),
                    progress.BarColumn(),
                    progress.TaskProgressColumn(),
                    progress.TimeElapsedColumn(),
                    console=console.Console(stderr=True),
                    transient=True,
                    redirect_stdout=False,
                )
                self._draw(self._bar)
                self._on_screen.enter_context(interrupts.restoring(_erase))
                self._on_screen.enter_context(self._bar)

    def _draw(self, bar: "rich.progress.Progress") -> None:
        if bar.tasks and bar.tasks[0].description != self._doing:
            bar.remove_task(bar.task_ids[0])
        if not bar.tasks:
            bar.add_task(self._doing, total=None)
        if self._done is not None:
            bar.update(bar.task_ids[0], total=1, completed=self._done)

    def update(self, doing: str, done: float | None) -> None:
        """Sets the bar's title and position. `done` runs from 0 to 1, if it is known."""
        with self._lock:
            self._doing, self._done = doing, done
            if self._bar:
                self._draw(self._bar)

    def stop(self) -> None:
        if self._timer:
            with self._lock:
                self._timer.cancel()
                self._on_screen.close()
                self._timer = self._bar = None
