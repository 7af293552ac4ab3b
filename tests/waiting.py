"""Plays the scenes of programs/waiter.c, and says what must be found, here and in guests."""

import time
from collections import Counter

import psutil

from makers import symbols

FLAGS = ("-fomit-frame-pointer", "-w")
# For each scene: the state of most of its waiting, and the function of whoever ends that.
SCENES = {
    "sleep": ("sleeping", None),
    "naps": ("sleeping", None),
    "lock": ("sleeping", "give_lock"),
    "pipe": ("sleeping", "write_pipe"),
    "disk": ("disk", None),
}


class Waiter:
    """A waiter that has yet to begin."""

    def __init__(self, process):
        self.process, self.pid = process, int(process.stdout.readline())
        self.off, self.lives = Counter(), {}
        self.stolen_seconds = 0  # by a hypervisor, from any CPU

    def begin(self):
        print(file=self.process.stdin, flush=True)

    def play(self):
        stolen_before = psutil.cpu_times().steal
        self.begin()
        while (words := self.process.stdout.readline().split()) != ["done"]:
            if words[0] == "off":
                self.off[words[1]] += int(words[3])
            elif words[0] == "life":
                self.lives[int(words[1])] = int(words[2])
        self.stolen_seconds = psutil.cpu_times().steal - stolen_before
        return self


def seconds_by(rows, field):
    seconds = Counter()
    for row in rows:
        seconds[row[field]] += row["total_seconds"]
    return seconds


def assert_times_by_function(waiter, report, slack_seconds=0):
    seconds = seconds_by(report, "symbol")
    assert waiter.off
    for function, off_ns in waiter.off.items():
        # The program's own clocks count it as off the CPU while the hypervisor has that CPU.
        least = off_ns / 1e9 * 0.9 - waiter.stolen_seconds - slack_seconds
        most = off_ns / 1e9 * 1.1 + slack_seconds
        assert least <= seconds[function] <= most, (function, seconds, off_ns)


def assert_lives_add_up(waiter, by_thread, tolerance=0.02):
    seconds = seconds_by(by_thread, "tid")
    assert waiter.lives
    for tid, life_ns in waiter.lives.items():
        # No clock ticks for a running thread while the hypervisor has its CPU.
        least = life_ns / 1e9 * (1 - tolerance) - waiter.stolen_seconds
        assert least <= seconds[tid] <= life_ns / 1e9 * (1 + tolerance), (seconds[tid], life_ns)


def assert_state_and_waker(waiter, samples, state, waker):
    own = [row for row in samples if waiter.off.keys() & set(symbols(row["stack"]))]
    by_state = Counter()
    for row in own:
        by_state[row["state"]] += row["period"]
    assert by_state.most_common(1)[0][0] == state
    assert all(row["stack"][0]["kind"] == "kernel" and row["truncated"] is False for row in own)
    assert not any("bpf" in name for row in own for name in symbols(row["stack"]) if name)
    timed = [row for row in own if row["state"] == state and not row["estimated"]]
    long = [row for row in timed if row["period"] > 5e6]
    ended_sleeps = [row for row in long if state == "sleeping" and not row["goes_on"]]
    for row in ended_sleeps:
        if waker:
            assert waker in symbols(row["waker"]["stack"])
            assert row["waker"]["tid"] in waiter.lives.keys() - {row["tid"]}
        else:
            assert (row["ended_by"], row["waker"]) == ("interrupt", None)
    assert long or not waker


def assert_deadlock(waits):
    for comm, function in (("one_way", "take_other_lock"), ("other_way", "take_lock")):
        (row,) = [row for row in waits if row["comm"] == comm and row["goes_on"]]
        assert (row["state"], row["ended_by"]) == ("sleeping", None)
        assert row["stack"][0]["kind"] == "kernel"
        assert {function, comm, "play"} <= set(symbols(row["stack"]))
        assert row["stack"][-1]["path"] != "[truncated]"


def python_names(stack):
    """Gives a stack's Python functions, leaf first, without their classes."""
    return [frame["symbol"].rpartition(".")[2] for frame in stack if frame["kind"] == "python"]


def ring(stuck):
    for _ in range(2):
        time.sleep(0.1)
        print(file=stuck.stdin, flush=True)
        stuck.stdout.readline()


def assert_python_waits(waits):
    """Checks the waits of programs/python/stuck.py, once it has been rung."""
    stuck = sorted(python_names(row["stack"])[:-3] for row in waits if row["goes_on"])
    assert ["transfer", "<lambda>", "pay"] in stuck
    assert ["transfer", "refund"] in stuck
    woken = [row for row in waits if "listen" in python_names(row["stack"]) and row["waker"]]
    assert any("ring" in python_names(row["waker"]["stack"]) for row in woken)
