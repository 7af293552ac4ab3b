"""Short processes and threads get the share of CPU time that the kernel counts for them."""

import subprocess
from collections import Counter

import pytest

from harness import (
    NO_PROBE,
    NOBODY,
    PIPES,
    as_user,
    perfmapctl,
    require_program,
    require_root,
)

MAKEFILE = """
.PHONY: all
all: $(foreach n,$(shell seq 60),$(n).o)
%.o:
\t$(TIMED) cp /usr/include/stdlib.h $*.h
\t$(TIMED) $(CC1) -quiet -imultiarch $(MULTIARCH) -O2 -include $*.h main.c -o $*.s
\t$(TIMED) as $*.s -o $@
\t$(TIMED) size $@
"""
SCRIPT = """
for i in $(seq 300); do $0 expr $i + 1; $0 date; $0 sed -n 1p /etc/passwd; done
$0 awk 'BEGIN { for (i = 0; i < 10000000; i++) sum += i }'
"""


def periods_by_comm(recorder):
    periods = Counter()
    for sample in recorder.ask("samples"):
        periods[sample["comm"]] += sample["period"]
    return periods


def assert_long_thread_has_its_share(recorder, times):
    long_seconds, short_seconds = map(float, times.split())
    share = recorder.ask("report", "--by", "thread")[0]["self_share"]
    true_share = long_seconds / (long_seconds + short_seconds)
    print(f"{share=} {true_share=}")
    assert share == pytest.approx(true_share, abs=0.05)


@pytest.mark.parametrize("kind", ["processes", "threads"])
def test_tasks_shorter_than_a_period_are_sampled_fairly(record, build, kind):
    require_root()
    recorder = record("--", build("burn.c"), kind, 3000, 600, **PIPES)
    times = recorder.process.stdout.read()
    assert recorder.wait().status()["frequency"] == 999
    assert recorder.shares("--comm", "short").get("short_work", 0) > 0.3
    assert_long_thread_has_its_share(recorder, times)


def test_only_the_targets_and_their_children_are_sampled(record, build, spawn):
    require_root()
    spawn(build("split.c"), 30)
    shell = spawn("sh", "-c", 'read go; "$0" processes 300 600', build("burn.c"), **PIPES)
    recorder = record("--pid", shell.pid).begun()
    shell.communicate("\n")
    assert {"burn", "short"} <= periods_by_comm(recorder.wait()).keys() <= {"sh", "burn", "short"}


@pytest.mark.parametrize("kind", ["processes", "threads", "kernel"])
def test_an_ordinary_user_is_shown_the_time_that_was_not_sampled(
    record, build, wheel_bin, open_folder, kind
):
    open_folder.chmod(0o777)
    arguments = *NO_PROBE, "--", build("burn.c"), kind, 2000, 500
    prefix = as_user(NOBODY, wheel_bin / "perfmapd")
    recorder = record(*arguments, folder=open_folder, prefix=prefix, cwd="/", **PIPES)
    times = recorder.process.stdout.read()
    rows = recorder.wait().ask("report")
    (unsampled,) = (row for row in rows if row["path"] == "[unsampled]")
    assert unsampled["self_share"] > 0.2
    assert_long_thread_has_its_share(recorder, times)
    assert "[unsampled]" in perfmapctl(*recorder.where(), "report").stdout


@pytest.mark.parametrize("job", ["build", "script"])
@pytest.mark.slow
def test_each_program_of_a_job_gets_its_measured_share(record, build, tmp_path, job):
    require_root()
    require_program("make")
    command = "sh", "-c", SCRIPT, build("timed.c")
    if job == "build":
        (tmp_path / "Makefile").write_text(MAKEFILE)
        (tmp_path / "main.c").write_text("int main(void) { return abs(rand()); }")
        tools = "CC1=$(shell cc -print-prog-name=cc1)", "MULTIARCH=$(shell cc -print-multiarch)"
        command = "make", "-j4", f"TIMED={build('timed.c')}", *tools
    recorder = record("--", *command, cwd=tmp_path, stdout=subprocess.DEVNULL).wait()
    measured = Counter()
    for name, seconds in map(str.split, (tmp_path / "times").read_text().splitlines()):
        measured[name] += float(seconds)
    sampled = Counter(
        {name: n for name, n in periods_by_comm(recorder).items() if name in measured}
    )
    shares = {
        name: (sampled[name] / sampled.total(), measured[name] / measured.total())
        for name in measured
    }
    print(job, shares)
    assert all(ours == pytest.approx(true, abs=0.06) for ours, true in shares.values()), shares
