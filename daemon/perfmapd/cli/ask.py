"""The entry point of perfmapctl.

It prepares for signals and for a memory limit before it imports anything else, since either may
strike during an import.
"""

import _signal  # type: ignore[import-not-found]  # built in, whereas `signal` must be loaded


def main() -> None:
    """Runs the command in `sys.argv`, and exits with its status."""
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGINT])
    try:
        from perfmapd import interrupts
        from perfmapd.cli import memory_limit
    except (MemoryError, SystemError, OSError):
        raise SystemExit("perfmapctl: too little memory to start.\nRaise `ulimit -v`.") from None

    memory_limit.supervise("perfmapctl")
    interrupts.install()
    _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    from perfmapd.cli import command_line

    command_line.run()
