"""Ends perfmapctl at SIGINT, SIGTERM or SIGHUP, and removes its unfinished output.

The handler cleans up and exits. It does not raise KeyboardInterrupt, because an exception at an
arbitrary point can leave a lock held, be swallowed by a finalizer, or land in a `finally`.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_Path = str | os.PathLike[str]
_REMOVAL_TRIES = 3  # another thread may still be adding files

_drafts: list[str] = []
_draft_observers: list[Callable[[list[str]], None]] = []
_restorers: list[Callable[[], object]] = []
_deferrals: list[list[int]] = []  # for each open `deferred`, the signals that it holds back


def install() -> None:
    """Handles the signals, except any that the caller ignores, as nohup does."""
    for number in SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _on_signal)


def _on_signal(number: int, _frame: object = None) -> None:
    if _deferrals:
        _deferrals[-1].append(number)
        return
    try:
        for path in _drafts:
            remove(path)
        for restore in _restorers:
            restore()
    finally:
        exit_by(number)


def exit_by(number: int) -> None:
    """Ends the process with the status that a shell shows as 128 + `number`."""
    if number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.raise_signal(number)
    os._exit(128 + number)


def remove(path: _Path) -> None:
    """Removes a file or a tree, if it can. `shutil` would take too long to import at each start."""
    if os.path.islink(path) or not os.path.isdir(path):
        with suppress(OSError):
            os.unlink(path)
        return
    for _ in range(_REMOVAL_TRIES):
        with suppress(OSError):
            for name in os.listdir(path):
                remove(os.path.join(path, name))
            os.rmdir(path)
            return


def observe_drafts(observer: Callable[[list[str]], None]) -> None:
    """Calls `observer` with all the drafts, each time that they change."""
    _draft_observers.append(observer)


@contextmanager
def draft(path: _Path) -> Iterator[None]:
    """Removes the file or folder at `path` if the block raises, or a signal ends the process."""
    name = os.path.abspath(path)
    _drafts.append(name)
    try:
        _publish_drafts()
        yield
    except BaseException:
        remove(name)
        raise
    finally:
        _drafts.remove(name)
        _publish_drafts()


def _publish_drafts() -> None:
    for observer in _draft_observers:
        observer(_drafts)


@contextmanager
def restoring(restore: Callable[[], object]) -> Iterator[None]:
    """Calls `restore` if a signal ends the process within the block. It must take no lock."""
    _restorers.append(restore)
    try:
        yield
    finally:
        _restorers.remove(restore)


@contextmanager
def deferred() -> Iterator[None]:
    """Holds the signals back until the end of a short block, whose steps belong together."""
    held: list[int] = []
    _deferrals.append(held)
    try:
        yield
    finally:
        _deferrals.pop()
        if held:
            _on_signal(held[0])
