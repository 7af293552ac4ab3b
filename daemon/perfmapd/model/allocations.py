"""The allocations that a page has held over time, and which one each JIT symbol is about."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

from perfmapd.model.changes import BIRTHS, REMOVALS, Change, Kind
from perfmapd.model.mapping import EXECUTE, FOREVER
from perfmapd.model.memory import Extent
from perfmapd.model.symbols.jit_symbols import IMAGES, JITDUMP, WAKE_NS, JitSymbol

_PROMPT_NS = WAKE_NS + 150_000
_LATE_NS = 5_000_000
_PARTING_NS = 50_000_000  # a line this near the end of its memory is a last word
# Of memory older than the segment, we cannot tell what it replaced.
_UNRIVALLED_NS = 100_000_000


@dataclass(slots=True)
class Allocation:
    """One stretch of memory's stay at a page, from its mapping or arrival to its removal."""

    since_ns: int
    until_ns: int = FOREVER
    is_code: bool = True  # it was executable at some time
    shift: int = 0  # how far it had moved, to come here
    onward: int = 0  # and how far it moved when it left
    is_carried: bool = False  # from an earlier segment
    source: "Allocation | None" = None  # where a carried one was before its move


def allocations_of(held: Extent | None, changes: Iterable[Change], met_ns: int) -> list[Allocation]:
    """Lists a page's allocations, from what it first held and the changes that cover it."""

    def aged(born_ns: int) -> int:
        return 0 if born_ns <= met_ns else born_ns

    found = []
    if held:
        _, _, born_ns, _, shift, _, moved_ns, moves = held
        found.append(Allocation(moved_ns or aged(born_ns), is_carried=True))
        if moves == 1:
            found[0].shift = shift
            found[0].source = Allocation(aged(born_ns), moved_ns, is_carried=True)
    for change in changes:
        is_open = bool(found) and found[-1].until_ns == FOREVER
        is_code = bool((change.perms or 0) & EXECUTE)
        is_arrival = change.kind in BIRTHS or change.kind is Kind.MOVED_IN
        if is_open and (is_arrival or change.kind in REMOVALS):
            found[-1].until_ns = change.time_ns
            found[-1].onward = change.other - change.start if change.kind is Kind.MOVED_OUT else 0
        if change.kind is Kind.MOVED_IN:
            found.append(Allocation(change.time_ns, FOREVER, is_code, change.start - change.other))
        elif is_arrival:
            since_ns = max(change.time_ns, found[-1].until_ns) if found else aged(change.time_ns)
            found.append(Allocation(since_ns, FOREVER, is_code))
        elif is_open and change.kind is Kind.MPROTECT:
            found[-1].is_code |= is_code
    return found


def index_at(allocations: list[Allocation], time_ns: int) -> int | None:
    """Finds the allocation that was there at a time."""
    index = bisect_right(allocations, time_ns, key=lambda allocation: allocation.since_ns) - 1
    return index if index >= 0 and time_ns < allocations[index].until_ns else None


def candidates(allocations: list[Allocation], jit_symbol: JitSymbol) -> list[int]:
    """Lists the allocations during a JIT symbol's interval: the executable ones, if any is."""
    first = bisect_right(
        allocations, jit_symbol.since_ns, key=lambda allocation: allocation.until_ns
    )
    last = bisect_right(allocations, jit_symbol.seen_ns, key=lambda allocation: allocation.since_ns)
    indexes = list(range(first, last))
    return [index for index in indexes if allocations[index].is_code] or indexes


def _just_before(allocations: list[Allocation], index: int, jit_symbol: JitSymbol) -> int | None:
    """Finds code that was unmapped a moment before a line's stamp, which may be late."""
    if not index or jit_symbol.source == JITDUMP or not allocations[index - 1].is_code:
        return None
    return index - 1 if jit_symbol.since_ns - allocations[index - 1].until_ns < _LATE_NS else None


def bind(
    allocations: list[Allocation], jit_symbols: list[JitSymbol], exit_ns: int = FOREVER
) -> dict[int, list[JitSymbol]]:
    """Assigns JIT symbols to allocations. One that may be of either of two leaves both unnamed.

    But a runtime writes its line microseconds after it maps the memory, which no stamp can tell
    from microseconds before. Such a line goes to the new memory. If a run of them began with
    memory that had no name, and ends with a line to spare, the runtime may be one that writes its
    lines last, and they are all taken back.
    """
    bound: dict[int, list[JitSymbol]] = {}
    presumed: list[tuple[int, int]] = []  # that run: each line's allocation, and its place there
    for jit_symbol in jit_symbols:
        if not (rivals := candidates(allocations, jit_symbol)):
            continue
        newest = allocations[last := rivals[-1]]
        if jit_symbol.source in IMAGES:  # it is looked at again whenever memory is replaced
            if len(rivals) == 1:
                bound.setdefault(last, []).append(jit_symbol)
            continue
        is_prompt = newest.since_ns <= jit_symbol.since_ns + _PROMPT_NS
        is_lengthy = jit_symbol.seen_ns - jit_symbol.since_ns > _UNRIVALLED_NS
        is_placed = is_prompt or not (len(rivals) > 1 or (newest.is_carried and is_lengthy))
        before = rivals[-2] if len(rivals) > 1 else _just_before(allocations, last, jit_symbol)
        latest = presumed[-1][0] if presumed else None
        is_parting = (
            min(allocations[rivals[0]].until_ns, exit_ns) - jit_symbol.seen_ns < _PARTING_NS
        )
        if is_placed and before is not None and last != latest:
            if before == latest or not any(known.name for known in bound.get(before, ())):
                presumed = presumed if before == latest else []
                presumed.append((last, len(bound.get(last, ()))))
        elif latest in rivals and is_parting:
            while presumed:
                index, place = presumed.pop()
                if bound[index][place].name != jit_symbol.name:
                    bound[index][place] = bound[index][place]._replace(name=None)
        if is_placed:
            bound.setdefault(last, []).append(jit_symbol)
        else:
            for index in rivals:
                bound.setdefault(index, []).append(jit_symbol._replace(name=None))
    return bound
