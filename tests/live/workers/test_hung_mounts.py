"""A mount that stops answering, under a mapped file or under the state directory."""

import os
import shutil
import time
from mmap import PROT_EXEC, PROT_READ

import pytest

from harness import (
    NO_PROBE,
    PAGE,
    PIPES,
    QUICK_STALLS,
    Mailbox,
    Puppet,
    avoidable_losses,
    output,
    patched,
    plugin,
    wait_until,
)

QUICK_TIMEOUTS = (
    "replace('kernel.files.remote_files.TIMEOUT_SECONDS', 2)",
    "replace('recorder.binaries.failures.MIN_RETRY_SECONDS', 0.2)",
)


def test_a_program_on_a_fuse_mount_has_its_names_and_debug_file(stalling_mount, record, build):
    program = shutil.copy(build("split.c", "-g"), stalling_mount.folder)
    output("objcopy", "--only-keep-debug", program, f"{program}.debug")
    output("objcopy", "--strip-all", f"--add-gnu-debuglink={program}.debug", program)
    run = record(*NO_PROBE, "--", stalling_mount.point / "split", 0.5).wait()
    assert run.shares()["sixty"] > 0.4
    assert run.status()["unsecured_binaries"] == 0


@pytest.fixture
def hung(stalling_mount, record, build, spawn):
    """A recorder that discovers a process whose library is on a mount that has hung."""
    shutil.copy(plugin(build, "alpha"), stalling_mount.folder / "alpha")
    puppet = Puppet(spawn(build("puppet.c"), **PIPES))
    puppet.do("mmap", 0, PAGE, PROT_READ | PROT_EXEC, 0, stalling_mount.point / "alpha")
    stalling_mount.hang()
    run = record(*NO_PROBE, "--pid", puppet.pid, prefix=patched(*QUICK_TIMEOUTS)).begun()
    yield run, puppet
    stalling_mount.resume()


def test_a_hung_mount_costs_only_its_own_file_and_sigterm_still_works(hung, build):
    run, puppet = hung
    puppet.do("plugin", 300, 0, 0, 0, plugin(build, "gamma"), "gamma")
    assert run.stop().shares()["gamma"] > 0.5
    status = run.status()
    assert (status["unsecured_binaries"], status["worker_failures"]) == (1, {"file helper": 1})
    assert "alpha has no names: it cannot be read (its file system is not answering)" in run.log


def test_a_file_gets_its_names_once_its_mount_answers_again(hung, stalling_mount):
    run, puppet = hung
    wait_until(lambda: run.status()["unsecured_binaries"])
    stalling_mount.resume()
    puppet.do("plugin", 300, 0, 0, 0, stalling_mount.point / "alpha", "alpha")
    wait_until(lambda: "alpha" in run.shares())


def test_a_stalled_disk_stops_neither_the_drain_nor_status_nor_the_watchdog(
    stalling_mount, record, puppet, tmp_path
):
    systemd = Mailbox(address := tmp_path / "notify")
    environment = os.environ | {"NOTIFY_SOCKET": str(address), "WATCHDOG_USEC": "600000"}
    options = {"state": stalling_mount.point / "state", "env": environment}
    flags = *NO_PROBE, "--ring-size", "256K", "--call-graph", "fp", "--pid", puppet.pid
    run = record(*flags, prefix=patched(QUICK_STALLS), **options).begun()
    before = run.status()
    stalling_mount.hang()
    try:
        for _ in range(40):  # many times what the rings hold
            puppet.do("storm", 500)
            time.sleep(0.03)
        wait_until(lambda: "block writer" in run.status()["stalled_workers"])
        assert run.status()["map_events"] == before["map_events"] + 20_000
        systemd.until("STATUS=Recording pid", "block writer")
        for _ in range(10):
            systemd.until("WATCHDOG=1")
    finally:
        stalling_mount.resume()
    wait_until(lambda: not run.status()["stalled_workers"])
    status = run.stop().status()
    assert (status["map_events"], avoidable_losses(status)) == (before["map_events"] + 20_000, 0)
    systemd.socket.close()
