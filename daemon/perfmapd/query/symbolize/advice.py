"""Says what would name the JIT code in which processes spend their time."""

from collections import Counter
from collections.abc import Iterator

from perfmapd.query.processes import Process
from perfmapd.symbols.runtimes import runtime_of

_MIN_SHARE, _MIN_SAMPLES = 0.05, 3
_MAX_LINES = 5
_HAS_FLAG = "It names some of its code, and `perfmapctl resolve` says why an address has no name"


class Adviser:
    """Adds up each process's time in unnamed JIT code, to advise on how to name it."""

    def __init__(self) -> None:
        # By pid and event.
        self._periods: Counter[tuple[int, str]] = Counter()
        self._unnamed_periods: Counter[tuple[int, str]] = Counter()
        self._unnamed: Counter[tuple[int, str]] = Counter()
        self._programs: dict[int, tuple[str | None, str]] = {}  # each one's name, and the advice

    def note_runtime(
        self, process: Process, time_ns: int, has_symbols: bool, is_alive: bool
    ) -> None:
        """Notes the runtime of a process that was seen in JIT code with no name."""
        pid = process.fact.pid
        if mm_binding := process.mm_binding_at(time_ns):
            runtime = runtime_of(m.backing.path for m in process.code(mm_binding).all_mappings())
            # One that has named any of its code has its flag already.
            words = [_HAS_FLAG if has_symbols and not runtime.writes_snapshots else runtime.advice]
            words += [runtime.while_alive] if runtime.while_alive and is_alive else []
            self._programs[pid] = process.comm(pid, time_ns), ". ".join(words)

    def note(self, pid: int, event: str, is_generated: bool, count: int, period: int) -> None:
        self._periods[pid, event] += period
        if is_generated and pid in self._programs:
            self._unnamed[pid, event] += count
            self._unnamed_periods[pid, event] += period

    def advice(self) -> Iterator[str]:
        """Yields a note for each runtime, about its busiest process."""
        told: set[str] = set()
        for (pid, event), count in self._unnamed.most_common():
            share = self._unnamed_periods[pid, event] / (self._periods[pid, event] or 1)
            comm, advice = self._programs[pid]
            is_much = share >= _MIN_SHARE and count >= _MIN_SAMPLES
            if is_much and advice not in told and len(told) < _MAX_LINES:
                told.add(advice)
                yield (
                    f"pid {pid} ({comm}) spends {share:.0%} of its time in JIT code with no name. "
                    f"{advice.format(pid=pid)}."
                )
