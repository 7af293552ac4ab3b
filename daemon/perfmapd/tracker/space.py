"""Holds the present state of one address space: its mappings, and the memory that they show."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from perfmapd.model.bursts import Burst, BurstTally, Trail
from perfmapd.model.changes import Kind, RawChange
from perfmapd.model.facts import SpaceNews
from perfmapd.model.mapping import (
    ACCESSIBLE,
    ANONYMOUS,
    HEAP,
    SHARED,
    STACK,
    SYSV_PREFIX,
    WRITE,
    Backing,
    Mapping,
    as_copy,
)
from perfmapd.model.memory import Memory
from perfmapd.model.packed.leaves import PackedMappings
from perfmapd.model.packed.sheets import Sheet
from perfmapd.model.ranges import Ranges

# `report`, `unmap` and what they call are the hot path. So they index a Mapping, which is start,
# end, offset, perms, backing, born_ns, and a Backing, which begins with device and inode.
# Looked up on the class each time, these would be a tenth of an event's cost.
_MMAP, _MPROTECT, _REPLACED, _FOUND = Kind.MMAP, Kind.MPROTECT, Kind.REPLACED, Kind.FOUND
_new_tuple = tuple.__new__
_backing = attrgetter("backing")
_MIN_SHEET = 16  # mappings
_MAX_OTHER_MAPPINGS = 32  # how far to look for more of a segment than the kernel has detached


class AddressSpace:
    """The mappings and memory of one address space, as of `now`.

    Each change happens at `now`. The past waits for `take_news`, and is then forgotten.
    Mappings are as the kernel reports them: a merge or an mprotect ends them and begins others.
    Memory covers the same pages, and ends only when it is unmapped.
    """

    __slots__ = (
        *("_begun", "_changes", "_ended", "_sheet", "_sheets", "_trails", "on_guess"),
        *("heap", "mappings", "memory", "now", "size", "stack_top", "unknown_break"),
    )

    def __init__(self, now: int, original: "AddressSpace | None" = None) -> None:
        self.now = now
        self.mappings: Ranges[Mapping] = original.mappings.copy() if original else Ranges()
        self.memory: Memory = original.memory.copy() if original else Memory()
        self.size = 0  # of all its mappings
        # /proc calls anonymous memory [heap] if it overlaps this, and [stack] if it holds that.
        self.heap = (0, 0)
        self.stack_top = 0
        # /proc does not show the break. Until the next brk, it is known only to lie between these.
        self.unknown_break = (0, 0)
        self.on_guess: Callable[[int], None] | None = None  # told when that has decided a name
        self._begun: list[Mapping] = []
        self._ended: list[tuple[int, Sequence[Mapping]]] = []
        self._changes: list[RawChange] = []
        self._sheets: list[Sheet] = []
        self._trails: list[tuple[int, Trail]] = []
        self._sheet: Sheet | None = None  # of all of it, unless there has been news since

    def copy(self) -> "AddressSpace":
        """Returns a copy, of which nothing need be stored until it changes."""
        twin = AddressSpace(self.now, self)
        twin.size, twin.heap, twin.stack_top = self.size, self.heap, self.stack_top
        twin.unknown_break = self.unknown_break
        return twin

    @property
    def unpacked_count(self) -> int:
        """How many of its mappings and extents are objects, at over 200 bytes each."""
        return self.mappings.unpacked_count + self.memory.unpacked_count

    def pack(self) -> None:
        self.mappings.pack(PackedMappings.of)
        self.memory.pack()

    def backings(self) -> set[Backing]:
        """Gives what its mappings show, without unpacking any."""
        found: set[Backing] = set()
        for leaf in self.mappings.leaves():
            found.update(leaf.backings if isinstance(leaf, PackedMappings) else map(_backing, leaf))
        return found

    def _meets_heap(self, start: int, end: int) -> bool:
        return start < self.heap[1] and end > self.heap[0]

    def _note_if_guessing(self, start: int) -> None:
        if self.on_guess and self.unknown_break[0] < start < self.unknown_break[1]:
            self.on_guess(self.now)

    def _label(self, backing: Backing, start: int, end: int) -> Backing:
        """Gives what /proc would call anonymous memory there: the heap, the stack or nothing."""
        self._note_if_guessing(start)
        if self._meets_heap(start, end):
            return HEAP
        if self.stack_top:
            return STACK if start <= self.stack_top <= end else ANONYMOUS
        return STACK if backing is STACK else ANONYMOUS

    def with_heap_named(self, mapping: Mapping) -> Mapping:
        """Names a part of the heap. Before Linux 6.6, a report says [heap] only of all of it."""
        if mapping[4] is not ANONYMOUS:
            return mapping
        self._note_if_guessing(mapping[0])
        is_heap = self._meets_heap(mapping[0], mapping[1])
        return mapping._replace(backing=HEAP) if is_heap else mapping

    def _remnant(self, whole: Mapping, start: int, end: int) -> Mapping:
        """Begins a mapping for the part of another that a change has left."""
        old_start, _, offset, perms, backing, _, reported_ns = whole
        if backing[0]:
            offset += start - old_start
        elif backing is STACK or (backing is HEAP and self.heap[1]):
            backing = self._label(backing, start, end)
        elif backing is HEAP:
            self._note_if_guessing(start)
        rest = _new_tuple(Mapping, (start, end, offset, perms, backing, self.now, reported_ns))
        self._begun.append(rest)
        return rest

    def report(self, mapping: Mapping, kind: Kind = _MMAP) -> None:
        """Applies an mmap report. It is of the whole merged VMA, so only gaps are new memory."""
        start, end, offset, perms, backing, time_ns, _ = mapping
        at, device = start, backing[0]
        if old := self.mappings.swap(start, end, mapping, self._remnant):
            self._ended.append((time_ns, old))
            if device and not perms & (WRITE | SHARED):
                mapping = self._remember_writes(mapping, old)
        self._begun.append(mapping)
        for part in old:
            low, high, its_offset, its_perms, its_backing, _, _ = part
            if (device or its_backing[0]) and (
                its_offset - low != offset - start
                or its_backing[:2] != backing[:2]
                or (its_perms ^ perms) & SHARED
            ):
                self._displace(part, max(low, start), min(high, end), time_ns, kind)
                continue
            if at < low:
                self._add_below(at, low, mapping, kind)
            at = high
            if its_perms != perms:
                low, high = low if low > start else start, high if high < end else end
                was_reserved = 0 if its_perms & ACCESSIBLE else 1
                self._changes.append((time_ns, _MPROTECT, low, high, was_reserved, mapping))
        if at < end:
            self.size += end - at
            self.memory.add(at, end, time_ns)
            self._changes.append((time_ns, kind, at, end, 0, mapping))

    def _remember_writes(self, mapping: Mapping, old: Sequence[Mapping]) -> Mapping:
        """Marks a mapping as a copy if it was writable, since copied pages stay private."""
        for part in old:
            if part.is_copy and part[4][:2] == mapping[4][:2]:
                copy = _new_tuple(Mapping, (*mapping[:4], as_copy(mapping[4]), *mapping[5:]))
                self.mappings.swap(copy[0], copy[1], copy, self._remnant)
                return copy
        return mapping

    def _displace(self, part: Mapping, start: int, end: int, time_ns: int, kind: Kind) -> None:
        """Removes memory over which something else has been mapped."""
        self.size -= end - start
        self.memory.remove(start, end)
        how = Kind.MISSING if kind is Kind.FOUND else _REPLACED
        self._changes.append((time_ns, how, start, end, 0, part))

    def _add_below(self, start: int, end: int, mapping: Mapping, kind: Kind) -> None:
        if mapping[4] is STACK and kind is _MMAP:
            self._add(start, end, mapping, Kind.STACK_GREW)
            self.memory.advise_like(start, end, end)
        else:
            self._add(start, end, mapping, kind)

    def _add(self, start: int, end: int, mapping: Mapping, kind: Kind) -> None:
        time_ns = mapping[5]
        self.size += end - start
        self.memory.add(start, end, time_ns)
        self._changes.append((time_ns, kind, start, end, 0, mapping))

    def unmap(self, start: int, end: int, kind: Kind, shift: int = 0) -> None:
        """Removes a range. A `shift` says how far its memory has moved."""
        if start >= end or not (old := self.mappings.swap(start, end, None, self._remnant)):
            return
        now = self.now
        self._ended.append((now, old))
        self.memory.remove(start, end)
        # One change for each unbroken run of pages.
        only: Mapping | None = old[0]
        low, high = old[0][0], old[0][1]
        if low < start:
            low = start
        if high < end:
            for part in old[1:]:
                if part[0] == high:
                    only = None
                else:
                    self.size -= high - low
                    self._changes.append((now, kind, low, high, shift and low + shift, only))
                    low, only = part[0], part
                high = part[1]
        high = high if high < end else end
        self.size -= high - low
        self._changes.append((now, kind, low, high, shift and low + shift, only))

    def play(self, burst: Burst, tally: BurstTally) -> BurstTally | None:
        """Applies a burst as `report` and `unmap` would, or does nothing and returns None."""
        within, swap = self.mappings.within, self.mappings.swap
        touched = burst.touched()
        lent = list({m[0]: m for span in touched for m in within(*span)}.values())
        backings = {*burst.backings, *(mapping[4] for mapping in lent)}
        if HEAP in backings or STACK in backings or any(self._meets_heap(*t) for t in touched):
            return None
        low, high = self.unknown_break
        if any(start < high and end > low for start, end in touched):
            return None
        if not (outcome := burst.play(lent, tally)):
            return None
        for mapping, died_ns in zip(lent, outcome.deaths, strict=True):
            if died_ns:
                self._ended.append((died_ns, swap(mapping[0], mapping[1], None, self._remnant)))
        for mapping in outcome.begun:
            swap(mapping[0], mapping[1], mapping, self._remnant)
            self._begun.append(mapping)
        for start, end in outcome.removed:
            self.memory.remove(start, end)
        for extent in outcome.extents:
            self.memory.add(*extent)
        self._trails.append((len(self._changes), outcome.trail))
        self.now, self.size = outcome.tally.now_ns, self.size + outcome.tally.size - tally.size
        return outcome.tally

    def parts(self, start: int, end: int) -> list[Mapping]:
        """Returns the mappings in a range, cut to it."""
        return self.mappings.parts(start, end, Mapping.cut_to)

    def segment_at(self, address: int, size: int) -> list[tuple[int, int]]:
        """Finds what is left of a System V segment, of at least this size, attached there."""
        parts: list[Mapping] = []
        others = 0
        for mapping in self.mappings.within(address, 1 << 64):
            is_placed = mapping.start - mapping.offset == address
            is_segment = is_placed and mapping.backing.path.startswith(SYSV_PREFIX)
            inode = mapping.backing.device_and_inode
            if is_segment and (not parts or inode == parts[0].backing.device_and_inode):
                parts.append(mapping)
                size -= mapping.end - mapping.start
            elif size <= 0 and (others := others + 1) > _MAX_OTHER_MAPPINGS:
                break
        return [mapping.span for mapping in parts]

    def _place(self, mapping: Mapping) -> Mapping:
        """Begins a mapping now, over whatever is there, and leaves the memory as it is."""
        backing = mapping.backing
        if backing in (ANONYMOUS, HEAP, STACK):
            backing = self._label(backing, mapping.start, mapping.end)
        mapping = mapping._replace(backing=backing, born_ns=self.now)
        if old := self.mappings.swap(mapping.start, mapping.end, mapping, self._remnant):
            self._ended.append((self.now, old))
        self._begun.append(mapping)
        return mapping

    def move(self, part: Mapping, to: int, keeps_source: bool) -> None:
        """Moves a mapping, as mremap does. It is from `parts`, and does not overlap its target."""
        start, end, shift = part.start, part.end, to - part.start
        self.unmap(to, end + shift, _REPLACED)
        self.memory.duplicate(start, end, shift, self.now)
        self.size += end - start
        placed = self._place(part._replace(start=to, end=end + shift))
        if not keeps_source:
            self.unmap(start, end, Kind.MOVED_OUT, shift)
        self._changes.append((self.now, Kind.MOVED_IN, to, end + shift, start, placed))
        if keeps_source and not part.perms & SHARED:
            self._place(part)  # a mapping never outlives its memory
            self.memory.renew(start, end, self.now)
            self._changes.append((self.now, Kind.MREMAP_LEFT, start, end, 0, part))

    def extend(self, end: int, new_end: int) -> None:
        """Grows the mapping that reaches up to `end`, if there is one."""
        self.unmap(end, new_end, _REPLACED)
        if mapping := self.mappings.find(end - 1):
            grown = self._place(mapping._replace(end=new_end))
            self._add(end, new_end, grown, Kind.MREMAP_GREW)
            self.memory.advise_like(end, new_end, end - 1)

    def move_break(self, end: int) -> None:
        """Sets the break, which changes only which mappings are called the heap."""
        (start, old_end), self.heap = self.heap, (self.heap[0], end)
        self.unknown_break = (0, 0)
        for mapping in list(self.mappings.within(max(min(end, old_end), start), max(end, old_end))):
            self._place(mapping)

    def adopt(self, found: list[Mapping]) -> None:
        """Fills an empty space with sorted mappings from /proc, as reporting each would."""
        self.mappings = Ranges.of(found)
        self.memory = Memory(Ranges.of([(m[0], m[1], m[5], m[0], 0, False, 0, 0) for m in found]))
        self.size = sum([mapping[1] - mapping[0] for mapping in found])
        self._begun += found
        self._changes += [(m[5], _FOUND, m[0], m[1], 0, m) for m in found]

    def log_change(self, time_ns: int, kind: Kind, start: int, end: int, other: int) -> None:
        """Adds to the change log something that alters no mapping."""
        self._changes.append((time_ns, kind, start, end, other, None))

    def withhold(self, start: int, end: int, is_withheld: bool) -> None:
        self.memory.withhold(start, end, is_withheld)
        self._sheet = None

    def checkpoint(self) -> None:
        """Makes the next news hold all its mappings and memory, as a sheet."""
        if not self._sheet or self._has_changed:
            self._sheet = Sheet.of(list(self.mappings), list(self.memory))
        self._begun, self._sheets = [], [self._sheet]

    def pack_begun(self) -> None:
        """Turns the mappings that have begun, and still last, into a sheet."""
        if len(self._begun) >= _MIN_SHEET:
            gone = {id(mapping) for _, mappings in self._ended for mapping in mappings}
            self._sheets.append(Sheet.of(sorted(m for m in self._begun if id(m) not in gone), ()))
            self._begun, self._sheet = [], None

    @property
    def _has_changed(self) -> bool:
        return bool(self._begun or self._ended or self._trails)

    def take_news(self, id: int) -> SpaceNews:
        if self._has_changed:
            self._sheet = None
        news = SpaceNews(id, self._begun, self._ended, self._changes, self._sheets, self._trails)
        self._begun, self._ended, self._changes, self._sheets, self._trails = [], [], [], [], []
        return news
