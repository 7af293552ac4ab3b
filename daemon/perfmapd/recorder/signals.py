"""Ends a run on a signal or when its time is up, and passes signals on to its command."""

import signal
import threading
import time
from collections.abc import Callable

from perfmapd.kernel.launch import Launch
from perfmapd.times import SECOND

SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_SI_KERNEL = 0x80  # the terminal sent it, to the whole foreground group
_LONGEST_WAIT_SECONDS = 86400


class SignalWatch:
    """Blocks the signals, so make it before any thread."""

    def __init__(self) -> None:
        # Under nohup SIGHUP is ignored. Blocked, it would be delivered all the same.
        is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._signals = SIGNALS - {signal.SIGHUP} if is_nohup else SIGNALS
        self.original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        self.time_is_up = False

    def start(
        self, stop: Callable[[], None], launch: Launch | None, duration_ns: int | None
    ) -> None:
        deadline = time.monotonic() + duration_ns / SECOND if duration_ns else float("inf")
        arguments = (stop, launch, deadline)
        threading.Thread(target=self._watch, args=arguments, name="signals", daemon=True).start()

    def _watch(self, stop: Callable[[], None], launch: Launch | None, deadline: float) -> None:
        while True:
            wait = min(max(deadline - time.monotonic(), 0), _LONGEST_WAIT_SECONDS)
            got = signal.sigtimedwait(self._signals, wait)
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
