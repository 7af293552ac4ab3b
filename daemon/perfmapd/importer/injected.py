"""Undoes `perf inject --jit`, which replaces a JIT's memory with a small file for each function."""

import re
from collections import defaultdict
from typing import NamedTuple

from perfmapd.model import events
from perfmapd.model.mapping import (
    ANONYMOUS,
    EXECUTE,
    READ,
    SMALLEST_PAGE_BITS,
    WRITE,
    Mapping,
    is_anonymous,
    is_memfd,
)
from perfmapd.model.ranges import Ranges

_NAME = re.compile(rb".*/jitted-\d+-\d+\.so", re.DOTALL)
_PAGE = 1 << SMALLEST_PAGE_BITS
_AHEAD_NS = 1000  # by which memory is put before its first function

_Span = tuple[int, int, bool]  # mapped code, and whether a JIT may announce functions in it


class InjectedFunction(NamedTuple):
    """A JIT's function, from the mapping that perf made up for it."""

    time_ns: int
    pid: int
    start: int
    size: int
    offset: int  # in its file
    inode: int
    path: bytes


def is_injected(path: bytes) -> bool:
    return bool(_NAME.fullmatch(path))


def _cut(span: _Span, start: int, end: int) -> _Span:
    return start, end, span[2]


def lost_memory(found: list[events.Event], functions: list[InjectedFunction]) -> list[events.Mmap]:
    """Makes up the anonymous mappings that perf took out, from the pages that functions are on.

    A runtime also announces code of its own binary, which it mapped before its first function. A
    file that it mapped later and has functions in must have been unmapped.
    """
    pids = {function.pid for function in functions}
    spans: dict[int, Ranges[_Span]] = defaultdict(Ranges)
    has_begun: set[int] = set()
    made = []
    for event in sorted([*found, *functions], key=lambda event: event.time_ns):
        if isinstance(event, events.Fork) and event.pid == event.tid:
            spans[event.pid] = spans[event.parent_pid].copy()
        elif isinstance(event, events.Exec):
            spans.pop(event.pid, None)
            has_begun.discard(event.pid)
        elif isinstance(event, events.Mmap) and event.pid in pids:
            start, end, _, perms, backing, *_ = event.mapping
            is_memory = is_anonymous(backing) or is_memfd(backing)
            may_hold = bool(perms & EXECUTE) and (is_memory or event.pid not in has_begun)
            spans[event.pid].swap(start, end, (start, end, may_hold), _cut)
        elif isinstance(event, InjectedFunction):
            has_begun.add(event.pid)
            made += _cover(spans[event.pid], event)
    return made


def _cover(spans: Ranges[_Span], function: InjectedFunction) -> list[events.Mmap]:
    at, end = function.start & -_PAGE, function.start + function.size + _PAGE - 1 & -_PAGE
    gaps = []
    for low, high, may_hold in [*spans.within(at, end), (end, end, True)]:
        if may_hold:
            gaps += [(at, low)] if at < low else []
            at = high
    for low, high in gaps:
        spans.swap(low, high, (low, high, True), _cut)
    time_ns, pid = max(function.time_ns - _AHEAD_NS, 0), function.pid
    mappings = (Mapping(*gap, 0, READ | WRITE | EXECUTE, ANONYMOUS, 0, 0) for gap in gaps)
    return [events.Mmap(time_ns, pid, pid, mapping) for mapping in mappings]
