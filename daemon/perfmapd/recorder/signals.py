"""Ends or reloads a run on a signal, ends it on time, and passes signals on to its command."""

import os
import signal
import threading
import time
from collections.abc import Callable

from perfmapd.kernel.launch import Launch
from perfmapd.times import SECOND

SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_SI_KERNEL = 0x80  # the terminal sent it, to the whole foreground group
_LONGEST_WAIT_SECONDS = 86400


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


class SignalWatch:
    """Blocks the signals, so make it before any thread."""

    def __init__(self) -> None:
        # Under nohup SIGHUP is ignored. Blocked, it is delivered all the same.
        self._is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._had_terminal = _has_terminal()
        self.original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        self.time_is_up = False

    def start(
        self,
        stop: Callable[[], None],
        reload: Callable[[], None],
        launch: Launch | None,
        duration_ns: int | None,
    ) -> None:
        deadline = time.monotonic() + duration_ns / SECOND if duration_ns else float("inf")
        arguments = (stop, reload, launch, deadline)
        threading.Thread(target=self._watch, args=arguments, name="signals", daemon=True).start()

    def _watch(
        self,
        stop: Callable[[], None],
        reload: Callable[[], None],
        launch: Launch | None,
        deadline: float,
    ) -> None:
        while True:
            wait = min(max(deadline - time.monotonic(), 0), _LONGEST_WAIT_SECONDS)
            got = signal.sigtimedwait(SIGNALS, wait)
            if got and got.si_signo == signal.SIGHUP:
                has_hung_up = self._had_terminal and not _has_terminal()
                if not launch and not has_hung_up:
                    reload()
                if self._is_nohup or not (launch or has_hung_up):
                    continue
            if got and launch:
                if got.si_code != _SI_KERNEL or not launch.shares_our_terminal_signals():
                    launch.send(got.si_signo)
            elif got:
                stop()
            elif time.monotonic() >= deadline:
                self.time_is_up, deadline = True, float("inf")
                stop()
                if launch:
                    launch.send(signal.SIGTERM)
