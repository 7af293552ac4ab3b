"""Turns any failure under `ulimit -v` or `ulimit -d` into one message.

Catching MemoryError is not enough. When an allocation fails, the loader raises ImportError, a
thread does not start, OpenBLAS calls exit and Arrow aborts. So under a limit the command runs in a
child, and a parent that allocates nothing more explains any end that the child did not report.
"""

import fcntl
import os
import resource
import signal
import sys

from perfmapd import interrupts

TYPE_CHECKING = False  # `typing` takes more memory than there may be
if TYPE_CHECKING:
    from threading import ExceptHookArgs

_LIMITS = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}  # by the flag of `ulimit`
_FROM_THE_KERNEL = 0x80  # SI_KERNEL: the terminal sent the signal, to the child as well


class _Report:
    """What the child tells the parent, in a file that neither need wait on."""

    def __init__(self) -> None:
        self._fd = os.memfd_create("report")
        self.write([])

    def write(self, items: list[str]) -> None:
        os.pwrite(self._fd, b"".join(os.fsencode(item) + b"\0" for item in items) + b"\0", 0)

    def read(self) -> list[str]:
        items = os.pread(self._fd, os.fstat(self._fd).st_size, 0).split(b"\0")
        return [os.fsdecode(item) for item in items[: items.index(b"")]]


_outcome: _Report | None = None  # in the child: empty until it ends, then a word and a detail
_FINISHED, _FAILED = "finished", "failed"


def _lowest_limit() -> tuple[int, str] | None:
    """Gives the limit in bytes, and its flag."""
    limits = [(resource.getrlimit(kind)[0], flag) for flag, kind in _LIMITS.items()]
    return min((limit for limit in limits if limit[0] != resource.RLIM_INFINITY), default=None)


def is_limited() -> bool:
    return _lowest_limit() is not None


def cure() -> str:
    """Says what to do about a lack of memory."""
    narrow = "ask about less with --since, --until or --pid"
    if not (limit := _lowest_limit()):
        return f"Free some memory, or {narrow}."
    size, flag = limit
    return f"The limit is {size >> 20} MiB. Raise it with `ulimit {flag}`, or {narrow}."


def report_exit() -> None:
    """Tells the parent, if there is one, that the command has said all that it had to."""
    if _outcome:
        _outcome.write([_FINISHED])


def supervise(program: str) -> None:
    """Returns at once if memory is not limited. Otherwise it returns only in a new child."""
    global _outcome
    if not is_limited():
        return
    watched = {*interrupts.SIGNALS, signal.SIGCHLD}
    try:
        outcome, drafts = _Report(), _Report()
        lifeline, parent_end = os.pipe()
    except OSError:
        return  # with so few descriptors, the command will have its own failure to tell
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    try:
        child = os.fork()
    except OSError:  # the number of processes is limited too
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    if child:
        _conclude(program, _wait_for(child, watched), outcome.read(), drafts.read())
    os.close(parent_end)
    _end_with_parent(lifeline)
    _outcome = outcome
    interrupts.observe_drafts(drafts.write)
    sys.excepthook = _fail
    sys.unraisablehook = _fail_in_background
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    import threading

    threading.excepthook = _fail_in_background


def _end_with_parent(lifeline: int) -> None:
    """Has the kernel send SIGTERM when the pipe's other end closes, even by SIGKILL."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGTERM)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _fail(kind: type[BaseException], error: BaseException | None, _traceback: object) -> None:
    try:
        if _outcome:
            last_line = str(error or "").strip().rpartition("\n")[2]
            _outcome.write([_FAILED, last_line or kind.__name__])
    finally:
        os._exit(1)


def _fail_in_background(failure: "sys.UnraisableHookArgs | ExceptHookArgs") -> None:
    _fail(failure.exc_type, failure.exc_value, None)


def _wait_for(child: int, watched: set[signal.Signals]) -> tuple[int, bool]:
    """Passes signals on. Returns the child's exit code, and whether any signal came."""
    was_signalled = False
    while True:
        received = signal.sigwaitinfo(watched)
        if received.si_signo == signal.SIGCHLD:
            pid, status = os.waitpid(child, os.WNOHANG)
            if pid:
                return os.waitstatus_to_exitcode(status), was_signalled
            continue
        was_signalled = True
        if received.si_signo != signal.SIGINT or received.si_code != _FROM_THE_KERNEL:
            os.kill(child, received.si_signo)


def _conclude(
    program: str, ending: tuple[int, bool], outcome: list[str], drafts: list[str]
) -> None:
    """Exits as the child did or, if that was not of its own accord, with an explanation."""
    code, was_signalled = ending
    for path in drafts:
        interrupts.remove(path)
    if -code in interrupts.SIGNALS and was_signalled:
        interrupts.exit_by(-code)
    if outcome == [_FINISHED] or (was_signalled and code > 128):
        os._exit(code)
    if outcome:
        detail = outcome[-1]
    elif code < 0:
        detail = signal.strsignal(-code) or f"signal {-code}"
    else:
        detail = "a library gave up"
    try:
        os.write(2, os.fsencode(f"{program}: out of memory ({detail}).\n{cure()}\n"))
    finally:
        os._exit(1)
