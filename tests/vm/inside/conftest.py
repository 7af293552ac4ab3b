"""Fixtures for the tests that run inside a guest, where any setting may be changed."""

import itertools
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import Run


@pytest.fixture(scope="session")
def public():
    """A folder that every user can read."""
    (folder := Path(tempfile.mkdtemp())).chmod(0o755)
    return folder


@pytest.fixture
def spawn():
    started = []

    def spawn(*command, **options):
        started.append(subprocess.Popen(list(map(str, command)), **options))
        return started[-1]

    yield spawn
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def record(public, request):
    runs, numbers = [], itertools.count()

    def record(*arguments, **options):
        folder = public / f"{abs(hash(request.node.nodeid))}-{next(numbers)}"
        runs.append(Run(folder, arguments, **options))
        return runs[-1]

    yield record
    for run in runs:
        run.kill()
        print(run.log)


@pytest.fixture(scope="module")
def machine(public, request):
    """A recorder of the whole machine, with default settings."""
    run = Run(public / request.module.__name__, ()).begun()
    yield run
    run.stop()


@pytest.fixture
def sysctl():
    """Changes settings until the test ends."""
    before = {}

    def sysctl(name, value):
        path = Path("/proc/sys", name.replace(".", "/"))
        before.setdefault(path, path.read_text())
        path.write_text(str(value))

    yield sysctl
    for path, text in before.items():
        path.write_text(text)
