"""Puts events on every thread of some running processes and their descendants.

They go on starting threads meanwhile, and a new one has inherited all, some or none of its parent's
events. So each round attaches to those that have appeared since the last, and the drain keeps one
set of a thread's samples: the latest round's. It is done when a round finds only threads that had
inherited events, and none of them starts another while it has only part of that round's.
"""

import os
import pwd
from contextlib import suppress

import structlog

from perfmapd.errors import PerfmapdError
from perfmapd.kernel import proc, system
from perfmapd.kernel.perf.sampler import Sampler
from perfmapd.kernel.probe import Probe
from perfmapd.native.drain import GAVE_BIRTH, WAS_BORN

_MAX_ROUNDS = 50

log = structlog.get_logger()


class Attachment:
    """One attempt to put events on some process trees."""

    def __init__(
        self,
        sampler: Sampler,
        probe: Probe | None,
        roots: list[int],
        leave_out: set[int],
        needs_roots: bool,
    ) -> None:
        """Prepares to attach. With `needs_roots`, a root that may not be sampled is an error."""
        self._needs_roots = needs_roots
        self._sampler, self._probe, self._roots = sampler, probe, roots
        self._left_out = set(leave_out)
        self._attached: dict[int, int] = {}  # tid: pid

    def pids(self) -> list[int]:
        return sorted(set(self._attached.values()) - self._left_out)

    def complete(self) -> bool:
        """Attaches in rounds until no thread is missed. Returns False if new threads kept ahead."""
        drain = self._sampler.drain
        with drain.watching_births():
            for round in range(_MAX_ROUNDS):
                new = self._new_threads()
                system.check_descriptors(
                    len(new) * self._sampler.descriptors_per_thread,
                    f"recording {len(self._attached) + len(new)} threads on "
                    f"{len(self._sampler.plan.cpus)} CPUs",
                    "Or use --cgroup, which needs none for a thread.",
                )
                had_inherited = all(news & WAS_BORN for news in drain.take_births(new))
                # The youngest are the likeliest to be about to start another.
                for tid, pid in reversed(new.items()):
                    self._attach(tid, pid, round)
                self._attached |= new
                if had_inherited and not any(news & GAVE_BIRTH for news in drain.take_births(new)):
                    return True
        return False

    def _new_threads(self) -> dict[int, int]:
        family = [pid for root in self._roots for pid in (root, *proc.descendants(root))]
        return {
            tid: pid
            for pid in family
            if pid not in self._left_out
            for tid in proc.thread_ids(pid)
            if tid not in self._attached
        }

    def _attach(self, tid: int, pid: int, round: int) -> None:
        try:
            if self._probe:
                self._probe.follow(pid)
            self._sampler.attach_thread(tid, round)
        except ProcessLookupError:
            pass
        except PermissionError:
            if self._needs_roots and pid in self._roots:
                raise PerfmapdError(f"cannot sample {_whose(pid)}.\n{system.AS_ROOT}") from None
            if pid not in self._left_out:
                log.warning(f"leaving out {_whose(pid)}")
            self._left_out.add(pid)


def _whose(pid: int) -> str:
    with suppress(OSError):
        if (uid := proc.identity(pid).credentials.uids[1]) != os.geteuid():
            with suppress(KeyError):
                return f"pid {pid}: it belongs to user {pwd.getpwuid(uid).pw_name}"
            return f"pid {pid}: it belongs to uid {uid}"
    return f"pid {pid}: it has privileges, or has asked not to be traced"
