"""The programs that are measured, and the folders that they run in."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from functools import cache
from pathlib import Path

from costs import output, words

ROOT = Path(__file__).resolve().parent.parent
TEST_PROGRAMS = ROOT / "tests/programs"
LEVELS = (3, 6)  # of programs/tree.c
_BUILT = tempfile.TemporaryDirectory()
os.chmod(_BUILT.name, 0o755)  # some run as another user


@cache
def built(name: str, *flags: str) -> Path:
    """Compiles a program of bench/programs, or else of the tests.

    It has frame pointers unless the flags say otherwise.
    """
    own, program = ROOT / f"bench/programs/{name}.c", Path(_BUILT.name, name)
    source = own if own.exists() else TEST_PROGRAMS / own.name
    output("cc", "-O1", "-fno-omit-frame-pointer", "-pthread", *flags, source, "-o", program)
    return program


@contextmanager
def scratch() -> Iterator[None]:
    """Enters an empty working directory, open to any user."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.chmod(folder, 0o777)
        yield


def in_own_pid_namespace(case: str, runs: int, scale: int = 1) -> bool:
    """Runs a case again as pid 1 of a new namespace, unless that is where we are."""
    if os.getpid() != 1:
        unshare = "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"
        name = f"{case}-{scale}x" if scale > 1 else case
        bench = sys.executable, ROOT / "bench", "--runs", runs, name
        subprocess.run(words(*unshare, *bench), check=True)
    return os.getpid() == 1


@contextmanager
def running(*command: object) -> Iterator[subprocess.Popen[str]]:
    """Starts a command, and afterwards kills it with all that it has started."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        words(*command), stdin=pipe, stdout=pipe, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, 9)


class Load:
    """A program that takes orders on its input and answers with times, as programs/load.c does."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin
        assert process.stdout
        self.pid, self._orders, self._answers = process.pid, process.stdin, process.stdout

    def order(self, *order: object) -> None:
        print(*order, file=self._orders, flush=True)

    def answer(self) -> float:
        return float(self._answers.readline())

    def do(self, *order: object) -> float:
        self.order(*order)
        return self.answer()


@contextmanager
def load(*prefix: object) -> Iterator[Load]:
    with running(*prefix, built("load")) as process:
        yield Load(process)
