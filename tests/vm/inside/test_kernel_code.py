"""Modules, BPF programs and trampolines, which come and go."""

import socket
import time
from collections import Counter

import pytest

from harness import PIPES, Run, output, wait_until
from kernel_code import NAMES, assert_each_has_its_name
from vm.guest import PROGRAMS, USUAL_HOOKS, ask


@pytest.fixture(scope="module")
def machine(public):
    output("mount", "-t", "tracefs", "none", "/sys/kernel/tracing")
    output("modprobe", "algif_hash")
    yield (run := Run(public / "kernel-code", ()).begun())
    run.stop()


def hash_for(seconds, algorithm):
    with socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET) as server:
        server.bind(("hash", algorithm))
        with server.accept()[0] as hasher:
            until = time.thread_time() + seconds
            while time.thread_time() < until:
                hasher.sendall(bytes(1 << 16))


def test_modules_that_take_turns_have_their_names_from_load_to_unload(machine):
    times = {}
    for module in ("md4", "rmd160", "md4"):
        output("modprobe", module)
        since_ns = time.monotonic_ns()
        hash_for(0.5, module)
        ask(machine.socket, "ps")  # which waits for its symbols
        hash_for(0.5, module)
        times[since_ns, time.monotonic_ns()] = module
        output("rmmod", module)
    samples = [s for s in ask(machine.socket, "samples") if s["comm"] == "pytest"]
    for (since_ns, until_ns), module in times.items():
        paths = Counter(s["path"] for s in samples if since_ns <= s["time_ns"] <= until_ns)
        other = ({"[md4]", "[rmd160]"} - {f"[{module}]"}).pop()
        assert (paths[f"[{module}]"] > 30, paths["[kernel]"], paths[other]) == (True, 0, 0), paths


def test_bpf_programs_that_take_turns_each_have_their_name(machine, spawn):
    printed, _ = spawn(PROGRAMS / "filters", *NAMES, **PIPES).communicate("\n")
    assert_each_has_its_name(ask(machine.socket, "samples"), printed, least=5)


def test_what_was_loaded_before_the_recording_has_names(machine, spawn):
    """The probe is such code, and runs at each munmap."""
    expected = {"prog", "trampoline"} if USUAL_HOOKS == "fentry" else {"prog"}
    spawn("python", "-c", "import mmap\nwhile True: mmap.mmap(-1, 1).close()")

    def kinds():
        rows = ask(machine.socket, "report")
        names = [row["symbol"] for row in rows if row["path"] == "[bpf]"]
        return {name.split("_")[1] for name in names if not name.endswith(NAMES)}

    wait_until(lambda: kinds() >= expected)
