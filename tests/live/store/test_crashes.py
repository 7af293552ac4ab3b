"""A recorder that is killed, or whose machine loses power, has stored all but its last moments."""

import fcntl
import os
import random
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from harness import (
    BIN,
    NO_PROBE,
    SHORT_SEGMENTS,
    SHORTEN_SEGMENTS,
    now,
    output,
    patched,
    perfmapctl,
    require_program,
    require_root,
    rows_of,
    wait_until,
)

SECOND = 10**9
FUNCTIONS = {"sixty", "thirty", "ten"}
SHUT_DOWN, WITHOUT_FLUSHING = 0x8004587D, 2  # FS_IOC_SHUTDOWN


@pytest.fixture
def busy(build, spawn):
    """It is always running, so a stretch with no sample of it is one that was lost."""
    return spawn(build("split.c"), 1000)


def named_times(state):
    done = perfmapctl("--state-dir", state, "samples", "--json")
    assert done.returncode == 0, done.stderr
    return [row["time_ns"] for row in rows_of(done.stdout) if row["symbol"] in FUNCTIONS]


def check_run(state, earlier, begun_ns, ended_ns):
    """Returns every named sample's time, and how long before the end the last of them is."""
    times = named_times(state)
    assert times[: len(earlier)] == earlier
    new = [begun_ns, *times[len(earlier) :]]
    assert ended_ns - new[-1] < 2 * SECOND
    assert all(later - sooner < SECOND for sooner, later in pairwise(new))
    return times, (ended_ns - new[-1]) / SECOND


def test_fifty_kills_at_random_moments_lose_nothing_older_than_two_seconds(record, busy):
    def kill_ten_times(seed):
        dice, losses = random.Random(seed), []
        prefix = SHORT_SEGMENTS if seed % 2 else (BIN / "perfmapd",)
        options = ("--pid", busy.pid, *(NO_PROBE if seed else ()))
        first = record(*options).begun()
        state, times = first.stop().state, named_times(first.state)
        for _ in range(10):
            run, begun_ns = record(*options, prefix=prefix, state=state), None
            deadline = time.monotonic() + dice.uniform(0, 5)
            while time.monotonic() < deadline:
                begun_ns = begun_ns or (run.socket.exists() and time.monotonic_ns())
                time.sleep(0.005)
            assert run.process.poll() is None, run.log
            killed_ns = run.kill()
            times, loss = check_run(state, times, begun_ns or killed_ns, killed_ns)
            losses.append(loss)
        last = record(*options, state=state).begun().stop()
        assert last.status()["samples"] == len(last.ask("samples"))
        causes = [gap["cause"] for gap in last.status()["gaps"]]
        assert (causes[0], set(causes[1:])) == ("stopped", {"crashed"})
        return losses

    with ThreadPoolExecutor(5) as pool:
        losses = sorted(loss for lane in pool.map(kill_ten_times, range(5)) for loss in lane)
    print(f"lost at a kill: median {losses[25]:.2f} s, most {losses[-1]:.2f} s")


def test_a_power_cut_loses_nothing_older_than_two_seconds(mounted, record, busy, tmp_path):
    require_root()
    require_program("mkfs.ext4")
    output("mkfs.ext4", "-q", image := tmp_path / "disk", "128M")
    # Left to itself, the file system would write nothing for a minute.
    disk = mounted("ext4", "-o", "loop,commit=60", source=image)
    dice, times, losses = random.Random(1), [], []
    for turn in range(int(os.environ.get("PERFMAPD_POWER_CUTS", 4))):
        prefix = SHORT_SEGMENTS if turn % 2 else (BIN / "perfmapd",)
        run = record(*NO_PROBE, "--pid", busy.pid, prefix=prefix, state=disk / "state").begun()
        begun_ns = time.monotonic_ns()
        time.sleep(dice.uniform(2.5, 3.5))
        fd, cut_ns = os.open(disk, os.O_RDONLY), time.monotonic_ns()
        fcntl.ioctl(fd, SHUT_DOWN, struct.pack("I", WITHOUT_FLUSHING))
        os.close(fd)
        run.kill()
        output("umount", disk)
        # Some other mount namespace may still have the dead file system, and so its loop device.
        output("cp", "--sparse=always", image, image := tmp_path / f"disk{turn}")
        output("mount", "-o", "loop,commit=60", image, disk)
        times, loss = check_run(run.state, times, begun_ns, cut_ns)
        losses.append(loss)
    print(
        f"lost at a power cut: median {sorted(losses)[turn // 2]:.2f} s, most {max(losses):.2f} s"
    )


def test_a_jit_name_that_may_have_been_replaced_just_before_a_kill_is_not_given(record, runtime):
    run = record("--pid", runtime.pid).begun()
    at = runtime.do("announce(put(memory()), 'old')")
    time.sleep(0.1)
    earlier = now()
    time.sleep(0.6)
    assert runtime.name(run, at)["symbol"] == "old"
    run.kill()
    assert [runtime.name(run, at, *when)["symbol"] for when in (("--at", earlier), ())] == [
        "old",
        None,
    ]


def test_a_restart_shows_the_gap(record, busy):
    first = record(*NO_PROBE, "--pid", busy.pid).begun()
    time.sleep(1.2)
    first.kill()
    killed = time.time_ns()
    second = record(*NO_PROBE, "--pid", busy.pid, state=first.state).begun()
    (gap,) = second.status()["gaps"]
    assert (
        killed - 2 * SECOND < gap["since_wall_ns"] < killed < gap["until_wall_ns"] < time.time_ns()
    )
    assert ": crashed" in perfmapctl(*second.where(), "status").stdout
    assert "there is a gap" in perfmapctl(*second.where(), "report").stderr
    assert "gap" not in perfmapctl(*second.where(), "report", "--since", "-1ms").stderr


@pytest.mark.parametrize(
    ("stall", "note"),
    [
        (["before('recorder.recorder.Recorder.run', hang)"], "no maps to name them by"),
        (
            [SHORTEN_SEGMENTS, "before('recorder.binaries.capture.BinaryCapture.wait', hang)"],
            "have no names",
        ),
    ],
    ids=["the tracker is behind", "between two segments"],
)
def test_samples_outlive_a_kill_when(record, busy, stall, note):
    run = record(*NO_PROBE, "--pid", busy.pid, prefix=patched(*stall)).begun()
    time.sleep(3.6)
    killed_ns = run.kill()
    done = perfmapctl(*run.where(), "samples", "--json")
    assert killed_ns - rows_of(done.stdout)[-1]["time_ns"] < 2 * SECOND
    assert note in done.stderr
    assert run.status()["samples"] == len(rows_of(done.stdout))


def test_the_count_of_samples_is_right_after_a_kill_as_a_segment_is_made(record, busy):
    prefix = patched(
        SHORTEN_SEGMENTS,
        "def stall(make, *a): made = make(*a); time.sleep(99 * (made.number > 1)); return made",
        "wrap('store.writer.StoreWriter.new_segment', stall)",
    )
    run = record(*NO_PROBE, "--pid", busy.pid, prefix=prefix).begun()
    time.sleep(2.6)
    run.kill()
    assert run.status()["samples"] == len(run.ask("samples")) > 50


def test_an_index_that_the_next_run_could_not_open_gives_its_names_once_it_can_be(record, busy):
    first = record(*NO_PROBE, "--pid", busy.pid).begun()
    wait_until(lambda: named_times(first.state))
    first.kill()
    times, index = named_times(first.state), first.state / "segments/00000001/index.db"
    aside = index.rename(index.with_name("aside"))
    record(*NO_PROBE, "--", "true", state=first.state).wait()
    aside.rename(index)
    assert named_times(first.state) == times
