"""Finds which process had a pid at a time in one segment, with its name and address space."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from operator import itemgetter

from perfmapd.model.commands import format_command, program_of
from perfmapd.model.events import Identity
from perfmapd.model.facts import IdentityFact, MmBinding, ProcessFact, ThreadName
from perfmapd.model.mapping import FOREVER
from perfmapd.query.timeline import Timeline
from perfmapd.store.segment import Segment

Window = tuple[int, int]  # the first and last time that will be asked about
_ALWAYS = (0, FOREVER)
_READING_LAG_NS = 1_000_000_000


class Process:
    """One process in one segment. It reads its names, identities and mappings on demand."""

    def __init__(self, segment: Segment, fact: ProcessFact, window: Window = _ALWAYS) -> None:
        self.fact = fact
        self._segment, self._window = segment, window
        self._code: dict[MmBinding, Timeline] = {}

    @cached_property
    def mm_bindings(self) -> list[MmBinding]:
        return self._segment.mm_bindings(self.fact.id)

    @cached_property
    def _names(self) -> dict[int, list[ThreadName]]:
        names = defaultdict(list)
        for name in self._segment.thread_names(self.fact.id):
            names[name.tid].append(name)
        return names

    @cached_property
    def _identities(self) -> list[IdentityFact]:
        return self._segment.identities(self.fact.id)

    @cached_property
    def _commands(self) -> list[tuple[int, str | None]]:
        """Gives each command line, with its time. Each new program has one, or else None."""
        if not (facts := self._segment.commands(self.fact.id)):
            return []
        known: dict[int, str | None] = {binding.since_ns: None for binding in self.mm_bindings}
        known |= {fact.since_ns: format_command(fact.words) for fact in facts}
        return sorted(known.items(), key=itemgetter(0))

    def command(self, time_ns: int) -> str | None:
        index = bisect_right(self._commands, time_ns, key=itemgetter(0))
        return self._commands[max(index - 1, 0)][1] if self._commands else None

    def comm(self, tid: int, time_ns: int) -> str | None:
        if names := self._names.get(tid):
            index = bisect_right(names, time_ns, key=lambda name: name.since_ns)
            return names[max(index - 1, 0)].comm
        return self.fact.comm

    def program(self, time_ns: int) -> str | None:
        return program_of(self.comm(self.fact.pid, time_ns), self.command(time_ns))

    def thread_names(self) -> Iterator[ThreadName]:
        return (name for names in self._names.values() for name in names)

    def identity(self, time_ns: int) -> Identity | None:
        index = bisect_right(self._identities, time_ns, key=lambda known: known.since_ns)
        return self._identities[max(index - 1, 0)].identity if self._identities else None

    def cgroup(self, time_ns: int) -> str | None:
        return known.cgroup if (known := self.identity(time_ns)) else None

    def mount_namespace(self, time_ns: int) -> int:
        """Gives the namespace in which it mapped a file then, or 0 if that is not known.

        /proc is read a moment after an exec, when the program's files have been mapped already.
        """
        known = self.identity(time_ns + _READING_LAG_NS)
        return known.namespaces.get("mnt", 0) if known else 0

    def mm_binding_at(self, time_ns: int) -> MmBinding | None:
        for mm_binding in self.mm_bindings:
            if mm_binding.since_ns <= time_ns < mm_binding.until_ns:
                return mm_binding
        return None

    def timeline(
        self,
        mm_binding: MmBinding,
        code_only: bool,
        since_ns: int,
        until_ns: int,
        for_names: bool = False,
    ) -> Timeline:
        since_ns, until_ns = max(since_ns, mm_binding.since_ns), min(until_ns, mm_binding.until_ns)
        history, space = self._segment.history, mm_binding.space
        lifetimes = history.lifetimes(space, code_only, since_ns, until_ns)
        return Timeline(mm_binding, lifetimes, history.inexact_intervals(space, for_names))

    def code(self, mm_binding: MmBinding) -> Timeline:
        """Gives the space's executable mappings, within the window, to name samples by."""
        if mm_binding not in self._code:
            self._code[mm_binding] = self.timeline(mm_binding, True, *self._window, for_names=True)
        return self._code[mm_binding]

    def changes(self, of_code: bool) -> Iterator[int]:
        """Yields every time at which its names or cgroup change, and its code or its command."""
        yield self.fact.seen_ns
        yield from (name.since_ns for names in self._names.values() for name in names[1:])
        yield from (known.since_ns for known in self._identities[1:])
        if not of_code:
            yield from (since_ns for since_ns, _ in self._commands[1:])
        else:
            for mm_binding in self.mm_bindings:
                yield from self.code(mm_binding).changes()


class Processes:
    """The processes of one segment, by pid."""

    def __init__(self, segment: Segment, window: Window = _ALWAYS) -> None:
        self._segment, self.window = segment, window
        self._holders: dict[int, list[Process]] = {}

    def holders(self, pid: int) -> list[Process]:
        """Lists the processes that have had a pid, oldest first."""
        if pid not in self._holders:
            facts = self._segment.processes(pid)
            self._holders[pid] = [Process(self._segment, fact, self.window) for fact in facts]
        return self._holders[pid]

    def at(self, pid: int, time_ns: int) -> Process | None:
        """Gives the pid's latest process by then, ended or not: the work of exit is sampled too."""
        for process in reversed(self.holders(pid)):
            if process.fact.seen_ns <= time_ns:
                return process
        return None
