"""The installed service, under systemd as PID 1."""

import bisect
import json
import time

import pytest

from harness import NOBODY, avoidable_losses, map_in, our_map, require, rows_of, wait_until
from vm.guests import CHECKOUT

CONFIG = "/etc/perfmapd/config.toml"
SHARES = {"sixty": 0.6, "thirty": 0.3, "ten": 0.1}


def show(guest, name, unit="perfmapd.service"):
    return guest.output(f"systemctl show --value --property {name} {unit}").strip()


def now(guest):
    return "mono:" + guest.output("python3 -Sc 'import time; print(time.monotonic_ns())'").strip()


def gaps(guest):
    return [gap["cause"] for gap in guest.ask("status")[0]["gaps"]]


def burn(guest, unit):
    """As nobody, and as a unit of its own. Returns the samples in each of its three functions."""
    flags = "--quiet --uid nobody --property Type=oneshot"
    guest.output(f"systemd-run {flags} --unit {unit} /srv/split 5 10")
    return burnt(guest, unit)


def burnt(guest, unit):
    rows = guest.ask("report", "--unit", unit)
    return {row["symbol"]: row["self"] for row in rows if row["symbol"] in SHARES}


def assert_recording(guest, unit):
    counts = burn(guest, unit)
    assert sum(counts.values()) > 200
    shares = {name: count / sum(counts.values()) for name, count in counts.items()}
    assert shares == pytest.approx(SHARES, abs=0.1)
    (status,) = guest.ask("status")
    assert (status["recording"], status["unmap_hook"]) == (True, "lock")


@pytest.fixture(scope="module")
def _program(guest):
    guest.output(f"cc -O1 -fno-omit-frame-pointer {CHECKOUT}/tests/programs/split.c -o /srv/split")


@pytest.fixture(autouse=True)
def _running(guest, _program):
    guest.output("systemctl reset-failed; systemctl start perfmapd")


@pytest.fixture
def config(guest):
    guest.output(f"cp {CONFIG} /tmp/config")
    yield lambda text: guest.output(f"echo '{text}' >{CONFIG}")
    guest.output(f"cp /tmp/config {CONFIG}; systemctl try-reload-or-restart perfmapd")


def test_the_installer_leaves_it_recording_with_no_complaint(guest):
    assert guest.output("cat /proc/1/comm /proc/sys/kernel/perf_event_paranoid") == "systemd\n3\n"
    assert "CAP_SYS_ADMIN" in guest.installer_said
    assert "perfmapd is recording" in guest.installer_said
    assert_recording(guest, f"first-{guest.name}")
    (status,) = guest.ask("status")
    assert (status["architecture"], status["kernel"]) == (guest.machine, guest.release)
    assert status["event"] == ("cycles" if guest.machine == "aarch64" else "cpu-clock")
    assert show(guest, "StatusText").startswith("Recording")
    own = f"_SYSTEMD_INVOCATION_ID={show(guest, 'InvocationID')}"
    entries = rows_of(guest.output(f"journalctl --output json {own}"))
    assert [entry["MESSAGE"] for entry in entries if int(entry["PRIORITY"]) < 5] == []
    assert any("PERFMAPD_SOCKET" in entry for entry in entries)


def test_every_daemons_map_equals_the_kernels(guest):
    units = "systemd-journald", "systemd-udevd", "test-shell"
    for pid in ("1", *(show(guest, "MainPID", unit) for unit in units)):
        rows = guest.ask("maps", pid)
        assert our_map(rows) == map_in(guest.output(f"cat /proc/{pid}/maps"))
        assert all(row["exact"] for row in rows)


def kernel_symbols(guest):
    """The starts in order, and the names and modules that each has."""
    names = {}
    for line in guest.output("grep -i ' [tw] ' /proc/kallsyms").splitlines():
        address, _, name, *module = line.split()
        names.setdefault(int(address, 16), set()).add((name, *(module or ["[kernel.kallsyms]"])))
    return sorted(names), names


def test_kernel_code_is_named_and_so_are_modules_that_come_and_go(guest):
    rounds = []
    for module in ("wp512", "rmd160"):
        guest.output(f"modprobe --all algif_hash {module}; sleep 15")
        since, symbols = now(guest), kernel_symbols(guest)
        guest.output(f"python3 -S {CHECKOUT}/tests/programs/kernel_hash.py {module} 3")
        rounds.append((module, since, now(guest), *symbols))
        guest.output(f"sleep 15; modprobe --remove {module}")
    for module, since, until, starts, names in rounds:
        samples = guest.ask("samples", "--since", since, "--until", until)
        named = [row for row in samples if row["symbol_source"] == "kernel"]
        for row in named:
            start = starts[bisect.bisect(starts, int(row["ip"], 16)) - 1]
            assert (row["symbol"], row["path"]) in names[start]
        assert sum(row["path"] == f"[{module}]" for row in named) > 50
        assert any(row["path"] == "[kernel.kallsyms]" for row in named)


def test_a_user_sees_their_own_and_the_group_sees_all(guest):
    burn(guest, unit := f"own-{guest.name}")
    ask = f"setpriv --reuid {NOBODY} --regid {NOBODY} {{}} perfmapctl ps --json 2>/dev/null"
    own, all = (
        {row["unit"] for row in rows_of(guest.output(ask.format(groups)))}
        for groups in ("--clear-groups", "--groups perfmapd")
    )
    assert f"{unit}.service" in own & all
    assert "init.scope" in all - own


def test_a_reload_opens_metrics_without_a_gap(guest, config):
    before = gaps(guest)
    config("metrics = 9464")
    guest.output("systemctl reload perfmapd")
    fetch = "busybox wget -qO- http://127.0.0.1:9464/metrics 2>&1"
    wait_until(lambda: "perfmapd_samples_total" in guest.run(fetch)[1], 120)
    assert gaps(guest) == before


def test_a_question_starts_it_through_the_socket(guest):
    before = gaps(guest)
    guest.output("systemctl stop perfmapd.service 2>&1")
    assert (show(guest, "ActiveState"), show(guest, "Result")) == ("inactive", "success")
    assert gaps(guest) == [*before, "stopped"]
    assert show(guest, "ActiveState") == "active"
    assert_recording(guest, f"activated-{guest.name}")


@pytest.mark.parametrize(("signal", "result"), [("KILL", "signal"), ("STOP", "watchdog")])
def test_it_is_restarted_when_it_dies_or_hangs(guest, signal, result):
    before, counts = gaps(guest), burn(guest, unit := f"{result}-{guest.name}")
    run = show(guest, "InvocationID")
    guest.output(f"sleep 5; kill -{signal} {show(guest, 'MainPID')}")
    wait_until(lambda: time.sleep(2) or show(guest, "InvocationID") != run, 300)
    assert f"with result '{result}'" in guest.output(f"journalctl INVOCATION_ID={run}")
    assert gaps(guest) == [*before, "crashed"]
    assert burnt(guest, unit) == counts
    assert_recording(guest, f"after-{unit}")


def test_a_fault_in_the_config_is_logged_and_not_tried_again(guest, config):
    config("freq = ")
    assert guest.run("systemctl restart perfmapd 2>&1")[0]
    assert (show(guest, "ActiveState"), show(guest, "ExecMainStatus")) == ("failed", "2")
    assert CONFIG in guest.output("journalctl --unit perfmapd --priority err --since -2min")
    status, said = guest.run("perfmapctl status 2>&1")
    assert (status, "Traceback" in said, "systemctl" in said) == (1, False, True), said


def test_a_cpu_that_leaves_and_returns_is_recorded_again(guest):
    switch, before = "/sys/devices/system/cpu/cpu1/online", guest.ask("status")[0]
    guest.output(f"echo 0 >{switch}; sleep 5; echo 1 >{switch}; sleep 10")
    since = now(guest)
    guest.output("taskset --cpu-list 1 /srv/split 3")
    samples = guest.ask("samples", "--since", since)
    assert [row["cpu"] for row in samples if row["symbol"] in SHARES].count(1) > 150
    lost = guest.ask("status")[0]["lost_by_cause"]
    assert lost["cpu_online"] == before["lost_by_cause"]["cpu_online"] + 1


@pytest.mark.parametrize("ending", ["shut_down", "cut_power"])
def test_it_starts_with_the_machine_and_has_what_it_recorded(guest, ending):
    guest.output("sync")  # of the installation
    before, counts = gaps(guest), burn(guest, unit := f"{ending}-{guest.name}")
    guest.output("sleep 5")
    getattr(guest, ending)()
    guest.boot()
    wait_until(lambda: time.sleep(2) or show(guest, "ActiveState") == "active", 300)
    assert gaps(guest) == [*before, "rebooted"]
    assert burnt(guest, unit) == counts
    assert_recording(guest, f"after-{unit}")
