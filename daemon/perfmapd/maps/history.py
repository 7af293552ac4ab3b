"""One address space over time: applies events to it, and knows when not to be sure of it."""

from dataclasses import dataclass

from perfmapd.maps.events import Brk, Call, Mremap, Munmap
from perfmapd.maps.facts import Cause, Doubt, Facts, SpaceFact
from perfmapd.maps.mapping import ANONYMOUS, FOREVER, HEAP, VDSO, Ending, Mapping
from perfmapd.maps.space import AddressSpace

_MREMAP_FIXED = 2
# A call is stamped when it takes the lock, and /proc may be read without it. For this long, a
# snapshot may still show what the call has removed.
_CALL_LASTS_NS = 20_000_000
_EXEC_LASTS_NS = 1_000_000_000  # after this, stop waiting for a vDSO that may never come
_WIDE_ALIGNMENT = 64 << 10
_LONGEST_LOG = 200_000


@dataclass(frozen=True)
class Machine:
    page_size: int = 4096
    address_limit: int = 1 << 47  # where user addresses usually end
    fixed: tuple[Mapping, ...] = ()  # in every 64-bit process and never reported: [vsyscall]


class SpaceHistory:
    def __init__(
        self, id: int, process: int, time_ns: int, machine: Machine, doubt: Cause | None
    ) -> None:
        self.mappings = AddressSpace()
        self.doubts: dict[Cause, int] = {doubt: time_ns} if doubt else {}  # cause: since when
        self.is_unchecked = True  # something was mapped since the last snapshot began
        self._fact = SpaceFact(id, process, None, time_ns, FOREVER)
        self._machine = machine
        self._changed_ns = time_ns
        self._ended_doubts: list[Doubt] = []
        self._break = 0
        self._loaded: Mapping | None = None  # the latest segment that exec mapped
        self._cut_under_way: tuple[int, int, int] | None = None  # start, end, time
        self._unsure_until_ns = 0  # a snapshot begun before this settles no doubt
        # While a snapshot is awaited: the changes that it may or may not show, and since when.
        self._log: list[Mapping | tuple[int, int]] | None = [] if doubt is Cause.UNREAD else None
        self._log_is_whole = doubt is Cause.UNREAD
        self._looking_ns: int | None = None

    @property
    def born_ns(self) -> int:
        return self._fact.born_ns

    def fork(self, id: int, process: int, time_ns: int) -> "SpaceHistory":
        child = SpaceHistory(id, process, self._tick(time_ns), self._machine, None)
        child.mappings = self.mappings.copy()
        child.doubts = dict.fromkeys(self.doubts, time_ns)
        child._break, child._unsure_until_ns = self._break, self._unsure_until_ns
        if Cause.UNREAD in self.doubts:
            # Our own past is about to be filled in, so the child's cannot refer to it.
            child.mappings.report_all_again()
            child._log, child._log_is_whole = [], True
        else:
            child._fact = child._fact._replace(parent=self._fact.id)
        return child

    def end(self, time_ns: int) -> None:
        self._fact = self._fact._replace(died_ns=self._tick(time_ns))

    def _tick(self, time_ns: int) -> int:
        """Gives each change a moment of its own, in order, though CPUs' clocks differ by a hair."""
        self._changed_ns = time_ns = max(time_ns, self._changed_ns + 1)
        return time_ns

    def _note(self, change: Mapping | tuple[int, int]) -> None:
        if self._log is not None:
            self._log.append(change)
            if len(self._log) > _LONGEST_LOG:
                self._log, self._log_is_whole, self._looking_ns = None, False, None

    def _cut(self, start: int, end: int, time_ns: int) -> None:
        self.mappings.remove(start, end, self._tick(time_ns))
        self._cut_under_way = (start, end, time_ns)
        self._note((start, end))

    def _page_up(self, address: int) -> int:
        return address + -address % self._machine.page_size

    def doubt(self, cause: Cause, since_ns: int, until_ns: int) -> None:
        self.doubts.setdefault(cause, max(since_ns, self.born_ns))
        self._unsure_until_ns = max(self._unsure_until_ns, until_ns)

    def _settle(self, cause: Cause, time_ns: int) -> None:
        self._ended_doubts.append(Doubt(self._fact.id, cause, self.doubts.pop(cause), time_ns))

    def map(self, mapping: Mapping) -> None:
        if (time_ns := self._tick(mapping.born_ns)) != mapping.born_ns:
            mapping = mapping._replace(born_ns=time_ns)
        if mapping.backing == ANONYMOUS and mapping.end == self._break:
            # The heap's first growth is reported before the kernel has moved the break.
            mapping = mapping._replace(backing=HEAP)
        if Cause.LOADING in self.doubts:
            self._load(mapping)
        self.mappings.put(mapping)
        self.is_unchecked, self._cut_under_way = True, None
        self._note(mapping)

    def _load(self, mapping: Mapping) -> None:
        """Follow what exec does without a word, up to the vDSO, which it maps last."""
        time_ns = mapping.born_ns
        if len(self.mappings) == 1 and mapping.backing.path == b"[stack]":
            # The stack was reported at a temporary address, and has moved.
            self.mappings.remove(0, 2**64, time_ns)
        elif mapping.backing == VDSO:
            for fixed in self._machine.fixed if mapping.start >> 32 else ():
                self.mappings.put(fixed._replace(born_ns=time_ns, reported_ns=time_ns))
            self._settle(Cause.LOADING, time_ns)
        elif mapping.backing.device:
            # A file's first mapping reserves room for all its segments, and is trimmed at once.
            earlier, self._loaded = self._loaded, mapping
            if not earlier or earlier.backing != mapping.backing:
                return
            first = self.mappings.find(mapping.start)
            if first and first.backing == mapping.backing and mapping.end < first.end:
                self.mappings.remove(mapping.end, first.end, time_ns)
            # Segments aligned to more than a page may have holes between them, of unknown size.
            step = mapping.start - earlier.start
            if (
                not step % _WIDE_ALIGNMENT
                or step - mapping.offset + earlier.offset >= _WIDE_ALIGNMENT
            ):
                self.doubt(Cause.UNFOLLOWED, time_ns, time_ns)

    def call(self, call: Call) -> None:
        time_ns = call.time_ns
        if isinstance(call, Brk):
            end = self._page_up(call.address)
            heap = self.mappings.find(end)
            if heap and heap.backing == HEAP:
                self._cut(end, heap.end, time_ns)
            self._break = end
        elif call.start % self._machine.page_size:
            return  # EINVAL
        elif isinstance(call, Munmap) and call.start + call.length <= self._machine.address_limit:
            self._cut(call.start, self._page_up(call.start + call.length), time_ns)
        else:
            if isinstance(call, Mremap) and call.flags & _MREMAP_FIXED:
                # Whatever lands there must not take the name of what was there.
                start = self._page_up(call.new_start)
                self._cut(start, start + self._page_up(call.new_length), time_ns)
            self.doubt(Cause.UNFOLLOWED, time_ns, time_ns + _CALL_LASTS_NS)

    def begin_looking(self, time_ns: int) -> None:
        if Cause.LOADING in self.doubts and time_ns - self.born_ns < _EXEC_LASTS_NS:
            return
        self._looking_ns, self.is_unchecked = time_ns, False
        if not self._log_is_whole:
            cut = self._cut_under_way
            self._log = [cut[:2]] if cut and time_ns - cut[2] < _CALL_LASTS_NS else []

    def reconcile(self, snapshot: list[Mapping], time_ns: int) -> list[Mapping]:
        """Correct the map from /proc, and return the mappings that this adds.

        The snapshot was read while the process ran, so the changes since it began are played over
        it: each says outright what its range holds, so playing one again does no harm.
        """
        if self._looking_ns is None or self._log is None:
            return []
        truth = AddressSpace()
        for mapping in snapshot:
            truth.put(mapping)
        for change in self._log:
            if isinstance(change, Mapping):
                truth.put(change)
            else:
                truth.remove(*change, time_ns)

        now_ns = self._tick(time_ns)
        # What no event has touched since we began to watch was there all along.
        fills_the_past = self._log_is_whole and list(self.doubts) == [Cause.UNREAD]
        stale = [mapping for mapping in self.mappings if not _holds(truth, mapping)]
        added = []
        for mapping in truth:
            if not _holds(self.mappings, mapping):
                is_old = fills_the_past and mapping.reported_ns == time_ns
                is_old = is_old and not any(_overlap(mapping, other) for other in stale)
                added.append(mapping._replace(born_ns=self.born_ns if is_old else now_ns))
        for mapping in stale:
            self.mappings.remove(mapping.start, mapping.end, now_ns, Ending.CORRECTED)
        for mapping in added:
            self.mappings.put(mapping)

        for cause in list(self.doubts):
            if self._looking_ns >= self._unsure_until_ns or cause in (Cause.UNREAD, Cause.LOADING):
                self._settle(cause, now_ns)
        self._log, self._log_is_whole, self._looking_ns = None, False, None
        return added

    def stand_alone(self) -> None:
        """Report everything that lasts again, with no reference to another space."""
        self._fact = self._fact._replace(parent=None)
        self.mappings.report_all_again()

    def report(self, facts: Facts) -> None:
        id = self._fact.id
        facts.spaces.append(self._fact)
        facts.lifetimes.append((id, self.mappings.take_lifetimes()))
        facts.doubts += self._ended_doubts
        facts.doubts += [Doubt(id, cause, since, FOREVER) for cause, since in self.doubts.items()]
        self._ended_doubts = []


def _holds(space: AddressSpace, mapping: Mapping) -> bool:
    found = space.find(mapping.start)
    return found is not None and found.shows_the_same(mapping)


def _overlap(a: Mapping, b: Mapping) -> bool:
    return a.start < b.end and b.start < a.end
