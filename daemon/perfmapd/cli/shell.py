"""Good manners towards the shell, for both commands."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.escapes import printable


def say(program: str, message: str) -> None:
    """To stderr, if there is one to hear it."""
    with suppress(OSError):
        lines = map(printable, f"{program}: {message}".split("\n"))
        print(*lines, sep="\n", file=sys.stderr, flush=True)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version  # too slow to import on every run

        print(f"{parser.prog} {version('perfmapd')}")
        parser.exit()


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would stop working when a flag is added.
        settings |= {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
        super().__init__(**settings)

    def add_version(self) -> None:
        self.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}.\nSee `{self.prog} --help`.")


def run(program: str, main: Callable[[Sequence[str]], int]) -> NoReturn:
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # closed by the caller: a file of ours would take its place
            setattr(sys, name, open(os.devnull, "w" if fd else "r"))  # noqa: SIM115
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except PerfmapdError as error:
        say(program, str(error))
        status = error.exit_status
    except BrokenPipeError:
        status = 0  # as in `| head`: the reader has all that it wants
    except OSError as error:
        say(program, f"{error}.")
        status = 1
    except KeyboardInterrupt:
        status = 130
    # An orderly exit would flush a broken pipe again, and pull the drain from under its thread.
    os._exit(status)
