"""What both commands share: argument parsing, messages on stderr, and the exit status."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from perfmapd.cli import memory_limit
from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.escapes import printable
from perfmapd.libraries import lack_behind


def say(program: str, message: str) -> None:
    """Prints a message on stderr, unless that is closed."""
    with suppress(OSError):
        lines = map(printable, f"{program}: {message}".split("\n"))
        print(*lines, sep="\n", file=sys.stderr, flush=True)


def flush_each_line() -> None:
    """Has stdout show each line at once, even in a pipe, for a command that goes on running."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version  # too slow to import on every run

        print(f"{parser.prog} {version('perfmapd')}")
        parser.exit()


class Parser(argparse.ArgumentParser):
    """An argument parser that raises UsageError, and takes no abbreviations."""

    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would stop working when a flag is added.
        settings |= {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
        super().__init__(**settings)

    def add_version(self) -> None:
        self.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}.\nSee `{self.prog} --help`.")


def _is_from_lack_of_memory(error: BaseException | None) -> bool:
    """Says whether memory ran out. It looks at causes too, since errors get reworded."""
    while error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return True
        error = error.__context__
    return False


def _explained(error: Exception) -> PerfmapdError | None:
    """Gives the message for a failure, or None if it is a bug."""
    if _is_from_lack_of_memory(error):
        return PerfmapdError(f"out of memory.\n{memory_limit.cure()}")
    if isinstance(error, PerfmapdError):
        return error
    if isinstance(error, OSError):
        return PerfmapdError(f"{error}.")
    # Python gives this failure no class and no errno.
    if isinstance(error, RuntimeError) and error.args == ("can't start new thread",):
        return PerfmapdError(
            "cannot start a thread: there is too little memory, or there are too many tasks.\n"
            "Raise `ulimit -v` or `ulimit -u`, or the cgroup's pids.max."
        )
    return lack_behind(error)


def run(program: str, main: Callable[[Sequence[str]], int]) -> NoReturn:
    """Calls `main` with the arguments, prints any failure as a message, and exits."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # closed by the caller: a file of ours would take its place
            setattr(sys, name, open(os.devnull, "w" if fd else "r"))  # noqa: SIM115
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except SystemExit as leaving:  # argparse has printed the help
        with suppress(OSError):
            sys.stdout.flush()
        status = int(leaving.code or 0)
    except BrokenPipeError:
        status = 0  # as in `| head`: the reader has all that it wants
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        if not (failure := _explained(error)):
            raise
        say(program, str(failure))
        status = failure.exit_status
    memory_limit.report_exit()
    # An orderly exit would flush a broken pipe again, and pull the drain from under its thread.
    os._exit(status)
