"""The service that test_package.py installed. test_reboot.py goes on in the next boot."""

import json
import os
import signal
import socket
import urllib.request
from pathlib import Path

import pytest

from harness import kernel_map, our_map, output, rows_of, run, wait_until
from makers import symbols
from vm.guest import PROGRAMS, ask, exact_map, short_lives_that_nobody_sees
from vm.service import BEFORE_REBOOT, SOCKET, assert_recording, burn, burnt, gaps, show

CONFIG = Path("/etc/perfmapd/config.toml")


@pytest.fixture(scope="module", autouse=True)
def _started():
    wait_until(lambda: show("ActiveState") == "active")


def test_the_hardened_unit_records_with_no_complaint():
    assert Path("/proc/1/comm").read_text() == "systemd\n"
    assert_recording("first")
    facts = Path(f"/proc/{show('MainPID')}/status").read_text()
    assert ("Seccomp:\t2" in facts, "NoNewPrivs:\t1" in facts) == (True, True)
    assert show("StatusText").startswith("Recording")
    own = f"_SYSTEMD_INVOCATION_ID={show('InvocationID')}"
    entries = rows_of(output("journalctl", "--output", "json", own))
    assert entries
    assert [entry["MESSAGE"] for entry in entries if int(entry["PRIORITY"]) < 5] == []


def test_the_maps_of_daemons_that_ran_before_it_equal_the_kernels():
    for pid in (1, int(show("MainPID", "systemd-journald"))):
        assert our_map(exact_map(SOCKET, pid)) == kernel_map(pid)


def test_it_names_bpf_programs_that_are_older_than_it():
    """Its own probe is one, and runs at each munmap. An endless loop would keep it behind."""

    def has_sampled_one():
        output("python", "-c", "import mmap\nfor _ in range(10_000): mmap.mmap(-1, 1).close()")
        return any(row["path"] == "[bpf]" for row in ask(SOCKET, "report"))

    wait_until(has_sampled_one)


def test_an_ordinary_user_sees_their_short_processes():
    seen = short_lives_that_nobody_sees(SOCKET)
    assert (seen.count("true"), "dash" in seen, "systemd" in seen) == (2, True, False), seen


def test_its_rings_leave_roots_locked_memory_to_others():
    """io_uring holds all of the user's against this process's limit."""
    limited = "prlimit", "--memlock=262144", "setpriv", "--bounding-set=-ipc_lock"
    output(*limited, PROGRAMS / "pinner")
    beside_perf = run("perf", "record", "-a", "-o", "/dev/null", *limited, PROGRAMS / "pinner")
    assert "io_uring: Cannot allocate memory" in beside_perf.stderr


def test_a_reload_opens_metrics_without_a_gap():
    before, pid = gaps(), show("MainPID")
    CONFIG.write_text(CONFIG.read_text().replace('metrics = "off"', "metrics = 9464"))
    output("systemctl", "reload", "perfmapd")
    with socket.socket() as knock:
        wait_until(lambda: knock.connect_ex(("127.0.0.1", 9464)) == 0)
    assert (
        b"perfmapd_samples_total" in urllib.request.urlopen("http://127.0.0.1:9464/metrics").read()
    )
    assert (gaps(), show("MainPID")) == (before, pid)


def test_a_question_starts_it_through_the_socket():
    before = gaps()
    output("systemctl", "stop", "perfmapd.service")
    assert (show("ActiveState"), show("Result")) == ("inactive", "success")
    assert gaps() == [*before, "stopped"]
    assert show("ActiveState") == "active"


@pytest.mark.parametrize(("how", "result"), [("SIGKILL", "signal"), ("SIGSTOP", "watchdog")])
def test_it_is_restarted_when_it_dies_or_hangs(how, result):
    before, counts, invocation = gaps(), burn(result), show("InvocationID")
    os.kill(int(show("MainPID")), signal.Signals[how])
    wait_until(lambda: show("InvocationID") != invocation and show("ActiveState") == "active", 60)
    assert f"with result '{result}'" in output("journalctl", f"INVOCATION_ID={invocation}")
    assert gaps() == [*before, "crashed"]
    assert burnt(result).keys() == counts.keys()


def test_the_hardened_unit_can_follow_waits():
    plain = CONFIG.read_text()
    CONFIG.write_text(plain.replace("off_cpu = false", "off_cpu = true"))
    output("systemctl", "restart", "perfmapd")
    CONFIG.write_text(plain)

    def journald_is_seen_to_wait():
        waits = ask(SOCKET, "waits", comm="systemd-journal", idle_threads=True)
        return any("sd_event_wait" in symbols(row["stack"]) for row in waits if row["goes_on"])

    wait_until(journald_is_seen_to_wait)


def test_it_records_again_after_its_restarts():
    BEFORE_REBOOT.write_text(json.dumps([gaps(), assert_recording("last")]))
