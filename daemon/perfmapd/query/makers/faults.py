"""Explains a fault: what was last at its address, and who mapped, unmapped or protected that."""

from collections.abc import Container
from itertools import islice
from signal import SIGBUS, SIGSEGV
from typing import NamedTuple

from perfmapd.model.changes import BIRTHS, REMOVALS, Change, Kind
from perfmapd.model.mapping import ACCESSIBLE, STACK, Mapping, is_anonymous
from perfmapd.model.procmaps import format_path, format_perms
from perfmapd.model.signals import Signal
from perfmapd.query.context import Context
from perfmapd.query.instant import Instant
from perfmapd.query.makers.space_history import SpaceHistory
from perfmapd.query.memory.meanings import Meaning, meanings
from perfmapd.query.memory.reverse_lookup import ReverseLookup, how_removed
from perfmapd.times import format_duration

_NOT_MAPPED, _BEYOND_THE_FILE = 1, 2  # SEGV_MAPERR and BUS_ADRERR
_NULL_BYTES = 1 << 16
_STACK_GAP_BYTES = 1 << 20
_RACE_NS = 50_000_000  # between a fault and its signal, another thread may map the address again
_MAX_SEGMENTS_BACK = 100
_OF_ITS_PERMISSIONS = {*BIRTHS, Kind.MOVED_IN, Kind.MPROTECT}


class Finding(NamedTuple):
    """The cause of a fault, and the changes that led to it."""

    cause: str  # empty if the signal says it all
    words: str  # the explanation, from after its address
    meaning: Meaning | None = None  # as of when the address was last mapped
    removal: Change | None = None
    protection: Change | None = None


class FaultFinder:
    """Looks into one fault, at the instant of its signal."""

    def __init__(self, context: Context, instant: Instant, signal: Signal, lines: bool) -> None:
        self._context, self._instant, self._lines = context, instant, lines
        self._signal, self._address = signal, signal.address
        self._space_history = SpaceHistory(context, instant)

    def find(self) -> Finding:
        instant, signal = self._instant, self._signal
        life = instant.timeline.holder(self._address, instant.time_ns)
        if not life:
            return self._of_unmapped()
        meaning = self._meaning(instant)
        what = _describe(meaning, life.mapping)
        if (signal.number, signal.code) == (SIGSEGV, _NOT_MAPPED):
            if instant.time_ns - meaning.born_ns < _RACE_NS and self._latest(REMOVALS):
                return self._of_unmapped()
            if not instant.is_exact:
                return Finding("unknown", "which was not mapped. Some changes were not seen")
            return Finding("guard_page", f"a guard page within {what}", meaning)
        if signal.number == SIGSEGV:
            return self._of_protected(life.mapping, meaning)
        backing = life.mapping.backing
        if (signal.number, signal.code) == (SIGBUS, _BEYOND_THE_FILE) and backing.inode:
            path, offset = format_path(backing.path), life.mapping.offset_of(self._address)
            words = (
                f"past the end of the file {path}, at offset {offset:#x}. That is, unless there "
                "was no room for the page, or it could not be read"
            )
            return Finding("past_end_of_file", words, meaning)
        return Finding("", f"in {what}", meaning)

    def _meaning(self, instant: Instant) -> Meaning:
        return meanings(self._context, instant, [self._address], self._lines)[0]

    def _latest(self, kinds: Container[Kind]) -> Change | None:
        """Finds the latest change of these kinds to the address, in this segment or an earlier."""
        searched = self._instant.segment
        if change := ReverseLookup(self._instant).latest(self._address, kinds):
            return change
        for stretch in islice(self._space_history.stretches(), _MAX_SEGMENTS_BACK):
            if stretch.segment is not searched:
                searched = stretch.segment
                then = self._space_history.instant_in(stretch, stretch.until_ns)
                if not then or (change := ReverseLookup(then).latest(self._address, kinds)):
                    break
        return change

    def _ago(self, change: Change) -> str:
        return f"{format_duration(self._instant.time_ns - change.time_ns)} earlier"

    def _of_unmapped(self) -> Finding:
        instant, address = self._instant, self._address
        if address < _NULL_BYTES:
            return Finding(
                "never_mapped", "which was never mapped: it is a null pointer, or near one"
            )
        mappings = instant.timeline.mappings_at(instant.time_ns)
        if any(m.backing is STACK and 0 < m.start - address <= _STACK_GAP_BYTES for m in mappings):
            return Finding(
                "stack_overflow", "in the guard gap below the stack, which has overflowed"
            )
        if removal := self._latest(REMOVALS):
            then = self._space_history.instant_at(removal.time_ns - 1)
            life = then.timeline.holder(address, then.time_ns) if then else None
            meaning, what = None, "which"
            if then and life:
                meaning = self._meaning(then)
                what = f"which was {_describe(meaning, life.mapping)}, and"
            words = f"{what} was unmapped {self._ago(removal)}{how_removed(removal, address)}"
            return Finding("unmapped", words, meaning, removal)
        if self._is_whole_history_known():
            return Finding("never_mapped", "which was never mapped")
        return Finding("unknown", "which was not mapped, then or as far back as is known")

    def _is_whole_history_known(self) -> bool:
        """Says whether every change since the program began was seen, and is still kept."""
        for segment, space, since_ns, _ in islice(
            self._space_history.stretches(), _MAX_SEGMENTS_BACK
        ):
            intervals = segment.history.inexact_intervals(space.id)
            if any(interval.cause.is_of_changes for interval in intervals) or space.met_ns:
                return False
            if space.parent is None and space.born_ns >= since_ns:
                return True
        return False

    def _of_protected(self, mapping: Mapping, meaning: Meaning) -> Finding:
        change = self._latest(_OF_ITS_PERMISSIONS)
        protection = change if change and change.kind is Kind.MPROTECT else None
        what, perms = _describe(meaning, mapping), format_perms(mapping.perms)
        since = f". It was protected {self._ago(protection)}" if protection else ""
        if not mapping.perms & ACCESSIBLE and (
            not protection or self._has_sibling(mapping, meaning)
        ):
            words = f"a guard page: it is {what}, and is mapped with no access{since}"
            return Finding("guard_page", words, meaning, protection=protection)
        words = f"which is {what}, and is mapped {perms}{since}"
        return Finding("protected", words, meaning, protection=protection)

    def _has_sibling(self, mapping: Mapping, meaning: Meaning) -> bool:
        """Says whether a mapping borders on memory that was mapped with it, as a guard does."""
        lookup = ReverseLookup(self._instant)
        origins = (lookup.origin(address) for address in (mapping.start - 1, mapping.end))
        return any(origin and origin.born_ns == meaning.born_ns for origin in origins)


def _describe(meaning: Meaning, mapping: Mapping) -> str:
    path, symbol = format_path(mapping.backing.path), meaning.best_name.symbol
    if is_anonymous(mapping.backing) and not path.startswith("["):
        path = "anonymous memory"
    return f"{symbol} in {path}" if symbol else path
