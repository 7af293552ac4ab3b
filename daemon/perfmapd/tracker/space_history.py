"""Applies events to one address space, and records when its map may be inexact."""

from enum import Enum, auto

from perfmapd.model import events
from perfmapd.model.bursts import Burst, BurstTally
from perfmapd.model.changes import EVERYTHING, Kind
from perfmapd.model.facts import Cause, Facts, SpaceFact, SpaceNews
from perfmapd.model.inodes import Inodes
from perfmapd.model.machine import Hook, Machine
from perfmapd.model.mapping import ANONYMOUS, EXECUTE, HEAP, SMALLEST_PAGE_BITS, VDSO, Mapping
from perfmapd.tracker.backings import Backings
from perfmapd.tracker.exec_loader import (
    CEILINGS,
    LONGEST_EXEC_NS,
    ExecLoader,
    holds_arguments,
    reaches_a_ceiling,
)
from perfmapd.tracker.inexact_intervals import InexactIntervals
from perfmapd.tracker.labels import Labels
from perfmapd.tracker.races import Races
from perfmapd.tracker.snapshot_merge import Move, SnapshotMerge
from perfmapd.tracker.space import AddressSpace

_UNINHERITED = (b"/[aio]", b"anon_inode:[perf_event]")  # what a kernel may keep from a child
_BRK_SHRANK = Kind.BRK_SHRANK


class Detail(Enum):
    """Which of a space's changes the tracker is told of. A short program's slice has them all."""

    ALL = auto()
    CODE = auto()
    NONE = auto()


class SpaceHistory:
    """One address space over time, checked against the kernel's total_vm and against /proc."""

    __slots__ = (
        *("_copies", "_expected", "_heap_start", "_infers_unmaps", "_known_files", "_last_skew"),
        *("_loader", "_machine", "_merge", "_races", "_skew", "_verified_ns", "backings"),
        *("born_ns", "detail", "id", "inexact_intervals", "is_unchecked", "labels", "met_ns"),
        *("mm_users", "owner", "parent", "present", "total_vm_mismatches"),
    )

    def __init__(
        self,
        machine: Machine,
        inodes: Inodes,
        space: AddressSpace,
        parent: "SpaceHistory | None" = None,
    ) -> None:
        self.present = space
        self.backings, self._known_files = Backings(inodes, space), inodes.settled
        self.labels: Labels = Labels(space, parent.labels if parent else None)
        self.inexact_intervals = InexactIntervals()
        # With no probe nothing is exact, so a guess need not be recorded.
        space.on_guess = self.inexact_intervals.add_guess if machine.hook else None
        # As in a SpaceFact:
        self.id, self.born_ns = 0, space.now
        self.parent: int | None = parent.id if parent else None
        self.met_ns: int = parent.met_ns if parent else 0
        self.owner: int = parent.owner if parent else 0
        self._heap_start: int = parent._heap_start if parent else 0  # with no probe to tell it
        self.detail = Detail.ALL
        self.mm_users: list[int] = []  # the pids that use it, the longest first
        self.total_vm_mismatches = 0  # changes that were noticed but not explained
        self.is_unchecked = True  # something was mapped since the last snapshot began
        self._machine, self._infers_unmaps = machine, not machine.hook
        self._loader: ExecLoader | None = None
        self._merge: SnapshotMerge | None = None
        self._verified_ns = space.now  # when our size last agreed with the kernel's
        self._skew = 0  # what our size has that the kernel's has not
        self._last_skew = 0  # as of the last total_vm mismatch
        self._races = Races()
        # By thread: what its next report is, and the copy that its fork has made.
        self._expected: dict[int, events.MapFixedBegin] = {}
        self._copies: dict[int, SpaceHistory] = {}

    @classmethod
    def fresh(
        cls, machine: Machine, inodes: Inodes, time_ns: int, cause: Cause | None
    ) -> "SpaceHistory":
        """Makes an empty space, which starts inexact for a cause, unless it is to stay empty."""
        history = cls(machine, inodes, AddressSpace(time_ns))
        if not cause:
            return history
        history.inexact_intervals.add(cause, time_ns)
        if cause is Cause.LOADING:
            history._loader = ExecLoader(history.present, machine.hook is Hook.LOCK)
        else:
            history._merge = SnapshotMerge(is_whole=True)
        return history

    def tick(self, time_ns: int) -> int:
        """Gives each change a moment of its own, in order, though CPUs' clocks differ by a hair."""
        space = self.present
        space.now = time_ns = time_ns if time_ns > space.now else space.now + 1
        return time_ns

    def _note(self, step: Mapping | tuple[int, int]) -> None:
        """Tells of a change to any snapshot that is being read, and any call that is under way."""
        if self._merge:
            self._merge.note(step)
        self._races.note(step[:2])

    def mark_inexact(self, cause: Cause, since_ns: int, until_ns: int) -> None:
        since_ns = max(since_ns, self.born_ns)
        if cause not in self.inexact_intervals.open:
            self.present.log_change(since_ns, Kind.LOSS, *EVERYTHING, 0)
            self.total_vm_mismatches += cause is Cause.UNEXPLAINED
        self.inexact_intervals.add(cause, since_ns, until_ns)
        if cause in (Cause.LOSS, Cause.OVER_BUDGET):
            self._expected.clear()
            self._races = Races()

    def on_budget(self, event: events.Budget) -> None:
        if not event.sheds_data:
            self.inexact_intervals.end_shedding(event.pid, event.time_ns)
            return
        self.mark_inexact(Cause.OVER_BUDGET, self.tick(event.time_ns), 0)
        self.inexact_intervals.shedding[event.pid] = event.sheds_code
        if event.sheds_code:
            self.abandon_snapshot()

    def verify(self, total: int) -> None:
        """Checks our size against the kernel's total_vm, which shows up any unreported change."""
        space = self.present
        if not total:
            return
        if space.size - self._skew == total:
            self._verified_ns = space.now
        elif not self.inexact_intervals.open:
            self._last_skew = space.size - total
            self.mark_inexact(Cause.UNEXPLAINED, self._verified_ns + 1, space.now)

    def _end_call(self, tid: int, *ranges: tuple[int, int]) -> None:
        """Ends a thread's call. If another raced it for these ranges, the map is inexact."""
        self._expected.pop(tid, None)
        if self._races.end(tid, ranges):
            self.mark_inexact(Cause.UNEXPLAINED, self.present.now, self.present.now)

    def on_mmap(self, event: events.Mmap) -> None:
        """Applies an MMAP2. This is the hot path, so `tick` is inlined and fields are indexed."""
        space, mapping = self.present, event[3]
        if (time_ns := mapping[5]) > space.now:
            space.now = time_ns
        else:
            mapping = mapping._replace(born_ns=self.tick(time_ns))
        self.is_unchecked = True
        if (backing := mapping[4])[0] and self._known_files.get(backing[1]) != backing:
            mapping = self.backings.identify(mapping, is_new=event[2] in self._expected)
        elif mapping[0] < space.heap[1] or mapping[0] < space.unknown_break[1]:
            mapping = self._with_heap_named(mapping, event[2])
        if self._loader:
            self._load(self._loader, mapping)
        elif self._expected and (expected := self._expected.pop(event[2], None)):
            mapping = self._apply_expected(expected, mapping)
        elif mapping[1] in CEILINGS and holds_arguments(mapping, space):
            return
        else:
            if self._infers_unmaps:
                self._infer_unmap(mapping)
                if backing is HEAP and not self._heap_start:
                    self._heap_start = mapping.start
            space.report(mapping)
        if self._merge or self._races.calls:
            self._note(mapping)

    def _with_heap_named(self, mapping: Mapping, tid: int) -> Mapping:
        """Names a part of the heap, unless a coming snapshot or the brk under way will."""
        expected = self._expected.get(tid)
        is_growth = expected and expected.is_brk and self.present.unknown_break[1]
        if self._infers_unmaps or self.inexact_intervals.open or is_growth:
            return mapping
        return self.present.with_heap_named(mapping)

    def on_burst(self, burst: Burst) -> bool:
        """Applies a burst whose files are known. False if its events must be taken one by one."""
        is_busy = self._loader or self._merge or self._expected or self._races.calls
        if is_busy or self._infers_unmaps or reaches_a_ceiling(burst.touched()):
            return False
        space, is_inexact = self.present, bool(self.inexact_intervals.open)
        before = BurstTally(space.now, space.size - self._skew, self._verified_ns, is_inexact)
        if tally := space.play(burst, before):
            self._verified_ns, self.is_unchecked = tally.verified_ns, True
        return tally is not None

    def _load(self, loader: ExecLoader, mapping: Mapping) -> None:
        loader.before(mapping)
        self.present.report(mapping)
        is_probed = self._machine.hook and Cause.UNPROBED not in self.inexact_intervals.open
        if mapping.backing == VDSO and not is_probed:  # it is mapped last
            self._end_loading(is_wide=mapping.start >> 32 != 0)

    def _end_loading(self, is_wide: bool) -> None:
        now = self.present.now
        if is_wide:
            for fixed in self._machine.fixed:
                self.present.report(fixed._replace(born_ns=now, reported_ns=now))
                self._skew += fixed.end - fixed.start
        self.inexact_intervals.close(Cause.LOADING, now)
        self._loader = None

    def _apply_expected(self, expected: events.MapFixedBegin, mapping: Mapping) -> Mapping:
        """Applies the report of a MAP_FIXED or a brk, whose own range the probe has given."""
        space, start, end = self.present, expected.start, expected.end
        if not mapping.start <= start < end <= mapping.end:
            space.report(mapping)
        elif expected.is_brk:
            # The kernel reports the growth before it moves the break, so not always as the heap.
            self._set_break(space.heap[0] or start, end)
            if mapping.backing is ANONYMOUS:
                mapping = mapping._replace(backing=HEAP)
            space.report(mapping, Kind.BRK_GREW)
        else:
            space.unmap(start, end, Kind.REPLACED)
            space.report(mapping)
        return mapping

    def _set_break(self, start: int, end: int) -> None:
        self.present.heap, self.present.unknown_break = (start, end), (0, 0)
        if self._merge:
            self._merge.heap_end = end

    def _infer_unmap(self, mapping: Mapping) -> None:
        """Unmaps what is reported again unchanged, since such an mprotect would be silent."""
        known = self.present.mappings.find(mapping.start)
        if known and known.perms == mapping.perms and mapping.end <= known.end:
            self.present.unmap(mapping.start, mapping.end, Kind.REPLACED)

    def on_map_fixed_begin(self, event: events.MapFixedBegin) -> None:
        self._expected[event.tid] = event

    def on_attaching(self, event: events.Attaching) -> None:
        self.backings.namespace, self.backings.is_attaching = event.namespace, True

    def on_syscall_begin(self, event: events.SyscallBegin) -> None:
        self._races.begin(event.tid, event.is_brk)

    def on_unmapped(self, event: events.Unmapped) -> None:
        """Applies an unmap. This is the hot path, so `tick` and half of `verify` are inlined."""
        time_ns, _, tid, start, end, kind, total = event
        space = self.present
        space.now = time_ns if time_ns > space.now else space.now + 1
        if kind is _BRK_SHRANK:
            self._set_break(space.heap[0], start)
        space.unmap(start, end, kind)
        if self._merge or self._races.calls:
            self._end_call(tid, (start, end))
            self._note((start, end))
        if space.size - self._skew == total:
            self._verified_ns = space.now
        else:
            self.verify(total)

    def _cut(self, start: int, end: int, kind: Kind) -> None:
        self.present.unmap(start, end, kind)
        self._note((start, end))

    def on_moved(self, event: events.Moved) -> None:
        time_ns, _, tid, start, length, to, new_length, keeps_source, is_unsure, total = event
        space = self.present
        self.tick(time_ns)
        self._end_call(tid, (start, start + length), (to, to + new_length))
        # With no length it makes a second view of shared memory, from its first page on.
        kept = min(length, new_length) or 1 << SMALLEST_PAGE_BITS
        if self._merge:
            self._merge.note(
                Move(start, start + kept, space.parts(start, start + kept), to - start)
            )
        if to != start:
            # Only a move that keeps its size may leave holes, and leave what lies under them.
            if length != new_length:
                self._cut(to, to + new_length, Kind.REPLACED)
            elif self.inexact_intervals.open:
                # We may see holes that are not there. /proc will tell.
                space.unmap(to, to + length, Kind.REPLACED)
                self._races.note((to, to + length))
            self._cut(start + kept, start + length, Kind.MREMAP_SHRANK)
        if abs(to - start) >= kept:
            for part in space.parts(start, start + kept):
                space.move(part, part.start + to - start, keeps_source)
            if not keeps_source:
                self._note((start, start + kept))
        if kept < new_length:
            space.extend(to + kept, to + new_length)
        if self._merge or self._races.calls:
            for mapping in space.parts(to, to + new_length):
                self._note(mapping)
        if is_unsure:
            self.mark_inexact(Cause.UNEXPLAINED, space.now, space.now)
        self.is_unchecked = True
        self.verify(total)

    def on_detached(self, event: events.Detached) -> None:
        self.tick(event.time_ns)
        parts = self.present.segment_at(event.start, event.size)
        if _size(parts) != event.size:
            # The kernel stops short where a segment was grown past its size, or is sealed.
            parts = [(start, min(end, event.end)) for start, end in parts if start < event.end]
        self._end_call(event.tid, *parts)
        for start, end in parts:
            self._cut(start, end, Kind.SHMDT)
        if _size(parts) != event.size:
            self.mark_inexact(Cause.UNEXPLAINED, self.present.now, self.present.now)
        if self._merge and self.inexact_intervals.open:
            self._merge.is_spoilt = True  # we may not know all of its parts
        self.verify(event.total)

    def on_implicit_unmap(self, event: events.ImplicitUnmap) -> None:
        self.tick(event.time_ns)
        self._end_call(event.tid, (event.start, event.end))
        if self._loader:
            self._loader.trim(event.size)
            return
        before = self.present.size
        self._cut(event.start, event.end, Kind.KERNEL_UNMAPPED)
        if self._merge and before - self.present.size < event.size:
            self._merge.is_spoilt = True
        self.verify(event.total)

    def on_advised(self, event: events.Advised) -> None:
        self.present.withhold(event.start, event.end, event.withholds)

    def on_exec_done(self, event: events.ExecDone) -> None:
        self.tick(event.time_ns)
        self.present.heap, self.present.stack_top = (event.heap, event.heap), event.stack_top
        self._end_loading(is_wide=event.stack_top >> 32 != 0)
        self._verified_ns = self.born_ns
        self.verify(event.total)

    @property
    def is_loading(self) -> bool:
        return self._loader is not None

    @property
    def is_about_to_load(self) -> bool:
        return self.is_loading and not self.present.size

    def on_dup_mmap(self, event: events.DupMmap) -> None:
        """Copies the space for a fork. FORK comes later, when other threads may have moved on."""
        self._copies[event.tid] = self._copy(event.time_ns)
        if self._machine.hook is Hook.SYSCALLS:
            self._races.begin(event.tid)

    def _copy(self, time_ns: int) -> "SpaceHistory":
        self.tick(time_ns)
        child = SpaceHistory(self._machine, self.backings.inodes, self.present.copy(), self)
        child._skew = self._skew
        child.inexact_intervals.inherit(self.inexact_intervals, self.present.now)
        if Cause.UNREAD in self.inexact_intervals.open:
            # Our own past is about to be filled in, so the child's cannot refer to it.
            child.stand_alone()
            child._merge = SnapshotMerge(is_whole=True)
        return child

    def fork(self, tid: int, time_ns: int) -> "SpaceHistory":
        """Returns a child's space: the copy from the thread's DupMmap, or else one made now."""
        child = self._copies.pop(tid, None) or self._copy(time_ns)
        now = child.tick(time_ns)
        child.inexact_intervals.inherit(self.inexact_intervals, now)
        child._verified_ns = now - 1
        for start, end in child.present.memory.take_withheld():
            child.present.unmap(start, end, Kind.WITHHELD)
        if self._races.end(tid, [EVERYTHING]) or self._races.calls:
            child.mark_inexact(Cause.UNEXPLAINED, now, now)
        return child

    def forget_fork(self, tid: int, time_ns: int) -> None:
        """Takes a fork whose child shares the space, and so needs no copy."""
        if not self._copies.pop(tid, None):
            self.tick(time_ns)
        self._races.end(tid, ())

    def on_forked(self, event: events.Forked) -> None:
        """Corrects a child's copy of the space by the total_vm and break that the probe saw."""
        space = self.present
        if event.total and (excess := space.size - self._skew - event.total) > 0:
            rings = [m.span for m in space.mappings if m.backing.path.startswith(_UNINHERITED)]
            if _size(rings) == excess:
                for start, end in rings:
                    space.unmap(start, end, Kind.WITHHELD)
        # Its break was copied before the lock was taken, so it may be stale.
        if event.heap_end and space.heap[1] not in (0, event.heap_end):
            self.tick(space.now)
            space.move_break(event.heap_end)
        self.verify(event.total)

    def forget_thread(self, tid: int) -> None:
        self._expected.pop(tid, None)
        self._copies.pop(tid, None)
        self._races.end(tid, ())

    @property
    def _is_only_unread(self) -> bool:
        return list(self.inexact_intervals.open) == [Cause.UNREAD]

    def begin_snapshot(self, time_ns: int) -> None:
        """Starts logging changes, to play over the snapshot, unless that could not be used."""
        if self._loader and time_ns - self.born_ns < LONGEST_EXEC_NS:
            return
        if self.detail is not Detail.ALL or any(self.inexact_intervals.shedding.values()):
            return  # nothing would tell when what it shows had gone
        merge = self._merge
        # With any other cause of inexactness, its log may lack an unmap, and revive the mapping.
        if not (merge and merge.is_whole and self._is_only_unread) or merge.has_overflowed:
            self._merge = merge = SnapshotMerge(is_whole=False)
        merge.read_since_ns, self.is_unchecked = time_ns, False

    def abandon_snapshot(self) -> None:
        self._merge = None

    def reconcile(self, snapshot: events.Snapshot, may_close_intervals: bool) -> list[Mapping]:
        """Corrects the map from /proc, and returns the mappings that this adds."""
        merge, space = self._merge, self.present
        if merge is None or merge.read_since_ns is None:
            return []
        self._merge = None
        if merge.has_overflowed:
            return []
        now, size_before = self.tick(snapshot.time_ns), space.size
        if self._machine.hook and not (space.unknown_break[1] or self.inexact_intervals.open):
            merge.heap_end = space.heap[1]  # no brk has been missed
        if Cause.UNREAD in self.inexact_intervals.open:
            self.met_ns = now
        snapshot = snapshot._replace(mappings=self.backings.identify_found(snapshot.mappings))
        held = list(filter(_is_files_code, space.mappings)) if self._infers_unmaps else []
        # What no event has changed since we began to watch was there all along.
        added = merge.correct(space, snapshot, self.born_ns if self._is_only_unread else None)
        if Cause.UNREAD in self.inexact_intervals.open:
            space.pack_begun()
        self.labels.read(snapshot.mappings, merge.read_since_ns)
        # With no probe, mremap makes no event. It may have been at any time since the last reading.
        if any(_replaces(new, old) for new in added if new.perms & EXECUTE for old in held):
            self.inexact_intervals.add(Cause.LOSS, self._verified_ns)

        # If /proc bears us out, it is the kernel's sum that is off, and it will stay so.
        is_borne_out = (
            Cause.UNEXPLAINED in self.inexact_intervals.open and space.size == size_before
        )
        fixed = sum(m.end - m.start for m in space.mappings.within(1 << 63, EVERYTHING[1]))
        self._skew = self._last_skew if is_borne_out and self._last_skew else fixed
        self._verified_ns, self._last_skew, self._loader = now, 0, None
        if may_close_intervals and not merge.is_spoilt:
            self.inexact_intervals.close_by_snapshot(merge.read_since_ns, now)
        if merge.has_guessed and self._machine.hook:
            self.inexact_intervals.add_guess(now)
        return added

    def stand_alone(self) -> None:
        """Reports everything that lasts again, with no reference to another space."""
        self.parent = None
        self.present.checkpoint()
        self.labels.checkpoint()
        for copy in self._copies.values():
            copy.stand_alone()

    def add_facts_to(self, facts: Facts) -> None:
        heap = self.present.heap[0] or self._heap_start
        facts.spaces.append(
            SpaceFact(self.id, self.parent, self.born_ns, self.met_ns, heap, self.owner)
        )
        if self.detail is Detail.ALL:
            facts.labels += ((self.id, label) for label in self.labels.take())
            facts.news.append(self.present.take_news(self.id))
        elif self.detail is Detail.CODE:
            facts.news.append(_of_code(self.present.take_news(self.id)))
        facts.inexact_intervals += self.inexact_intervals.take(self.id)


def _of_code(news: SpaceNews) -> SpaceNews:
    begun = [mapping for mapping in news.begun if mapping.perms & EXECUTE]
    ended = [(ns, [m for m in mappings if m.perms & EXECUTE]) for ns, mappings in news.ended]
    trails = [(0, trail._replace(changes=b"")) for _, trail in news.trails]
    return SpaceNews(news.space, begun, ended, [], (), trails)


def _is_files_code(mapping: Mapping) -> bool:
    return bool(mapping.perms & EXECUTE and mapping.backing.inode)


def _replaces(new: Mapping, old: Mapping) -> bool:
    """Tells whether `new` shows other bytes than `old` at any address that they both have."""
    start = max(new.start, old.start)
    is_same = new.backing.device_and_inode == old.backing.device_and_inode and new.offset_of(
        start
    ) == old.offset_of(start)
    return start < min(new.end, old.end) and not is_same and not new.is_overlay_of(old)


def _size(ranges: list[tuple[int, int]]) -> int:
    return sum(end - start for start, end in ranges)
