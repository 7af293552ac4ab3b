"""Maps that are packed, in memory or for the index, come back as they were."""

import random
import struct
import tracemalloc
from contextlib import suppress
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmapd.model import events
from perfmapd.model.mapping import ANONYMOUS, FOREVER, HEAP, Backing, Lifetime, Mapping
from perfmapd.model.packed.columns import pack_columns, unpack_columns
from perfmapd.model.packed.leaves import PackedMappings
from perfmapd.model.packed.sheets import Sheet, extents_in, mappings_in
from perfmapd.store.maps.life_table import LifeTable
from perfmapd.tracker import working_set
from stored import LIB, PAGE, Stored, munmap, pages

COLUMNS = st.lists(
    st.lists(st.integers(0, 2**64 - 1)) | st.lists(st.integers(-(2**63), 2**63 - 1)), max_size=4
)


@given(COLUMNS)
def test_columns_come_back(columns):
    assert unpack_columns(pack_columns(columns)) == columns


@given(COLUMNS, st.integers(0), st.integers(0, 255))
def test_damaged_columns_are_refused_or_read_as_numbers(columns, at, byte):
    packed = bytearray(pack_columns([[1], *columns]))
    packed[at % len(packed)] = byte
    with suppress(ValueError, struct.error):
        assert all(type(n) is int for column in unpack_columns(bytes(packed)) for n in column)


def any_ranges(chance):
    edges = list(accumulate(chance.choice([0, PAGE, PAGE << 30]) + n % 2 * PAGE for n in range(80)))
    return [*zip(edges[::2], edges[1::2], strict=True), (2**64 - 2 * PAGE, 2**64 - PAGE)]


@pytest.mark.parametrize("seed", range(10))
def test_a_sheet_and_a_leaf_come_back(seed):
    chance = random.Random(seed)

    def time():
        return chance.choice([0, 5, chance.randrange(1 << 60)])

    mappings = [
        Mapping(*span, time(), chance.randrange(16), chance.choice([LIB, HEAP]), time(), time())
        for span in any_ranges(chance)
    ]
    extents = [
        (start, end, time(), start - shift, shift, chance.random() < 0.5, time(), abs(shift))
        for start, end in any_ranges(chance)
        for shift in [chance.choice([0, PAGE, -PAGE]) * (0 < start < 1 << 63)]
    ]
    sheet = Sheet.of(mappings, extents)
    assert mappings_in(unpack_columns(sheet.columns), sheet.backings) == mappings
    assert extents_in(unpack_columns(sheet.columns)) == extents
    assert PackedMappings.of(mappings).items() == mappings
    assert all(m.backing is HEAP for m in PackedMappings.of(mappings).items() if m[4] == HEAP)


@pytest.mark.parametrize("seed", range(10))
def test_a_life_table_finds_what_a_scan_does(seed):
    chance = random.Random(seed)
    births = [chance.randrange(1000) for _ in range(chance.randrange(400))]
    lives = [
        Lifetime(pages(n, n + 1, born), chance.choice([FOREVER, born + 1, born + 90]))
        for n, born in enumerate(births)
    ]
    table = LifeTable(lives)
    for since in range(0, 1100, 7):
        until = since + chance.choice([0, 0, 50])
        overlapping = [life for life in lives if life[0].born_ns <= until and life[1] > since]
        assert sorted(table.between(since, until)) == overlapping


def meet(pid, chance):
    """Has a process of 180 mappings found in /proc, wherever its loader put them."""
    base, time = chance.randrange(1 << 34), 10 * pid
    backings = [Backing(8 << 20, n // 5 + 1, b"/lib/%d.so" % (n // 5)) for n in range(179)]
    found = [pages(base + n, base + n + 1, time + 1, b, n % 5) for n, b in enumerate(backings)]
    found.append(pages(base + 200, base + 300, time + 1, ANONYMOUS, 3))
    return events.SnapshotBegin(time, pid), events.Snapshot(time + 1, pid, found, {pid: "idle"})


def test_idle_processes_take_little_memory_and_disk_and_can_still_change(tmp_path, monkeypatch):
    monkeypatch.setattr(working_set, "_MAX_UNPACKED", 0)
    stored, chance, count = Stored(tmp_path), random.Random(1), 100
    tracemalloc.start()
    for pid in range(1, count + 1):
        stored.feed(*meet(pid, chance))
        stored.tracker.take_code()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held / count < 20_000  # as objects they would take 80,000 bytes
    before = stored.spans(7, 5000)
    stored.rotate()
    stored.feed(munmap(6000, 7, *before[3]))
    assert (stored.spans(7, 5999), stored.spans(7, 6000)) == (before, before[:3] + before[4:])
    ((size,),) = stored.segment._db.execute("SELECT sum(length(packed)) FROM bundles")
    assert size / count < 300
