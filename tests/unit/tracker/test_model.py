"""The tracker against a kernel that is kept page by page, and tells only what the real one does."""

import random
from typing import NamedTuple

import pytest

from perfmapd.model import events as e
from perfmapd.model.changes import Kind
from perfmapd.model.machine import Hook, Machine
from perfmapd.model.mapping import ANONYMOUS, HEAP, SHARED, STACK, Backing, Mapping
from perfmapd.query.memory.reverse_lookup import ReverseLookup
from perfmapd.tracker.tracker import Tracker
from stored import LIB, MS, PAGE, Stored, launch

ROOM = 40  # pages
SEGMENT = Backing(1, 0, b"/SYSV00000000 (deleted)", stamp=9)


class Page(NamedTuple):
    perms: int
    backing: Backing
    index: int  # in the file
    memory: object  # one for each piece of memory that was ever made
    place: int  # in that memory
    is_withheld: bool = False
    was_writable: bool = False


class Kernel:
    def __init__(self, chance):
        self.chance, self.time = chance, 0
        self.spaces = {1: {}}  # by pid; those that share have the same dict
        self.pids = 1

    def step(self):
        self.time += MS
        pid = self.chance.choice(sorted(self.spaces))
        start = self.chance.randrange(1, ROOM)
        span = range(start, start + self.chance.randint(1, 7))
        calls = [self.map] * 5 + [self.unmap, self.protect, self.move] * 3
        calls += [self.grow, self.detach, self.advise, self.fork, self.end]
        return list(self.chance.choice(calls)(pid, self.spaces[pid], span))

    def _total(self, space):
        return len(space) * PAGE

    def _report(self, pid, space, number):
        """Of the whole run of pages that are alike, as if all of them had merged."""

        def alike(other):
            page, found = space[number], space.get(other)
            apart = other - number if page.backing.device else 0
            return found and found[:3] == (page.perms, page.backing, page.index + apart)

        low, high = number, number + 1
        while alike(low - 1):
            low -= 1
        while alike(high):
            high += 1
        perms, backing, index, *_ = space[low]
        self.time += 10
        shown = Mapping(low * PAGE, high * PAGE, index * PAGE, perms, backing, self.time, self.time)
        return e.Mmap(self.time, pid, pid, shown)

    def map(self, pid, space, span):
        backing = self.chance.choice([ANONYMOUS, ANONYMOUS, LIB, SEGMENT])
        perms = self.chance.choice([3, 3, 5]) | (SHARED if backing is SEGMENT else 0)
        if space.keys() & set(span) or self.chance.random() < 0.3:
            yield e.MapFixedBegin(self.time, pid, pid, span.start * PAGE, span.stop * PAGE)
            if self.chance.random() < 0.1:  # it fails, having cleared the way
                size = sum(PAGE for number in span if space.pop(number, None))
                ends = (span.start * PAGE, span.stop * PAGE)
                yield e.ImplicitUnmap(self.time, pid, pid, *ends, size, self._total(space))
                return
        memory = object()
        for place, number in enumerate(span):
            space[number] = Page(perms, backing, place if backing.device else 0, memory, place)
        yield self._report(pid, space, span.start)

    def unmap(self, pid, space, span):
        if [number for number in span if space.pop(number, None)]:
            ends = (span.start * PAGE, span.stop * PAGE)
            yield e.Unmapped(self.time, pid, pid, *ends, Kind.MUNMAP, self._total(space))

    def protect(self, pid, space, span):
        access = self.chance.choice([3, 5])
        for number in span:
            if (page := space.get(number)) and page.perms & 7 != access:
                space[number] = page._replace(perms=page.perms & SHARED | access, was_writable=True)
                yield self._report(pid, space, number)

    def _extend(self, space, end, count):
        last, memory = space[end - 1], object()
        for more in range(1, count + 1):
            index = last.index + more if last.backing.device else 0
            space[end - 1 + more] = last._replace(index=index, memory=memory, place=more)

    def grow(self, pid, space, span):
        if span.start - 1 in space and not space.keys() & set(span):
            self._extend(space, span.start, len(span))
            start, size = (span.start - 1) * PAGE, (len(span) + 1) * PAGE
            yield e.Moved(self.time, pid, pid, start, PAGE, start, size, total=self._total(space))

    def move(self, pid, space, span):
        to, length, keeps = self.chance.randrange(1, ROOM), len(span), self.chance.random() < 0.3
        is_whole = space.keys() >= set(span) and not keeps
        new_length = self.chance.choice([length, self.chance.randint(1, 7)]) if is_whole else length
        if span.start not in space or (to < span.stop and to + new_length > span.start):
            return
        left = object()
        for place, number in enumerate(span):
            if page := space.pop(number, None):
                if place < new_length:
                    space[to + place] = page
                if keeps and page.perms & SHARED:
                    space[number] = page
                elif keeps:
                    space[number] = page._replace(memory=(left, number), place=0)
        if new_length > length:
            self._extend(space, to + length, new_length - length)
        sizes = (span.start * PAGE, length * PAGE, to * PAGE, new_length * PAGE)
        yield e.Moved(self.time, pid, pid, *sizes, keeps, total=self._total(space))

    def detach(self, pid, space, span):
        parts = [n for n, p in space.items() if p.backing is SEGMENT and n - p.index == span.start]
        for number in parts:
            del space[number]
        if parts:
            ends = (span.start * PAGE, 2**47)
            yield e.Detached(self.time, pid, pid, *ends, len(parts) * PAGE, self._total(space))

    def advise(self, pid, space, span):
        withholds = self.chance.random() < 0.6
        for number in space.keys() & set(span):
            space[number] = space[number]._replace(is_withheld=withholds)
        yield e.Advised(self.time, pid, pid, span.start * PAGE, span.stop * PAGE, withholds)

    def fork(self, pid, space, span):
        child = self.pids = self.pids + 1
        shares = self.chance.random() < 0.3
        copy = space if shares else {n: page for n, page in space.items() if not page.is_withheld}
        self.spaces[child] = copy
        if not shares:
            yield e.DupMmap(self.time, pid, pid)
            yield from self.unmap(pid, space, span)  # another thread gets in before FORK
        self.time += 100
        yield e.Fork(self.time, child, child, pid, pid)
        yield e.Forked(self.time, pid, child, shares, total=0 if shares else self._total(copy))

    def end(self, pid, space, span):
        if pid != 1 and len(span) > 2:
            del self.spaces[pid]
            yield e.Exit(self.time, pid, pid, 1)
        elif len(span) == 1:
            self.spaces[pid] = {}
            yield from launch(self.time, pid)


def assert_agrees(stored, time, pid, space, origins):
    instant = stored.instant(pid, time)
    shown = {}
    for m in instant.timeline.mappings_at(time):
        for number in range(m.start // PAGE, m.end // PAGE):
            assert number not in shown
            index = (m.offset - m.start) // PAGE + number if m.backing.device else 0
            shown[number] = (m.perms, m.backing._replace(was_writable=False), index)
    assert shown == {number: page[:3] for number, page in space.items()}
    assert instant.is_exact
    past = ReverseLookup(instant)
    for number, page in space.items():
        # One page of memory has one origin for ever, and no other page ever has it.
        origin = past.origin(number * PAGE)
        assert origins.setdefault((page.memory, page.place), origin) == origin
    pairs = {(page.memory, page.place) for page in space.values()}
    assert len({origins[pair] for pair in pairs}) == len(pairs)


def assert_objects_agree(stored, moments):
    """As a stream of data samples would ask, with now and then one that is out of order."""
    regions, processes = stored.regions()
    for time, pid, space in moments:
        instant, numbers = stored.instant(pid, time), sorted(space)
        traced = regions.of_instant(instant, ReverseLookup(instant), [n * PAGE for n in numbers])
        for number, slow in zip(numbers, traced, strict=True):
            quick, page = regions.at(processes, pid, time, number * PAGE), space[number]
            assert quick[4:9] == slow[4:9]
            if page.backing.device:
                assert number * PAGE - quick.base == page.index * PAGE
            if page.perms & SHARED or page.perms == 3 or page.was_writable:
                assert quick.is_shared == bool(page.perms & SHARED)
        assert not any(
            regions.at(processes, pid, time, n * PAGE) for n in {*range(ROOM)} - {*space}
        )
        regions.forget_ended(time)


@pytest.mark.parametrize("seed", range(40))
def test_every_moment_reads_back_page_by_page_from_its_own_segment_alone(
    seed, tmp_path, monkeypatch
):
    if seed % 2:  # then every space is packed as soon as it rests
        monkeypatch.setattr("perfmapd.tracker.working_set._MAX_UNPACKED", 0)
    chance = random.Random(seed)
    kernel, stored, origins, moments = Kernel(chance), Stored(tmp_path), {}, []
    lateness = [0] * 9 + [5 * MS]

    def check():
        stored.feed()
        assert_objects_agree(stored, sorted(moments, key=lambda m: m[0] + chance.choice(lateness)))
        while moments:
            assert_agrees(stored, *moments.pop(), origins)

    stored.feed(*launch(1, 1))
    for _ in range(250):
        for event in kernel.step():
            stored.tracker.apply([event])
            if chance.random() < 0.05:
                stored.feed()
            elif chance.random() < 0.02:
                check()
                stored.rotate()
        pid = chance.choice(sorted(kernel.spaces))
        moments.append((kernel.time + 1000, pid, dict(kernel.spaces[pid])))
    check()
    assert stored.tracker.total_vm_mismatches == 0


def any_event(chance, time):
    pid, tid, other = (chance.randint(1, 3) for _ in range(3))
    start, size, to, new_size, total = (chance.randrange(12) * PAGE for _ in range(5))
    end, flag, second_flag = start + size, chance.random() < 0.5, chance.random() < 0.2

    def mapping(start):
        backing = chance.choice([ANONYMOUS, HEAP, STACK, LIB, SEGMENT])
        return Mapping(start, start + size + PAGE, 0, chance.choice([3, 5]), backing, time, time)

    return chance.choice(
        [
            *[e.Mmap(time, pid, tid, mapping(start))] * 4,
            e.Unmapped(time, pid, tid, start, end, chance.choice([Kind.MUNMAP, Kind.BRK_SHRANK])),
            *[e.Moved(time, pid, tid, start, size, to, new_size, flag, second_flag, total)] * 2,
            e.Detached(time, pid, tid, start, end, new_size, total),
            e.ImplicitUnmap(time, pid, tid, start, end, new_size, total),
            e.MapFixedBegin(time, pid, tid, start, end, flag),
            e.Advised(time, pid, tid, start, end, flag),
            e.DupMmap(time, pid, tid),
            e.SyscallBegin(time, pid, tid, flag),
            e.Fork(time, other, other, pid, tid),
            e.Forked(time, pid, other, flag, second_flag, end, total),
            e.Exec(time, pid, "program"),
            e.ExecDone(time, pid, start, end, total),
            e.Exit(time, pid, tid, other),
            e.Overflow(time, time + 5),
            e.LostInterval(time, time - 5),
            e.SnapshotBegin(time, pid, flag),
            e.Snapshot(time, pid, [mapping(start), mapping(to)], {pid: "p"}, start, end, other - 1),
            e.Gone(time, pid, flag, time - 5),
        ]
    )


@pytest.mark.parametrize("hook", [*Hook, None])
def test_events_that_make_no_sense_leave_every_space_sound(hook):
    """After a loss, the rest can arrive in any shape."""
    chance, tracker = random.Random(7), Tracker(Machine(hook))
    for time in range(10, 100_000, 10):
        tracker.apply([any_event(chance, time + chance.randrange(-15, 15))])
        for process in tracker._live.values():
            space = process.space.present
            held = [n for m in space.mappings for n in range(m.start, m.end, PAGE)]
            assert held == [n for m in space.memory for n in range(m[0], m[1], PAGE)]
            assert (space.size, held) == (len(held) * PAGE, sorted(set(held)))
        if time % 500 == 0:
            tracker.take_facts()
