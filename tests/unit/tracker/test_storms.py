"""A storm that is played in C leaves what the same events would, taken one by one."""

import random
import struct
from itertools import accumulate, count

import pytest

from perfmapd.model.bursts import Storm
from perfmapd.model.events import Budget
from perfmapd.model.mapping import EXECUTE, FOREVER
from perfmapd.native import records
from perfmapd.store.journal import decode_events
from perfmapd.store.journal_reader import decode_with_shortcuts
from stored import PAGE, Stored, fork, launch

PAGES = 48
TEXTS = [b"//anon", b"/data", b"/other", b"[heap]", b"[stack]"]
DEVICE = 8 << 20
CEILING = (1 << 47) - PAGE


class Kernel:
    """Enough of one to merge mappings and to know its total. Now and then it misleads."""

    def __init__(self, rng, pid, base, oddity):
        self.rng, self.pid, self.base, self.oddity = rng, pid, base, oddity
        self.pages = {}  # each has its permissions and its text

    def step(self, time):
        rng, pages = self.rng, self.pages
        first = rng.randrange(PAGES)
        span = range(first, min(first + rng.randint(1, 5), PAGES))
        is_odd = rng.random() < self.oddity
        if rng.random() < 0.45:
            for page in span:
                pages.pop(page, None)
            total = PAGE * (len(pages) + is_odd * rng.randrange(2))
            total *= len(span) < 5  # the probe does not always know it
            return self.entry(records.UNMAPPED, 3 if is_odd else 1, 0, time, span, 0, 0, total)
        known = {pages[page][1] for page in span if page in pages}
        text = rng.randrange(5) if is_odd else min(known, default=rng.choice([0, 0, 0, 1]))
        if len(known) > 1 and not is_odd:
            return self.step(time)
        look = (rng.choice([3, 3, 3, 1, 5, 0]) if not text or is_odd else 3, text)
        pages |= dict.fromkeys(span, look)
        low = next(page for page in count(first, -1) if pages.get(page - 1) != look)
        high = next(page for page in count(first) if pages.get(page) != look)
        file = (low * PAGE, text, 1 << 32 | DEVICE) if text in (1, 2) else (self.base, 0, 0)
        return self.entry(records.MMAP, look[0], text, time, range(low, high), *file)

    def entry(self, kind, flags, text, time, span, *rest):
        start, end = (self.base + page * PAGE for page in (span.start, span.stop))
        return records.ENTRY.pack(kind, flags, self.pid, self.pid, text, time, start, end, *rest)


def block(entries):
    ends = struct.pack(f"<{len(TEXTS) + 1}I", len(TEXTS), *accumulate(map(len, TEXTS)))
    return b"".join([ends, *TEXTS, *entries])


def everything(stored, end):
    segment, found = stored.segment, []
    for space in stored.spaces():
        found.append(sorted(segment.history.lifetimes(space.id, False)))
        found.append(sorted(segment.history.lifetimes(space.id, True)))
        assert found[-1] == [life for life in found[-2] if life.mapping.perms & EXECUTE]
        found.append(sorted(segment.history.lifetimes(space.id, False, end // 2, end // 2)))
        found += [
            [*segment.history.changes_in_order(space.id, 0, FOREVER)],
            segment.history.inexact_intervals(space.id),
        ]
    for process in stored.tracker._live.values():
        space = process.space
        found += [[*space.present.mappings], [*space.present.memory], space.present.size]
        found += [space.present.now, space._verified_ns]
    return found


@pytest.mark.parametrize("seed", range(40))
def test_a_storm_played_in_c_leaves_the_same_recording_as_its_events_one_by_one(tmp_path, seed):
    rng, oddity, time = random.Random(seed), [0, 0, 0.002, 0.01][seed % 4], 100
    bases = [1 << 30, CEILING - PAGES * PAGE if seed % 5 == 0 else 1 << 30]
    kernels = [Kernel(rng, pid, base, oddity) for pid, base in enumerate(bases, 1)]
    rivals = {}
    for decode in (decode_events, decode_with_shortcuts):
        (folder := tmp_path / decode.__name__).mkdir()
        rivals[decode] = stored = Stored(folder)
        stored.feed(*launch(1, 1), *launch(3, 2))
    for number in range(8):
        playing = kernels[: rng.randint(1, 2)]
        # The clocks of two CPUs may differ by a hair.
        times = [time := time + rng.randint(-2, 20) for _ in range(rng.randrange(20, 200))]
        plain = block([rng.choice(playing).step(ns) for ns in times])
        more = [fork(time + 5, 1, 10 + number)] * (rng.random() < 0.3)
        if seed % 3 == 0 and number in (2, 5):  # some changes to the first map are left out
            for _ in range(10):
                kernels[0].step(time)
            more += [Budget(time + 6, 1, sheds, False) for sheds in (True, False)]
        commits = rng.random() < 0.5 or number == 7
        for decode, stored in rivals.items():
            (stored.feed if commits else lambda *e, s=stored: s.tracker.apply(e))(
                *decode(plain), *more
            )
    slow, quick = rivals.values()
    assert everything(quick, time) == everything(slow, time)
    assert oddity or quick.segment._db.execute("SELECT count(*) FROM fleeting").fetchone()[0]


def test_a_storm_is_played_in_c_though_its_process_has_been_over_its_budget(tmp_path):
    stored, kernel = Stored(tmp_path), Kernel(random.Random(0), 1, 1 << 30, 0)
    steps = [kernel.step(time) for time in range(100, 400)]
    stored.feed(*launch(1, 1), Budget(100, 1, True, False), Budget(149, 1, False, False))
    for part in (steps[50:100], steps[100:]):  # the first makes its files known
        stored.feed(*decode_with_shortcuts(block(part)))
    assert stored.segment._db.execute("SELECT sum(count) FROM fleeting").fetchone()[0] > 50


def test_a_block_is_cut_at_whatever_is_no_mmap_or_munmap():
    kernel = Kernel(random.Random(0), 1, 1 << 30, 0)
    steps = [kernel.step(time) for time in range(100)]
    exit = records.ENTRY.pack(records.EXIT, 0, 7, 7, 0, 60, 1, 1, 0, 0, 0)
    plain = block([*steps[:40], exit, *steps[40:45], exit, *steps[45:]])
    found = decode_with_shortcuts(plain)
    assert [type(event) is Storm for event in found] == [True, *[False] * 7, True]
    unfolded = [e for event in found for e in (event.events() if type(event) is Storm else [event])]
    assert unfolded == decode_events(plain)


@pytest.mark.parametrize("seed", range(5))
def test_rubbish_is_refused_or_reads_as_events(seed):
    rng = random.Random(seed)
    kernel, refused = Kernel(rng, 1, 1 << 30, 0), 0
    for _ in range(100):
        plain = bytearray(block([kernel.step(time) for time in range(50)]))
        plain[rng.randrange(len(plain))] = rng.randrange(256)
        try:
            found = decode_with_shortcuts(
                bytes(plain[: rng.choice([len(plain), rng.randrange(200)])])
            )
        except ValueError:
            refused += 1
        else:
            assert all([*event.events()] for event in found if type(event) is Storm)
    assert 0 < refused < 100
