"""Installed outside the checkout, for root and for an ordinary user."""

import os
import tempfile
from pathlib import Path

import pytest

from harness import (
    NOBODY,
    ROOT,
    assert_refused,
    avoidable_losses,
    output,
    require,
    require_program,
    require_root,
    rows_of,
    run,
)


def check_recording(commands, split, folder):
    places = ("--state-dir", "state", "--socket", "socket")
    output(commands / "perfmapd", *places, "--unmap-source", "bcc", "--", split, 0.3, cwd=folder)
    report = output(commands / "perfmapctl", *places[:2], "report", "--json", cwd=folder)
    assert rows_of(report)[0]["symbol"] == "sixty"
    assert "bcc" not in output(commands / "pip", "list").split()


def test_a_wheel_works_with_the_probe(wheel_bin, build, tmp_path):
    require_root()
    check_recording(wheel_bin, build("split.c"), tmp_path)


@pytest.mark.slow
def test_an_install_from_git_works_with_the_probe(install, build, tmp_path):
    require_root()
    require_program("git")
    require(run("git", "-C", ROOT, "rev-parse", "HEAD").returncode == 0, "needs a git checkout")
    check_recording(install("git", f"git+{ROOT.as_uri()}"), build("split.c"), tmp_path)


def test_doctor_finds_the_probe(wheel_bin):
    require_root()
    findings = {
        row["check"]: row for row in rows_of(output(wheel_bin / "perfmapctl", "doctor", "--json"))
    }
    assert findings["unmap_probe"]["ok"]
    assert findings["perf_events"]["ok"]


@pytest.fixture
def as_nobody(wheel_bin, public):
    """Runs a command as an ordinary user, with a home and the wheel's commands."""
    require_root()
    paranoid = int(Path("/proc/sys/kernel/perf_event_paranoid").read_text())
    require(paranoid == 2, "needs kernel.perf_event_paranoid=2, the kernel's own default")
    os.chown(home := tempfile.mkdtemp(dir=public), NOBODY, NOBODY)
    environment = {"PATH": f"{wheel_bin}:/usr/bin:/bin", "HOME": home}
    return lambda *command: run(
        *command, user=NOBODY, group=NOBODY, extra_groups=[], env=environment, cwd=home
    )


def test_an_ordinary_user_records_their_command_and_is_told_what_is_reduced(as_nobody, build):
    done = as_nobody("perfmapd", "--", build("split.c"), 0.3)
    assert done.returncode == 0, done.stderr
    for phrase in ("time in the kernel is not sampled", "no unmap probe", "inferred", " sixty\n"):
        assert phrase in done.stderr
    (status,) = rows_of(as_nobody("perfmapctl", "status", "--json").stdout)
    assert (status["unmap_source"], status["samples_kernel"]) == ("procfs", False)
    assert status["complete_stacks"] > 0.9 * status["samples"]


def test_a_recording_may_lie_in_a_folder_that_cannot_be_listed(as_nobody, build, open_folder):
    (state := open_folder / "state").mkdir()
    os.chown(state, NOBODY, NOBODY)
    open_folder.chmod(0o711)
    done = as_nobody("perfmapd", "--state-dir", state, "--", build("split.c"), 1)
    assert " sixty\n" in done.stderr
    (status,) = rows_of(as_nobody("perfmapctl", "--state-dir", state, "status", "--json").stdout)
    assert (status["gaps"], avoidable_losses(status)) == ([], 0)
    assert "Permission denied" not in done.stderr


def test_an_ordinary_user_attaches_to_their_own_process(as_nobody, build):
    done = as_nobody(
        "sh", "-c", f"{build('split.c')} 60 & perfmapd --duration 0.5 --pid $!; kill $!"
    )
    assert " sixty\n" in done.stderr


def test_an_ordinary_user_gets_objects_with_no_physical_addresses(as_nobody, build):
    done = as_nobody("perfmapd", "--data", "--", build("faults.c"), 2, 0.1, 10_000)
    assert "physical addresses are not recorded" in done.stderr
    hottest = rows_of(as_nobody("perfmapctl", "shared", "--json").stdout)[0]
    assert (hottest["kind"], len(hottest["touched_by"])) == ("anon", 2)
    done = as_nobody("perfmapctl", "pages", "--json")
    assert {row["physical"] for row in rows_of(done.stdout)} == {None}
    assert "not recorded" in done.stderr
    assert_refused(
        as_nobody("perfmapctl", "pages", "--physical", "1000"), 1, "not recorded", "sudo"
    )


def test_an_ordinary_user_is_refused_what_is_not_theirs(as_nobody, puppet):
    assert_refused(as_nobody("perfmapd", "--pid", puppet.pid), 1, "belongs to user root", "sudo")
    assert_refused(
        as_nobody("perfmapd", "--state-dir", "s", "--socket", "k"), 1, "whole machine", "sudo"
    )
    assert_refused(as_nobody("perfmapd"), 1, "whole machine", "sudo")
    assert_refused(as_nobody("perfmapd", "--unmap-source", "bcc", "--", "true"), 1, "CAP_BPF")
    assert_refused(as_nobody("perfmapd", "--user", "root", "--", "true"), 1, "sudo")
    assert_refused(as_nobody("perfmapd", "--state-dir", "/usr/x", "--", "true"), 1, "--state-dir")


def test_with_no_locked_memory_the_rings_shrink_or_the_cure_is_named(as_nobody, build):
    limited = ("prlimit", "--memlock=0", "perfmapd")
    done = as_nobody(*limited, "--", build("split.c"), 0.3)
    assert done.returncode == 0, done.stderr
    assert "small rings" in done.stderr
    assert " sixty\n" in done.stderr
    assert_refused(
        as_nobody(*limited, "--ring-size", "4M", "--", "true"), 1, "locked memory", "ulimit -l"
    )


def test_doctor_gives_a_fix_for_each_lack(as_nobody):
    findings = rows_of(as_nobody("perfmapctl", "doctor", "--json").stdout)
    lacks = {row["check"]: row["fix"] for row in findings if not row["ok"]}
    assert {"kernel_samples", "whole_machine", "unmap_probe", "other_users"} <= lacks.keys()
    assert all(lacks.values())
