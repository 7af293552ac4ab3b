"""perfmapctl, built for arm64 and run by an arm64 Python. qemu-user has no perf events."""

import shlex
import sysconfig

import pytest

import arm64
from harness import BIN, ROOT, ask_directory, output, rows_of
from kept import answers_in, is_within, unpack

PYTHON = arm64.SYSROOT / "usr/bin/python3"
# One start for many questions, since that is most of the time.
ASK_EACH = """
import os, sys
import perfmapd.query.dispatch
from perfmapd.cli.ask import main
state, *questions = sys.argv[1:]
for question in questions:
    sys.argv[1:] = ["--state-dir", state, *question.split(), "--json"]
    assert not os.waitpid(os.fork() or main(), 0)[1]
    print("\\0", end="", flush=True)
"""


@pytest.fixture(scope="module")
def package(public):
    arm64.require_arm64()
    (package := public / "arm64/perfmapd").mkdir(parents=True)
    for path in (ROOT / "daemon/perfmapd").iterdir():
        if path.suffix != ".so":
            (package / path.name).symlink_to(path)
    arm64.build_extension_modules(package)
    return package


def python_with(package, page_size):
    """Writes a script that the emulated Python takes for itself, so its children are emulated."""
    script = package.parent / f"python-{page_size}"
    compiled = arm64.SYSROOT / "wheels"
    settings = {
        "PYTHONHOME": arm64.SYSROOT / "usr",
        "PYTHONPYCACHEPREFIX": package.parent / "cache",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPATH": f"{package.parent}:{compiled}:{sysconfig.get_path('purelib')}",
    }
    command = "env", *(f"{key}={value}" for key, value in settings.items())
    command += *arm64.emulator(page_size), "-0", script, PYTHON
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    told = "import os; print(os.uname().machine, os.sysconf('SC_PAGESIZE'))"
    assert output(script, "-c", told).split() == ["aarch64", str(page_size)]
    return script


def ask_each(python, state, questions):
    *answers, _ = output(python, "-c", ASK_EACH, state, *questions, timeout=280).split("\0")
    return dict(zip(questions, map(rows_of, answers), strict=True))


@pytest.mark.parametrize("page_size", [4096, 65536])
def test_an_x86_64_recording_gives_the_same_answers_on_arm64(package, tmp_path, page_size):
    answers = answers_in(unpack("format-1", tmp_path))
    again = ask_each(python_with(package, page_size), tmp_path / "state", [*answers])
    for question, rows in answers.items():
        assert is_within(rows, again[question]), question


def samples_of(state):
    """Lists the samples outside the vDSO, which the emulator does not show to what it runs."""
    return [row for row in ask_directory(state, "samples") if row["path"] != "[vdso]"]


@pytest.fixture
def perf_data(perf, build, tmp_path):
    perf("-N", "-g", "--all-user", build("split.c"), 0.3)
    return tmp_path / "perf.data"


def test_a_recording_that_is_written_on_arm64_opens_here(package, perf_data, tmp_path):
    importing = "-c", "from perfmapd.cli.ask import main; main()", "import", perf_data
    output(python_with(package, 16384), *importing, "--state-dir", tmp_path / "there")
    output(BIN / "python", *importing, "--state-dir", tmp_path / "here")
    there, here = (samples_of(tmp_path / name) for name in ("there", "here"))
    assert {"sixty", "thirty", "ten"} <= {row["symbol"] for row in there}
    assert there == here


def test_an_export_tells_of_the_recordings_architecture(perf_data, tmp_path):
    perf_data.write_bytes(perf_data.read_bytes().replace(b"\0x86_64\0\0", b"\0aarch64\0"))
    ask = BIN / "perfmapctl", "--state-dir", tmp_path / "state"
    output(*ask, "import", perf_data)
    assert ask_directory(tmp_path / "state", "status")[0]["architecture"] == "aarch64"
    output(*ask, "export", "--format", "perf", "-o", tmp_path / "again")
    report = output("perf", "report", "--stdio", "--header", "-i", tmp_path / "again")
    assert "arch : aarch64" in report
    assert "sixty" in report
