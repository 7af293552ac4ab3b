"""A recording stays within its limits and its disk, and what is left of it is whole."""

import os
import time
from contextlib import suppress
from functools import partial

import pytest

from harness import (
    NO_PROBE,
    PIPES,
    SHORT_SEGMENTS,
    Puppet,
    assert_refused,
    avoidable_losses,
    disk_usage,
    kernel_map,
    now,
    our_map,
    output,
    perfmapctl,
    perfmapd,
    require_root,
    rows_of,
    wait_until,
)

MB = 1 << 20


def padded(program, path, size):
    """Makes a binary like no other, by adding random bytes to a program."""
    path.write_bytes(program.read_bytes() + os.urandom(size))
    path.chmod(0o755)
    return path


def first_segment(run):
    return min(int(name) for name in os.listdir(run.state / "segments") if name.isdecimal())


def sizes_of_binaries(run):
    return {path.stat().st_size for path in run.state.glob("binaries/*/*")}


def test_max_size_drops_the_oldest_segment_with_its_binaries(record, build, tmp_path):
    require_root()
    run = record("--max-size", "16M", "--freq", 2000, "--", build("puppet.c"), **PIPES).begun()
    puppet, plugin = Puppet(run.process), build("plugin.c", "-shared", "-fPIC", "-DNAME=passing")
    # Well before they are mapped: see "within 12 ms" in docs/names.md.
    libraries = [padded(plugin, tmp_path / f"{n}.so", MB // 2 + n) for n in range(40)]
    start, peak = now(), 0
    for library in libraries:
        puppet.do("plugin", 30, 0, 0, 0, library, "passing")
        # A backlog of copies would fill the binaries' half of max_size at once.
        wait_until(partial(run.has_copy_of, library))
        puppet.do("storm", 3000)
        puppet.do("burn", 20)
        wait_until(lambda: not run.status()["lag_ns"])
        peak = max(peak, disk_usage(run.state))
    truth = kernel_map(puppet.pid)
    assert our_map(run.ask("maps", puppet.pid)) == truth
    puppet.quit()
    status, samples = run.wait().status(), run.ask("samples")
    assert 8 * MB < peak <= 16 * MB
    throttled = status["lost_by_cause"]["throttled"]  # after a CPU has idled through a slow copy
    assert avoidable_losses(status) <= throttled
    assert status["gaps"] == []
    assert 0 < status["expired_samples"] == status["samples"] - len(samples)
    assert libraries[0].stat().st_size not in sizes_of_binaries(run)
    in_plugins = [row for row in samples if (row["path"] or "").startswith(str(tmp_path))]
    assert in_plugins
    assert sum(row["symbol"] == "passing" for row in in_plugins) > 0.98 * len(in_plugins)
    assert run.shares()["burn"] > 0.05  # whose binary was captured in a segment that has gone
    assert "has expired" in perfmapctl(*run.where(), "report").stderr
    assert_refused(perfmapctl(*run.where(), "maps", puppet.pid, "--at", start), 1, "retention")
    assert "oldest data is being dropped" in run.log


def test_max_age_drops_old_segments_and_those_of_earlier_runs(record, build, puppet, tmp_path):
    split = padded(build("split.c"), tmp_path / "split", 12345)
    first = record(*NO_PROBE, "--", split, 0.2).wait()
    assert split.stat().st_size in sizes_of_binaries(first)
    run = record(*NO_PROBE, "--max-age", "2s", "--pid", puppet.pid, state=first.state).begun()
    for _ in range(10):
        puppet.do("burn", 100)
        time.sleep(0.5)
    wait_until(lambda: time.time_ns() - run.status()["started_wall_ns"] < 3.5e9)
    assert run.status()["started_wall_ns"] < time.time_ns() - 2e9
    shares = run.stop().shares()
    assert ("sixty" in shares, shares["burn"] > 0.8) == (False, True)
    assert split.stat().st_size not in sizes_of_binaries(run)


def test_a_binary_that_an_earlier_run_needs_is_kept(record, build, tmp_path):
    split = padded(build("split.c"), tmp_path / "split", 12345)
    first = record(*NO_PROBE, "--", padded(split, tmp_path / "big", 5 * MB), 0.1).wait()
    record(*NO_PROBE, "--", split, 0.2, state=first.state).wait()
    split.unlink()
    limit = f"{disk_usage(first.state) // 1024}K"
    last = record(*NO_PROBE, "--max-size", limit, "--", "true", state=first.state).wait()
    assert first_segment(last) == 2
    assert last.shares()["sixty"] > 0.4


def test_a_binary_too_large_for_the_limit_costs_its_names_and_no_history(record, build, tmp_path):
    first = record(*NO_PROBE, "--", build("split.c"), 0.2).wait()
    huge = padded(build("split.c"), tmp_path / "huge", 20 * MB)
    run = record(*NO_PROBE, "--max-size", "24M", "--", huge, 0.2, state=first.state).wait()
    assert "max_size" in run.log
    assert (run.status()["unsecured_binaries"], first_segment(run)) == (1, 1)
    notes = perfmapctl(*run.where(), "report").stderr
    assert f"is in {huge}, and has no names, since the file was not captured" in notes
    assert "their half of max_size" in notes


def is_sifted(run, gone):
    """Tells whether the dead JIT names have expired.

    Some dead names may stay: a symbol table of under 64 KiB is not worth sifting again.
    """
    names = run.stored_names()
    return gone not in names and names.count("old") < 1500


def test_jit_names_last_as_long_as_a_remaining_sample_can_need_them(record, runtime, build):
    library = build("image.c", "-fPIC", "-shared", "-DNAME=alpha")
    run = record("--max-age", "1s", "--pid", runtime.pid, prefix=SHORT_SEGMENTS).begun()
    lasting = runtime.do("announce(put(memory()), 'lasting')")
    assert runtime.name(run, lasting)["symbol"] == "lasting"
    image = runtime.do(f"lay_out('{library}') + value_of('alpha', '{library}')")
    child = runtime.do("in_child(lambda: (announce(memory(), 'of a child'), rest()))")
    wait_until(lambda: "of a child" in run.stored_names())
    left = runtime.do("announce(put(memory()), 'moved')")
    runtime.do("rest()")
    moved = runtime.do(f"move({left})")
    runtime.do(f"rest() or announce(put(memory(at={left})), 'newcomer')")
    reused = runtime.do("put(memory())")
    runtime.do(f"write_map(line({reused}, 'old') * 3000) or rest()")
    wait_until(lambda: run.stored_names().count("old") == 3000)
    runtime.do(f"announce({reused}, 'new')")
    gone = runtime.do("announce(memory(), 'unmapped')")
    wait_until(lambda: "unmapped" in run.stored_names())
    runtime.do(f"rest() or unmap({gone})")
    addresses = (lasting, image, moved, left, reused)
    names = ["lasting", "alpha", "moved", "newcomer", "new"]
    assert [runtime.name(run, at)["symbol"] for at in addresses] == names
    wait_until(lambda: is_sifted(run, "of a child"))
    runtime.do(f"write_map(line({reused}, 'old') * 3000) or rest() or announce({reused}, 'new')")
    wait_until(lambda: is_sifted(run, "unmapped"))
    assert [runtime.name(run, at)["symbol"] for at in addresses] == names
    os.unlink(f"/tmp/perf-{child}.map")


def fill(disk):
    with suppress(OSError), open(disk / "filler", "ab", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))


def test_a_full_disk_pauses_says_so_counts_the_loss_and_resumes(mounted, record, build, tmp_path):
    require_root()
    disk = mounted("tmpfs", "-o", "size=24M")
    run = record("--freq", 999, "--", build("puppet.c"), state=disk / "state", **PIPES).begun()
    puppet = Puppet(run.process)
    puppet.do("burn", 200)
    assert run.shares()["burn"] > 0.5
    fill(disk)
    wait_until(lambda: puppet.do("storm", 100) or run.status()["paused"])
    assert "storing is paused" in run.log
    assert "paused" in perfmapctl(*run.where(), "status").stdout

    before = run.status()["lost"]
    puppet.do("child", 500)
    newcomer = padded(build("puppet.c"), tmp_path / "newcomer", 999)
    puppet.do("exec", 0, 0, 0, 0, newcomer)
    puppet.do("mmap", 0, 4096, 1, 0)
    done = perfmapctl(*run.where(), "report")
    assert (" burn\n" in done.stdout, "storing is paused" in done.stderr) == (True, True)
    assert run.status()["lost"] - before > 450
    wait_until(lambda: rows_of(output(*run.offline("status")))[0]["lost"] - before > 450)

    (disk / "filler").unlink()
    wait_until(lambda: not run.status()["paused"])
    resumed = now()
    puppet.do("burn", 200)
    maps = run.ask("maps", puppet.pid)
    assert (our_map(maps), maps[0]["exact"]) == (kernel_map(puppet.pid), True)
    puppet.quit()
    assert run.wait().shares("--since", resumed)["burn"] > 0.8
    assert "burn_in_child" not in run.shares()
    status = run.status()
    assert avoidable_losses(status) == status["lost_by_cause"]["unstored"]
    assert status["samples"] == len(run.ask("samples"))
    assert {gap["cause"] for gap in status["gaps"]} == {"paused"}
    assert "storing has resumed" in run.log


def test_jit_names_given_while_the_disk_is_full_are_there_afterwards(mounted, record, runtime):
    disk = mounted("tmpfs", "-o", "size=64M")
    run = record("--pid", runtime.pid, state=disk / "state").begun()
    at = runtime.do("announce(put(memory()), 'before')")
    assert runtime.name(run, at)["symbol"] == "before"
    fill(disk)
    runtime.do(f"announce({at}, 'during')")
    wait_until(lambda: run.status()["paused"])
    (disk / "filler").unlink()
    wait_until(lambda: not run.status()["paused"])
    assert runtime.name(run, at)["symbol"] == "during"


def test_a_recorder_stops_and_starts_on_a_full_disk(mounted, record, puppet):
    require_root()
    disk = mounted("tmpfs", "-o", "size=24M")
    options = (*NO_PROBE, "--freq", 999, "--pid", puppet.pid)
    first = record(*options, state=disk / "state").begun()
    puppet.do("burn", 200)
    assert first.shares()["burn"] > 0.5
    fill(disk)
    wait_until(lambda: puppet.do("burn", 20) or first.status()["paused"])
    puppet.do("burn", 200)
    lost = first.stop().status()["lost"]
    assert lost > 150
    fill(disk)
    assert first.shares()["burn"] > 0.5
    second = record(*options, state=first.state).begun()
    puppet.do("burn", 200)
    assert second.status()["paused"]
    (disk / "filler").unlink()
    wait_until(lambda: not second.status()["paused"])
    puppet.do("child", 200)
    assert second.stop().status()["lost"] > lost + 150
    assert second.shares()["burn_in_child"] > 0.3


def test_a_new_recording_on_a_full_disk_is_refused(mounted):
    require_root()
    fill(disk := mounted("tmpfs", "-o", "size=1M"))
    assert_refused(perfmapd("--state-dir", disk / "state", "--", "true"), 1, "Free some space")


@pytest.mark.slow
def test_a_storm_that_outruns_the_tracker_stays_within_the_limit(record, build):
    require_root()
    run = record("--max-size", "16M", "--", build("puppet.c"), **PIPES).begun()
    puppet = Puppet(run.process)
    print("storm", 600_000, file=run.process.stdin, flush=True)
    peak, deadline = 0, time.monotonic() + 6
    while time.monotonic() < deadline:
        peak = max(peak, disk_usage(run.state))
    run.process.stdout.readline()
    wait_until(lambda: not run.status()["paused"] and not run.status()["lag_ns"], seconds=90)
    puppet.do("burn", 200)
    assert peak <= 16 * MB
    assert run.shares("--since", "-1s")["burn"] > 0
