"""Answers `history`: every change to a process's address space, or to one address in it."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from perfmapd.model.changes import Change, Kind
from perfmapd.model.facts import MmBinding
from perfmapd.model.mapping import SYSV_PREFIX
from perfmapd.model.procmaps import format_path, format_perms
from perfmapd.query.access import Access, not_recorded
from perfmapd.query.addresses import parse_address
from perfmapd.query.context import Context
from perfmapd.query.gaps import HISTORY_EXPIRED
from perfmapd.query.makers.map_stacks import MapStacks, rows_of, why_not_recorded
from perfmapd.query.processes import Processes
from perfmapd.query.rows.maps import ChangeRow, HistoryRow
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Summary

_MAPPED, _UNMAPPED = "mapped", "unmapped"
_KIND_AND_EFFECT: dict[Kind, tuple[str, str | None]] = {
    Kind.MMAP: ("mmap", _MAPPED),
    Kind.MUNMAP: ("munmap", _UNMAPPED),
    Kind.MPROTECT: ("mprotect", "protected"),
    Kind.REPLACED: ("replace", _UNMAPPED),
    Kind.MOVED_IN: ("mremap", _MAPPED),
    Kind.MOVED_OUT: ("mremap", _UNMAPPED),
    Kind.MREMAP_GREW: ("mremap", _MAPPED),
    Kind.MREMAP_SHRANK: ("mremap", _UNMAPPED),
    Kind.MREMAP_LEFT: ("mremap", _MAPPED),
    Kind.BRK_GREW: ("brk", _MAPPED),
    Kind.BRK_SHRANK: ("brk", _UNMAPPED),
    Kind.STACK_GREW: ("stack", _MAPPED),
    Kind.SHMDT: ("shmdt", _UNMAPPED),
    Kind.KERNEL_UNMAPPED: ("kernel-unmap", _UNMAPPED),
    Kind.WITHHELD: ("dontfork", _UNMAPPED),
    Kind.FOUND: ("found", _MAPPED),
    Kind.MISSING: ("inferred-unmap", _UNMAPPED),
    Kind.FORK: ("fork", None),
    Kind.EXEC: ("exec", None),
    Kind.EXIT: ("exit", None),
    Kind.LEFT: ("leave", None),
    Kind.LOSS: ("loss", None),
}
_OF_ONE_PROCESS = {Kind.FORK, Kind.EXEC, Kind.EXIT, Kind.LEFT}
_NO_CALL = {*_OF_ONE_PROCESS, Kind.LOSS}
_BATCH = 20_000


def history(
    context: Context,
    pid: int,
    address: str | None = None,
    since: str | None = None,
    until: str | None = None,
) -> Iterator[HistoryRow]:
    number = None if address is None else parse_address(address)
    is_known = False
    for segment, since_ns, until_ns in context.window(since, until):
        for mm_binding, first_ns, last_ns in visible_mm_bindings(context, segment, pid):
            is_known, space = True, mm_binding.space
            if segment.history.has_expired(space):
                context.notes.append(f"pid {pid}'s {HISTORY_EXPIRED}")
            if not segment.summary.setup.has_map_stacks:
                context.notes.append(why_not_recorded(segment.summary.setup))
            first_ns, last_ns = max(since_ns, first_ns), min(until_ns, last_ns)
            changes = (
                change
                for change in segment.history.changes_in_order(space, first_ns, last_ns, number)
                if first_ns <= change.time_ns <= last_ns and concerns(change, pid, mm_binding)
            )
            stacks = MapStacks(context, segment)
            while batch := list(islice(changes, _BATCH)):
                times = [change.time_ns for change in batch]
                makers = stacks.makers(stacks.of_space(space, times))
                for change in batch:
                    maker = None if change.kind in _NO_CALL else makers.get(change.time_ns)
                    row = row_of(change, pid, segment.summary)
                    yield {**row, "stack": rows_of(maker), "tid": maker.tid if maker else None}
    if not is_known and not _is_in_any_segment(context, pid):
        raise not_recorded(context, pid)


def _is_in_any_segment(context: Context, pid: int) -> bool:
    for segment in context.segments:
        with closing(segment):
            if any(visible_mm_bindings(context, segment, pid)):
                return True
    return False


def visible_mm_bindings(
    context: Context, segment: Segment, pid: int
) -> Iterator[tuple[MmBinding, int, int]]:
    """Yields a pid's bindings, each with a first and a last time that the viewer may see."""
    if holders := Processes(segment).holders(pid):
        access = Access(context, segment)
        for process in holders:
            for mm_binding in process.mm_bindings:
                for first_ns, last_ns in access.parts_of(mm_binding):
                    yield mm_binding, first_ns, last_ns


def concerns(change: Change, pid: int, mm_binding: MmBinding) -> bool:
    """Says whether a change to a space, which may be shared, belongs in this process's history."""
    if not mm_binding.since_ns <= change.time_ns <= mm_binding.until_ns:
        return False
    return change.kind not in _OF_ONE_PROCESS or change.other == pid


def row_of(change: Change, pid: int, summary: Summary) -> ChangeRow:
    kind, effect = _KIND_AND_EFFECT[change.kind]
    if change.kind is Kind.MMAP and change.path and change.path.startswith(SYSV_PREFIX):
        kind = "shmat"
    return {
        "time_ns": change.time_ns,
        "wall_ns": summary.wall_ns(change.time_ns),
        "pid": pid,
        "kind": kind,
        "effect": effect,
        "start": hex(change.start),
        "end": hex(change.end),
        "perms": None if change.perms is None else format_perms(change.perms),
        "path": None if change.path is None else format_path(change.path),
        "moved_from": hex(change.other) if change.kind is Kind.MOVED_IN else None,
        "moved_to": hex(change.other) if change.kind is Kind.MOVED_OUT else None,
    }
