"""Job workers, loop workers, and what the supervisor makes of their stalls and failures."""

import threading
from functools import partial

import pytest

from harness import wait_until
from perfmapd.workers import heartbeat
from perfmapd.workers.jobs import JobWorker
from perfmapd.workers.loop import LoopWorker
from perfmapd.workers.supervisor import Importance, Supervisor


@pytest.fixture
def verdicts():
    """What the supervisor has said after each check."""
    return []


@pytest.fixture
def supervisor(monkeypatch, verdicts):
    monkeypatch.setattr(heartbeat, "STALL_NS", 200_000_000)
    (supervisor := Supervisor()).start(verdicts.append, 0.02)
    yield supervisor
    supervisor.stop()


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


@pytest.fixture
def loop(supervisor):
    started = []

    def loop(name, importance, step, *more):
        started.append(LoopWorker(supervisor, name, importance, step, *more))
        started[-1].start()

    yield loop
    for worker in started:
        worker.stop()


def jobs(supervisor, max_waiting=100):
    (worker := JobWorker(supervisor, "jobs", max_waiting)).start()
    return worker


def test_jobs_run_in_the_order_of_their_lane(supervisor):
    worker, done = jobs(supervisor), {"a": [], "b": []}
    for number in range(50):
        for lane, numbers in done.items():
            assert worker.submit(lane, partial(numbers.append, number))
    assert worker.wait(30)
    assert done == {"a": [*range(50)], "b": [*range(50)]}


def test_a_job_that_throws_is_counted_and_the_next_is_run(supervisor):
    worker, done = jobs(supervisor), []
    worker.submit("a", lambda: 1 / 0)
    worker.submit("a", partial(done.append, 1))
    assert worker.wait(30)
    assert (done, supervisor.failures()) == ([1], {"jobs": 1})


def test_a_job_that_hangs_holds_up_only_its_own_lane(supervisor, gate):
    worker, done = jobs(supervisor), []
    worker.submit("hung", gate.wait)
    for lane in ("hung", "free"):
        worker.submit(lane, partial(done.append, lane))
    assert worker.wait(30)
    assert (done, worker.unfinished) == (["free"], 2)
    wait_until(lambda: supervisor.stalled == ["jobs"])
    gate.set()
    wait_until(lambda: done == ["free", "hung"] and not supervisor.stalled)
    assert supervisor.failures() == {"jobs": 1}


def test_a_full_lane_refuses_more_and_a_wait_keeps_its_deadline(supervisor, gate):
    def slow_job():
        with heartbeat.waiting():
            gate.wait()

    worker = jobs(supervisor, max_waiting=2)
    accepted = [worker.submit("a", slow_job, timeout=0.05) for _ in range(5)]
    assert accepted[:2] == [True, True]
    assert sum(accepted) <= 3
    assert not worker.wait(0.05)
    assert supervisor.failures() == {}


def test_a_long_step_that_beats_is_no_stall(supervisor, loop, verdicts, gate):
    def step():
        while not gate.wait(0.001):
            heartbeat.beat()

    loop("tracker", Importance.VITAL, step)
    wait_until(lambda: len(verdicts) > 30)
    assert verdicts.count(True) > 25


@pytest.mark.parametrize("kind", ["hangs", "keeps throwing", "hangs in C"])
def test_a_vital_worker_that_makes_no_progress_calls_for_a_restart(
    supervisor, loop, verdicts, gate, kind
):
    def wait_in_c():
        with heartbeat.waiting():
            gate.wait()

    arguments = {
        "hangs": [gate.wait],
        "keeps throwing": [lambda: 1 / 0],
        "hangs in C": [wait_in_c, lambda: 1],
    }
    loop("drain", Importance.VITAL, *arguments[kind])
    wait_until(lambda: False in verdicts)
    assert supervisor.stalled == ["drain"]


def test_a_stalled_disk_calls_for_no_restart(supervisor, loop, verdicts, gate):
    loop("syncer", Importance.DISK, gate.wait)
    wait_until(lambda: supervisor.stalled)
    loop("tracker", Importance.VITAL, gate.wait)
    wait_until(lambda: len(supervisor.stalled) == 2)
    checks = len(verdicts)
    wait_until(lambda: len(verdicts) > checks + 2)
    assert all(verdicts)
