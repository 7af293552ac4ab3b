"""An ordinary user records where /proc is mounted with hidepid, which hides all but their own."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from harness import NOBODY, as_user, ask_directory, in_own_pid_namespace, require, require_root

pytestmark = pytest.mark.parametrize("hidepid", [1, 2])


@pytest.fixture
def run_hidden(wheel_bin, open_folder, hidepid):
    """Runs a script as nobody, and returns all that it prints."""
    require_root()
    paranoid = int(Path("/proc/sys/kernel/perf_event_paranoid").read_text())
    require(paranoid == 2, "needs kernel.perf_event_paranoid=2, the kernel's own default")
    os.chown(open_folder, NOBODY, NOBODY)
    environment = f"PATH={wheel_bin}:/usr/bin:/bin", f"HOME={open_folder}"

    def run(script):
        command = shlex.join(as_user(NOBODY, "env", *environment, "sh", "-ec", script))
        mount = f"mount -o remount,hidepid={hidepid} /proc"
        return in_own_pid_namespace(f"{mount}; {command} 2>&1; true", open_folder)

    return run


def test_a_child_that_proc_comes_to_hide_is_counted_and_the_run_goes_on(run_hidden, open_folder):
    # The exec of a file that cannot be read takes the events off, as that of a setuid one does.
    Path(shutil.copy(shutil.which("sleep"), open_folder / "unreadable")).chmod(0o711)
    said = run_hidden("perfmapd --state-dir state -- sh -c './unreadable 2; true'")
    assert "has gained privileges, and is no longer recorded" in said
    (status,) = ask_directory(open_folder / "state", "status")
    assert status["lost_by_cause"]["detached"] == 1


def test_a_process_that_proc_hides_is_refused_with_the_cure(run_hidden):
    said = run_hidden("perfmapd --state-dir state --pid 1 || true")
    assert "cannot sample pid 1: /proc hides it" in said
    assert "sudo" in said


def test_descendants_are_found_among_processes_that_proc_hides(run_hidden, open_folder):
    parent = "sh -c 'sleep 60 & touch forked; wait' >/dev/null 2>&1 &"
    until_forked = "until [ -e forked ]; do sleep 0.01; done"
    run_hidden(f"{parent} {until_forked}; perfmapd --state-dir state --duration 1s --pid $!")
    assert "sleep" in [row["comm"] for row in ask_directory(open_folder / "state", "ps")]
