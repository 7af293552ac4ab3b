"""Every kind of helper process is killed, stopped and made to throw."""

import shutil
import time

import psutil
import pytest

from harness import NO_PROBE, PIPES, Puppet, assert_refused, patched, perfmapctl, plugin, wait_until
from perfmapd.native.perf_map_watcher import FILE_CLOCK_LAG_NS

QUICK = (
    "replace('workers.process.STUCK_SECONDS', 0.5)",
    "replace('recorder.unwind.rule_server._WORKER_TIMEOUT_SECONDS', 2)",
    "replace('recorder.binaries.failures.MIN_RETRY_SECONDS', 0.2)",
)


def helper(run, module):
    def find():
        children = psutil.Process(run.process.pid).children()
        return [child for child in children if module in "".join(child.cmdline())]

    return wait_until(find)[0]


@pytest.fixture
def recorded(record, build):
    run = record(*NO_PROBE, "--", build("puppet.c"), prefix=patched(*QUICK), **PIPES).begun()
    return run, Puppet(run.process)


def test_a_query_worker_that_is_killed_is_replaced(recorded):
    run, puppet = recorded
    run.ask("ps")
    (worker := helper(run, "query_worker")).kill()
    wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
    assert puppet.pid in [row["pid"] for row in run.ask("ps")]
    assert run.status()["worker_failures"]["query worker"] == 1


def test_a_query_worker_that_is_stuck_costs_one_query(recorded):
    run, puppet = recorded
    run.ask("ps")
    (worker := helper(run, "query_worker")).suspend()
    assert_refused(perfmapctl(*run.where(), "ps"), 1, "stuck", "Ask again")
    assert not worker.is_running()
    assert puppet.pid in [row["pid"] for row in run.ask("ps")]
    assert run.status()["worker_failures"]["query worker"] == 1


def test_a_query_that_throws_is_logged_and_the_next_is_answered(record, puppet):
    garble = "lambda encode, job: encode(job._replace(user=1) if job.method == 'Maps' else job)"
    prefix = patched(f"wrap('service.query_messages.Job.encode', {garble})")
    run = record(*NO_PROBE, "--pid", puppet.pid, prefix=prefix).begun()
    assert_refused(perfmapctl(*run.where(), "maps", puppet.pid), 1, "TypeError", "log")
    assert puppet.pid in [row["pid"] for row in run.ask("ps")]
    assert run.status()["worker_failures"] == {"query worker": 1}
    assert "the query worker failed, by a fault in perfmapd" in run.log


def test_a_binary_is_unwound_again_after_the_elf_worker_has_timed_out(recorded, build):
    run, puppet = recorded
    puppet.do("burn", 100)
    run.ask("ps")
    helper(run, "elf_worker").suspend()

    def latest_is_complete():
        puppet.do("plugin", 200, 0, 0, 0, plugin(build, "alpha"), "alpha")
        samples = [sample for sample in run.ask("samples") if sample["symbol"] == "alpha"]
        return samples and not samples[-1]["truncated"]

    assert not latest_is_complete()
    wait_until(lambda: run.status()["worker_failures"].get("ELF worker"))
    wait_until(latest_is_complete)


@pytest.mark.parametrize("harm", [psutil.Process.kill, psutil.Process.suspend])
def test_a_file_helper_that_is_harmed_is_replaced(stalling_mount, recorded, build, harm):
    run, puppet = recorded
    for name in ("alpha", "gamma"):
        shutil.copy(plugin(build, name), stalling_mount.folder / name)
    # A file that is mapped as soon as it is written is trusted only while it stays mapped, and a
    # helper may take longer than that to start.
    time.sleep(2 * FILE_CLOCK_LAG_NS / 1e9)
    puppet.do("plugin", 100, 0, 0, 0, stalling_mount.point / "alpha", "alpha")
    wait_until(lambda: "alpha" in run.shares())
    harm(helper(run, "file_helper"))
    puppet.do("plugin", 100, 0, 0, 0, stalling_mount.point / "gamma", "gamma")
    wait_until(lambda: "gamma" in run.shares())
    assert run.status()["worker_failures"]["file helper"] == 1
