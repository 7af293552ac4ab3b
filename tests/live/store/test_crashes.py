"""A recorder that is killed, or whose machine loses power, keeps what it had stored.

`bench crashes` measures how recent that is.
"""

import fcntl
import os
import random
import struct
import time
from concurrent.futures import ThreadPoolExecutor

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

FUNCTIONS = {"sixty", "thirty", "ten"}
SHUT_DOWN, WITHOUT_FLUSHING = 0x8004587D, 2  # FS_IOC_SHUTDOWN


@pytest.fixture
def busy(build, spawn):
    """A process that is always running, so a stretch with no sample of it was lost."""
    return spawn(build("split.c"), 1000)


def named_times(state):
    done = perfmapctl("--state-dir", state, "samples", "--json")
    assert done.returncode == 0, done.stderr
    return [row["time_ns"] for row in rows_of(done.stdout) if row["symbol"] in FUNCTIONS]


def wait_for_more(state, earlier):
    """Returns the named samples once a recorder, unasked, has stored some beyond the earlier."""

    def more():
        time.sleep(0.5)  # each query costs as much CPU, and five threads ask
        return len(times := named_times(state)) > len(earlier) and times

    return wait_until(more)


def assert_kept(state, earlier):
    """Returns the named samples, which must begin with all of the earlier ones."""
    times = named_times(state)
    assert times[: len(earlier)] == earlier
    return times


@pytest.mark.slow
def test_fifty_kills_at_random_moments_lose_nothing_that_had_been_stored(record, busy):
    def kill_ten_times(seed):
        dice = random.Random(seed)
        prefix = SHORT_SEGMENTS if seed % 2 else (BIN / "perfmapd",)
        options = ("--pid", busy.pid, *(NO_PROBE if seed else ()))
        first = record(*options).begun()
        state, times = first.stop().state, named_times(first.state)
        for turn in range(10):
            run = record(*options, prefix=prefix, state=state)
            if turn % 2:  # the rest may be killed as they start
                times = wait_for_more(run.begun().state, times)
            time.sleep(dice.uniform(0, 2))
            assert run.process.poll() is None, run.log
            run.kill()
            times = assert_kept(state, times)
        last = record(*options, state=state).begun().stop()
        assert last.status()["samples"] == len(last.ask("samples"))
        causes = [gap["cause"] for gap in last.status()["gaps"]]
        assert (causes[0], set(causes[1:])) == ("stopped", {"crashed"})

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(kill_ten_times, range(5)))


def test_a_power_cut_loses_nothing_that_was_stored_before_a_sync(mounted, record, busy, tmp_path):
    require_root()
    require_program("mkfs.ext4")
    output("mkfs.ext4", "-q", image := tmp_path / "disk", "128M")
    # Left to itself, the file system would write nothing for a minute.
    disk = mounted("ext4", "-o", "loop,commit=60", source=image)
    (syncs := tmp_path / "syncs").touch()
    count_syncs = (
        f"def counted(sync, *a): sync(*a); print(file=open('{syncs}', 'a'), flush=True)",
        "wrap('store.syncer.Syncer.sync', counted)",
    )
    times = []
    for turn in range(4):
        prefix = patched(*count_syncs, SHORTEN_SEGMENTS if turn % 2 else "")
        run = record(*NO_PROBE, "--pid", busy.pid, prefix=prefix, state=disk / "state").begun()
        times = wait_for_more(run.state, times)
        before = syncs.stat().st_size  # the next to end may have begun already
        wait_until(lambda before=before: syncs.stat().st_size >= before + 2)
        fd = os.open(disk, os.O_RDONLY)
        fcntl.ioctl(fd, SHUT_DOWN, struct.pack("I", WITHOUT_FLUSHING))
        os.close(fd)
        run.kill()
        output("umount", disk)
        # Some other mount namespace may still have the dead file system, and so its loop device.
        output("cp", "--sparse=always", image, image := tmp_path / f"disk{turn}")
        output("mount", "-o", "loop,commit=60", image, disk)
        times = assert_kept(run.state, times)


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
    wait_for_more(first.state, [])
    stored = first.ask("samples")[-1]["wall_ns"]
    first.kill()
    killed = time.time_ns()
    second = record(*NO_PROBE, "--pid", busy.pid, state=first.state).begun()
    (gap,) = second.status()["gaps"]
    assert stored <= gap["since_wall_ns"] < killed < gap["until_wall_ns"] < time.time_ns()
    assert ": crashed" in perfmapctl(*second.where(), "status").stdout
    assert "there is a gap" in perfmapctl(*second.where(), "report").stderr
    assert "gap" not in perfmapctl(*second.where(), "report", "--since", "-1ms").stderr


@pytest.mark.parametrize(
    ("stall", "note"),
    [
        (["before('recorder.recorder.Recorder.run', hang)"], "no maps to name them by"),
        (
            [
                SHORTEN_SEGMENTS,
                "replace('recorder.naming.Naming.discover_runtimes', lambda _: None)",
                "before('recorder.binaries.capture.BinaryCapture.wait', hang)",
            ],
            "have no names",
        ),
    ],
    ids=["the tracker is behind", "between two segments"],
)
def test_samples_that_are_not_yet_indexed_outlive_a_kill(record, busy, stall, note):
    run = record(*NO_PROBE, "--pid", busy.pid, prefix=patched(*stall)).begun()

    def stored_bytes():
        return sum(path.stat().st_size for path in run.state.glob("segments/*/samples"))

    time.sleep(2.5)  # a short segment has ended, and the lag is enough for a note
    stalled_ns = time.monotonic_ns()
    for _ in range(2):  # the first block may have been finished earlier
        before = stored_bytes()
        wait_until(lambda before=before: stored_bytes() > before)
    run.kill()
    done = perfmapctl(*run.where(), "samples", "--json")
    assert rows_of(done.stdout)[-1]["time_ns"] > stalled_ns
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
    wait_until((run.state / "segments/00000002").exists)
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
