"""The probe, loaded by Debian 11's Python 3.9 and bcc 0.18."""

import pytest

from chaos import hold_to_proc, launch
from harness import PIPES, output, patched
from vm.guest import PROGRAMS, status_of, with_hooks
from waiting import Waiter

OLDER = "/opt/debian-11"


@pytest.fixture(scope="module")
def recorder(public):
    for folder in ("proc", "sys", "dev", "srv"):
        output("mkdir", "-p", f"{OLDER}/{folder}")
        output("mount", "--rbind", f"/{folder}", f"{OLDER}/{folder}")
    (python := public / "python").write_text(f'#!/bin/sh\nexec chroot {OLDER} python3 "$@"\n')
    python.chmod(0o755)
    versions = output(python, "-c", "import bcc, sys; print(sys.version_info[:2], bcc.__version__)")
    assert versions.startswith("(3, 9) 0.18.")
    return patched(f"replace('kernel.probe.SYSTEM_PYTHON', '{python}')")


@pytest.mark.parametrize("hooks", ["fentry", "kprobes", "lock", "syscalls"])
def test_each_form_loads_and_keeps_the_map_exact(record, recorder, hooks):
    run, chaos = launch(record, PROGRAMS / "chaos", prefix=recorder, env=with_hooks(hooks))
    hold_to_proc(run, chaos, threads=1 if hooks == "syscalls" else 4, operations=1000)


def test_waits_are_followed(record, recorder):
    run = record("--off-cpu", "--", PROGRAMS / "waiter", "pipe", prefix=recorder, **PIPES).begun()
    Waiter(run.process).play()
    assert status_of(run.socket)["wait_source"] == "bpf"
    assert any(row["waker"] for row in run.ask("waits", "-n", 100))
