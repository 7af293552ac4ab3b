"""Sizes and opens each CPU's rings, within the limit on locked memory."""

import os
import time
from contextlib import suppress
from dataclasses import replace

from perfmapd.errors import PerfmapdError
from perfmapd.kernel import system
from perfmapd.kernel.perf.plan import Plan
from perfmapd.native import syscalls
from perfmapd.native.drain import Drain, Ring
from perfmapd.native.syscalls import Role

_SMALLEST_RING = max(32 << 10, system.PAGE_SIZE)
_MAX_UNREAD = 1 << 20  # before the drain is woken
_A_SWITCH_SECONDS = 0.0001


def _usual_sizes(plan: Plan) -> dict[Ring, int]:
    """Sizes the rings. They are resident, so those that meet bursts shrink as CPUs multiply."""
    share = 1 << ((8 << 20) // len(plan.cpus)).bit_length() - 1
    samples = min(max(2 * share, 1 << 20), 4 << 20) if plan.data else 512 << 10
    if plan.stacks:
        samples = max(samples, plan.stacks.ring_size(len(plan.cpus)))
    sizes = {Ring.SAMPLES: samples, Ring.MAP_EVENTS: min(max(share, 256 << 10), 2 << 20)}
    if plan.probe_stack_size is not None:
        sizes[Ring.STACKS] = min(max(share, 512 << 10), 4 << 20)
    elif plan.follows_switches:
        sizes[Ring.STACKS] = 512 << 10
    return sizes


class Rings:
    """Opens the rings, and gives them to the drain. Unless a size is given, they shrink to fit.

    They belong to idle events on the calling thread. One on a target would hang up when that thread
    ended, and could no longer be polled.
    """

    def __init__(self, plan: Plan, drain: Drain, size: int | None) -> None:
        self.sizes = _usual_sizes(plan)
        if size:
            self.sizes = dict.fromkeys(self.sizes, max(size, system.PAGE_SIZE))
        self.were_shrunk = False
        self._drain = drain
        self._fds: dict[tuple[Ring, int], int] = {}  # by kind and CPU
        while not self._open_all(plan):
            if size or max(self.sizes.values()) <= _SMALLEST_RING:
                for_a_cpu = sum(self.sizes.values()) + len(self.sizes) * system.PAGE_SIZE
                need = for_a_cpu * len(plan.cpus) >> 10
                raise PerfmapdError(
                    f"the rings need {need} KiB of locked memory, which is more than is left.\n"
                    f"Raise the limit (`ulimit -l {need}`), stop other profilers, or run with sudo."
                )
            largest = max(self.sizes.values()) // 2
            self.sizes = {ring: min(usual, largest) for ring, usual in self.sizes.items()}
            self.were_shrunk = largest < 512 << 10

    def fd(self, ring: Ring, cpu: int) -> int:
        return self._fds[ring, cpu]

    def _open_missing(self, plan: Plan, cpu: int) -> bool:
        """Opens the rings that a CPU lacks. Returns False if locked memory runs out."""
        try:
            for ring, size in self.sizes.items():
                if (ring, cpu) not in self._fds:
                    unread = min(size // 4, _MAX_UNREAD)
                    owner = replace(plan.attributes(Role.RING), wakeup_bytes=unread, disabled=True)
                    self._fds[ring, cpu] = fd = syscalls.open_event(owner, 0, cpu)
                    self._drain.add_ring(fd, size, cpu, ring)
        except (PermissionError, MemoryError):
            return False
        return True

    def _open_all(self, plan: Plan) -> bool:
        """Opens every CPU's rings or, if locked memory runs out, none."""
        if all(self._open_missing(plan, cpu) for cpu in plan.cpus):
            return True
        self._drain.start_over()
        while self._fds:
            os.close(self._fds.popitem()[1])
        return False

    def cover_new_cpus(self, plan: Plan) -> None:
        for cpu in plan.cpus:
            if not self._open_missing(plan, cpu):
                raise PerfmapdError(
                    f"CPU {cpu} has come online, and no locked memory is left for its rings.\n"
                    "Raise `ulimit -l` or lower --ring-size, and record again."
                )

    def write_pending_losses(self) -> None:
        """Makes the kernel write each ring's pending LOST record.

        It writes one only with a ring's next record. So the thread that owns the rings, which must
        be the caller, has itself recorded on each CPU.
        """
        usual_cpus = os.sched_getaffinity(0)
        for (_, cpu), fd in self._fds.items():
            with suppress(OSError):  # it is offline, or not ours to use
                os.sched_setaffinity(0, [cpu])
                syscalls.enable_event(fd, True)
                time.sleep(_A_SWITCH_SECONDS)
                syscalls.enable_event(fd, False)
        os.sched_setaffinity(0, usual_cpus)
