"""Says what would name the JIT code in which processes spend their time."""

from collections import Counter
from collections.abc import Iterator

from perfmapd.query.processes import Process
from perfmapd.symbols.runtimes import Runtime, runtime_of

_MIN_SHARE, _MIN_SAMPLES = 0.05, 3
_MAX_LINES = 5


class Adviser:
    """Adds up each process's time in unnamed JIT code, to advise on how to name it."""

    def __init__(self) -> None:
        # By pid and event.
        self._periods: Counter[tuple[int, str]] = Counter()
        self._unnamed_periods: Counter[tuple[int, str]] = Counter()
        self._unnamed: Counter[tuple[int, str]] = Counter()
        self._programs: dict[int, tuple[str | None, Runtime]] = {}

    def note_runtime(self, process: Process, time_ns: int) -> None:
        """Notes the runtime of a process that was seen in JIT code with no name."""
        pid = process.fact.pid
        if pid not in self._programs and (mm_binding := process.mm_binding_at(time_ns)):
            paths = (m.backing.path for m in process.code(mm_binding).all_mappings())
            self._programs[pid] = process.comm(pid, time_ns), runtime_of(paths)

    def note(self, pid: int, event: str, is_generated: bool, count: int, period: int) -> None:
        self._periods[pid, event] += period
        if is_generated and pid in self._programs:
            self._unnamed[pid, event] += count
            self._unnamed_periods[pid, event] += period

    def advice(self) -> Iterator[str]:
        """Yields a note for each runtime, about its busiest process."""
        told: set[Runtime] = set()
        for (pid, event), count in self._unnamed.most_common():
            share = self._unnamed_periods[pid, event] / (self._periods[pid, event] or 1)
            comm, runtime = self._programs[pid]
            is_much = share >= _MIN_SHARE and count >= _MIN_SAMPLES
            if is_much and runtime not in told and len(told) < _MAX_LINES:
                told.add(runtime)
                yield (
                    f"pid {pid} ({comm}) spends {share:.0%} of its time in JIT code with no name. "
                    f"{runtime.advice.format(pid=pid)}."
                )
