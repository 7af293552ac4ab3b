"""A supervised queue of jobs, in which a job that hangs holds up only those of its own lane."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from perfmapd.workers import heartbeat
from perfmapd.workers.heartbeat import Heartbeat
from perfmapd.workers.polling import clear_eventfd, readable
from perfmapd.workers.supervisor import Importance, Supervisor

_HANDOVER_NS = 250_000_000
_MAX_THREADS = 8
_RETRY_SECONDS = 0.1


class Intake(NamedTuple):
    """A source of jobs that lies outside Python."""

    fd: int  # a non-blocking eventfd, readable when there are some
    submit_all: Callable[[], None]


class _Job(NamedTuple):
    number: int
    run: Callable[[], None]


@dataclass(eq=False)
class _Thread:
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    job: _Job | None = None
    started_ns: int = 0  # of the job, or of the intake


class JobWorker:
    """Runs jobs in order within each lane, such as a device. Any thread may call any method.

    One thread does all the work while jobs are quick. When one is slow, a new thread takes over
    the other lanes, and the old one ends with its job.
    """

    importance = Importance.AUXILIARY

    def __init__(
        self, supervisor: Supervisor, name: str, max_waiting: int, intake: Intake | None = None
    ) -> None:
        self.name = name
        self._supervisor, self._max_waiting, self._intake = supervisor, max_waiting, intake
        self._wake_fd = intake.fd if intake else os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._changed = threading.Condition()
        self._waiting: dict[Hashable, deque[_Job]] = {}  # by lane. None is empty.
        self._running: dict[Hashable, _Thread] = {}  # by lane
        self._leader = _Thread()
        self._submitted = 0

    def start(self) -> None:
        self._supervisor.add(self)
        self._start_leader()

    def submit(self, lane: Hashable, job: Callable[[], None], timeout: float = 0.0) -> bool:
        """Queues a job. Returns False if its lane stays full for `timeout` seconds."""

        def has_room() -> bool:
            return len(self._waiting.get(lane, ())) < self._max_waiting

        with self._changed:
            if not has_room():
                with heartbeat.waiting():
                    self._changed.wait_for(lambda: has_room() or self._is_stalled(lane), timeout)
                if not has_room():
                    return False
            self._submitted += 1
            self._waiting.setdefault(lane, deque()).append(_Job(self._submitted, job))
            is_leader_idle = not self._leader.started_ns
        if is_leader_idle:
            os.eventfd_write(self._wake_fd, 1)
        else:
            self._supervisor.alert()
        return True

    def wait(self, seconds: float) -> bool:
        """Waits for the jobs submitted so far, but not for a stalled lane. False on a timeout."""
        with self._changed, heartbeat.waiting():
            last = self._submitted
            return self._changed.wait_for(lambda: self._has_finished(last), max(seconds, 0))

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    @property
    def is_stalled(self) -> bool:
        with self._changed:
            return self._leader.heartbeat.is_stalled or any(map(self._is_stalled, self._running))

    @property
    def unfinished(self) -> int:
        with self._changed:
            return len(self._running) + sum(map(len, self._waiting.values()))

    def check(self, now_ns: int) -> bool:
        with self._changed:
            threads = {self._leader, *self._running.values()}
            for thread in threads:
                thread.heartbeat.check(now_ns)
            is_slow = 0 < self._leader.started_ns < now_ns - _HANDOVER_NS
            has_other_work = self._intake or self._waiting.keys() - self._running.keys()
            if is_slow and self._leader.job and has_other_work and len(threads) < _MAX_THREADS:
                self._start_leader()
            self._changed.notify_all()
            return self.is_stalled

    def _is_stalled(self, lane: Hashable) -> bool:
        return lane in self._running and self._running[lane].heartbeat.is_stalled

    def _has_finished(self, last: int) -> bool:
        oldest = {lane: jobs[0] for lane, jobs in self._waiting.items()}
        oldest |= {lane: thread.job for lane, thread in self._running.items() if thread.job}
        return all(job.number > last or self._is_stalled(lane) for lane, job in oldest.items())

    def _start_leader(self) -> None:
        with self._changed:
            thread = _Thread()
            threading.Thread(target=self._run, args=[thread], name=self.name, daemon=True).start()
            self._leader = thread

    def _run(self, thread: _Thread) -> None:
        thread.heartbeat.adopt()
        while True:
            with self._changed:
                if self._leader is not thread:
                    break
                lane, job = self._take_job(thread)
            if job:
                self._do(thread, lane, job)
            else:
                readable([self._wake_fd], None)
                self._take_in(thread)
        os.eventfd_write(self._wake_fd, 1)  # for the jobs that waited in this thread's lane

    def _take_job(self, thread: _Thread) -> tuple[Hashable, _Job | None]:
        """Takes the next job of the free lane that has waited longest."""
        for lane in self._waiting:
            if lane not in self._running:
                jobs = self._waiting.pop(lane)
                thread.job, thread.started_ns = jobs.popleft(), time.monotonic_ns()
                if jobs:
                    self._waiting[lane] = jobs
                self._running[lane] = thread
                return lane, thread.job
        thread.started_ns = 0
        return None, None

    def _do(self, thread: _Thread, lane: Hashable, job: _Job) -> None:
        if self._intake or self._waiting:
            self._supervisor.alert()
        heartbeat.beat()
        with self._supervisor.guard(self.name):
            job.run()
        with self._changed:
            del self._running[lane]
            thread.job, thread.heartbeat.is_stalled = None, False
            self._changed.notify_all()

    def _take_in(self, thread: _Thread) -> None:
        thread.started_ns = time.monotonic_ns()  # so that `submit` need not wake it
        clear_eventfd(self._wake_fd)
        if self._intake:
            try:
                self._intake.submit_all()
            except Exception as error:
                self._supervisor.note_failure(self.name, error)
                heartbeat.sleep(_RETRY_SECONDS)
