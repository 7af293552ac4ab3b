"""Labels a space's anonymous memory with prctl names, and as its threads' stacks."""

from collections.abc import Iterable

from perfmapd.model.facts import Label
from perfmapd.model.mapping import ANONYMOUS, SMALLEST_PAGE_BITS, Mapping
from perfmapd.tracker.space import AddressSpace

THREAD_STACK = b"[thread stack]"
_LARGEST_GUARD = 1 << 20


class Labels:
    """The labels of one space's memory, and those that have yet to be stored."""

    __slots__ = ("_known", "_space", "_unstored")

    def __init__(self, space: AddressSpace, inherited: "Labels | None" = None) -> None:
        self._space = space
        self._known: dict[int, Label] = inherited._known.copy() if inherited else {}  # by address
        self._unstored = list(self._known.values())

    def _add(self, start: int, end: int, name: bytes, born_by_ns: int) -> None:
        for low, high, born_ns, first, shift, *_ in self._space.memory.parts(start, end):
            base = first + shift
            label = Label(born_ns, first, low - base, high - base, name, self._space.now)
            if born_ns <= born_by_ns and self._known.get(low, ())[:-1] != label[:-1]:
                self._known[low] = label
                self._unstored.append(label)

    def read(self, found: Iterable[Mapping], read_since_ns: int) -> None:
        """Takes prctl names from a snapshot, but not for memory that came while it was read."""
        for mapping in found:
            if mapping.backing.path.startswith(b"[anon"):
                self._add(mapping.start, mapping.end, mapping.backing.path, read_since_ns)

    def see_stack_pointer(self, address: int, met_ns: int) -> None:
        """Labels the memory round a sampled stack pointer as a thread's stack.

        Coroutines run on pieces of a heap, so only memory with a guard below it is believed.
        """
        space = self._space
        if not (mapping := space.mappings.find(address)) or mapping.backing is not ANONYMOUS:
            return
        guard = space.mappings.find(mapping.start - 1)
        if not guard or guard.perms or guard.end - guard.start > _LARGEST_GUARD:
            return
        start, end, born_ns, *_ = space.memory.parts(mapping.start, mapping.end)[0]
        if address >= end:
            return
        if born_ns <= met_ns:  # /proc showed it merged with whatever lay above
            reach = self._known.get(start)
            end = (address >> SMALLEST_PAGE_BITS) + 1 << SMALLEST_PAGE_BITS
            if reach and reach.born_ns == born_ns and reach.high - reach.low >= end - start:
                return
        self._add(start, end, THREAD_STACK, space.now)

    def checkpoint(self) -> None:
        """Has every label whose memory lasts stored again, and forgets the rest."""

        def lasts(address: int, label: Label) -> bool:
            return any(e[2:4] == label[:2] for e in self._space.memory.parts(address, address + 1))

        self._known = {at: label for at, label in self._known.items() if lasts(at, label)}
        self._unstored = list(self._known.values())

    def take(self) -> list[Label]:
        untold, self._unstored = self._unstored, []
        return untold
