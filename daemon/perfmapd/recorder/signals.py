"""Ends or reloads a run on a signal, ends it on time, and passes signals on to its command."""

import math
import os
import signal
import time
from collections.abc import Callable

from perfmapd.errors import is_out_of_descriptors
from perfmapd.kernel.launch import Launch
from perfmapd.workers import heartbeat

SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_SI_KERNEL = 0x80  # the terminal sent it, to the whole foreground group
_LONGEST_WAIT_SECONDS = 86400


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return is_out_of_descriptors(error)  # which must not be taken for a hangup
    return True


class SignalWatch:
    """Takes the signals on one thread. It blocks them, so make it before any other thread."""

    def __init__(self) -> None:
        # Under nohup SIGHUP is ignored. Blocked, it is delivered all the same.
        self._is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._had_terminal = _has_terminal()
        self.original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        self.deadline = math.inf  # by time.monotonic
        self.time_is_up = False

    def step(
        self, stop: Callable[[], None], reload: Callable[[], None], launch: Launch | None
    ) -> None:
        """Waits for a signal or for the deadline, and acts on it."""
        seconds = min(max(self.deadline - time.monotonic(), 0), _LONGEST_WAIT_SECONDS)
        with heartbeat.waiting():
            got = signal.sigtimedwait(SIGNALS, seconds)
        if got and got.si_signo == signal.SIGHUP:
            has_hung_up = self._had_terminal and not _has_terminal()
            if not launch and not has_hung_up:
                reload()
            if self._is_nohup or not (launch or has_hung_up):
                return
        if got and launch:
            if got.si_code != _SI_KERNEL or not launch.shares_our_terminal_signals():
                launch.send(got.si_signo)
        elif got:
            stop()
        elif time.monotonic() >= self.deadline:
            self.time_is_up, self.deadline = True, math.inf
            stop()
            if launch:
                launch.send(signal.SIGTERM)
