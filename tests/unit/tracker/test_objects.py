"""Memory objects, in the cases that no one kernel shows."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmapd.kernel import pagemap, proc
from perfmapd.kernel.files.inode_facts import generation_in
from perfmapd.kernel.system import PAGE_SIZE
from perfmapd.model import events as e
from perfmapd.model.mapping import ANONYMOUS, Backing
from perfmapd.query.memory.data_sources import format_data_source
from perfmapd.query.methods.memory.pages import node_of
from perfmapd.recorder.procfs.reader import ProcfsReader
from stored import PAGE, Stored, fork, launch, mmap, munmap, pages

RW, SHARED_RW = 3, 11
POOL = Backing(30, 2, b"/dev/shm/pool (deleted)")


@pytest.fixture
def stored(tmp_path):
    return Stored(tmp_path)


def found(time, pid, *mappings):
    return e.SnapshotBegin(time, pid), e.Snapshot(time + 1, pid, list(mappings), {pid: "p"})


def test_a_file_whose_generation_was_hidden_is_known_again_while_it_is_mapped(stored):
    told = POOL._replace(stamp=77)
    stored.feed(*found(10, 1, pages(1, 2, 11, POOL, SHARED_RW)), *launch(20, 2))
    stored.feed(mmap(30, 2, 5, 6, told, SHARED_RW), munmap(40, 1, 1, 2), munmap(41, 2, 5, 6))
    stored.feed(mmap(50, 2, 7, 8, told, SHARED_RW))
    assert stored.object_at(1, 1, 35) == stored.object_at(2, 5, 35) == stored.object_at(2, 7, 55)


def test_the_inode_number_of_an_unmapped_file_may_be_another_files(stored):
    stored.feed(*found(10, 1, pages(1, 2, 11, POOL, SHARED_RW)), munmap(20, 1, 1, 2))
    stored.feed(mmap(30, 1, 1, 2, POOL._replace(stamp=77), SHARED_RW))
    assert stored.object_at(1, 1, 15).id != stored.object_at(1, 1, 35).id


@pytest.mark.parametrize("path", [b"anon_inode:[perf_event]", b"/dev/dri/card0"])
def test_two_mappings_of_a_device_are_not_taken_for_the_same_memory(stored, path):
    device = Backing(15, 9, path)
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 2, device, 11), mmap(30, 1, 5, 6, device, 11))
    one, other = stored.object_at(1, 1, 40), stored.object_at(1, 5, 40)
    assert (one.kind, one.id == other.id) == ("device", False)


def test_a_mapping_that_may_have_been_replaced_unseen_has_no_object(stored):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 2), mmap(21, 1, 5, 6), e.Overflow(100, 200))
    stored.feed(*found(300, 1, pages(1, 2, 301)))
    regions, processes = stored.regions()
    known = [[bool(regions.at(processes, 1, t, n * PAGE)) for n in (1, 5)] for t in (50, 150)]
    assert known == [[True, True], [True, False]]


def test_a_prctl_name_covers_its_memory_from_the_start_and_wherever_it_goes(stored):
    def named(time, name):
        return found(
            time,
            1,
            pages(1, 3, time + 1, ANONYMOUS, RW),
            pages(3, 5, time + 1, Backing(0, 0, name), RW),
        )

    stored.feed(*launch(10, 1), mmap(20, 1, 1, 5, ANONYMOUS, RW), *named(100, b"[anon:young]"))
    stored.feed(*named(200, b"[anon:old]"), mmap(300, 1, 3, 5, ANONYMOUS, 1))
    regions, processes = stored.regions()
    objects = [regions.at(processes, 1, t, n * PAGE).object for t in (50, 350) for n in (2, 3)]
    assert [o.name for o in objects] == ["[anon]", "[anon:young]", "[anon]", "[anon:old]"]
    assert len({o.id for o in objects}) == 1
    stored.rotate()
    stored.feed(fork(400, 1, 2), e.Moved(500, 2, 2, 3 * PAGE, PAGE, 9 * PAGE, PAGE))
    stored.feed(munmap(600, 1, 3, 5), mmap(700, 1, 3, 5, ANONYMOUS, RW))
    assert [stored.object_at(*at, 800).name for at in ((2, 9), (1, 3))] == ["[anon:old]", "[anon]"]


def test_proc_is_read_again_only_when_names_have_changed(stored, monkeypatch):
    stored.feed(*launch(10, pid := os.getpid()))
    notes, (maps, stat) = [], proc.maps(pid, [pid])
    procfs = ProcfsReader(
        lambda note, _: notes.append(note),
        stored.tracker,
        has_probe=True,
        seeks_names=True,
        is_of_cgroup=False,
    )
    for name, looks in ((b"", 0), (b"[anon:a b]", 1), (b"[anon:a b]", 1), (b"[anon:c]", 2)):
        text = b"1000-2000 rw-p 00000000 00:00 0     %s\n%s" % (name, maps)
        monkeypatch.setattr(proc, "maps", lambda *_, text=text: (text, stat))
        procfs.prepare_answer(pid)
        assert sum(note.startswith(b'["snapshot"') for note in notes) == looks


def test_a_stack_pointer_in_memory_with_no_guard_makes_no_stack(stored):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 9, ANONYMOUS, 0), mmap(21, 1, 2, 9, ANONYMOUS, RW))
    stored.feed(mmap(30, 1, 20, 30, ANONYMOUS, RW), mmap(31, 1, 2, 12, ANONYMOUS, RW))
    stored.feed(e.Seen(40, 1, 0, 8 * PAGE), e.Seen(41, 1, 0, 25 * PAGE))
    assert [stored.object_at(1, n, 50).kind for n in (3, 10, 25)] == ["stack", "private", "private"]


@given(st.integers(1, 2**40), st.integers(1, 2**32 - 1))
def test_a_generation_is_read_from_each_filesystems_handle(inode, generation):
    number = [inode % 2**32, inode >> 32]
    for handle in ([generation, *number], [*number, generation], [*number, 5, 0, generation]):
        assert generation_in(handle, inode) == generation
        assert generation_in(handle, inode + 2**41) == 0


def test_a_pfns_node_is_known_unless_nodes_interleave():
    zone = "Node {}, zone   Normal\n  pages free 1\n        spanned  {}\n  start_pfn:     {}\n"
    empty = "Node 0, zone  Movable\n        spanned  0\n"
    zones = pagemap.parse_zones(zone.format(0, 10, 1) + empty + zone.format(1, 10, 8))
    assert [node_of(n * PAGE_SIZE, zones) for n in (2, 9, 12, 30)] == [0, None, 1, None]


@given(st.lists(st.sampled_from(["Node 1, zone", "spanned ", "start_pfn: ", "7", "\n"])))
def test_any_zoneinfo_gives_sound_zones(pieces):
    assert all(start <= end for _, start, end in pagemap.parse_zones("".join(pieces)))


@pytest.mark.parametrize(
    ("bits", "words"),
    [
        (2 | 0x42 << 5 | 0x10 << 19 | 3 << 33, "load, L3 hit, HITM"),
        (2 | 2 << 5 | 13 << 33 | 1 << 37 | 2 << 24, "load, remote RAM hit, locked"),
        (4 | 0xC << 5 | 15 << 33, "store, L1 miss"),
        (1 | 1 << 5 | 1 << 19 | 1 << 24 | 15 << 33, None),
    ],
)
def test_data_sources_are_spelt(bits, words):
    assert format_data_source(bits) == words


def identified(time, pid, mount_namespace):
    identity = e.Identity(
        e.Credentials((0,) * 3, (0,) * 3, True, False), "/", {"mnt": mount_namespace}
    )
    return e.Identified(time, pid, time, 0, 0, "p", identity)


@pytest.mark.parametrize(
    ("device", "generation", "objects"),
    [(40, 9, 3), (7 << 20, 0xABCD1234, 3), (40, 0xABCD1234, 1), (8 << 20, 9, 1)],
    ids=["btrfs", "loop", "tmpfs", "disk"],
)
def test_where_files_have_twins_path_and_mount_namespace_must_agree(
    stored, device, generation, objects
):
    places = {1: (b"/a/data", 70), 2: (b"/a/data", 70), 3: (b"/b/data", 70), 4: (b"/a/data", 71)}
    for pid, (path, namespace) in places.items():
        backing, time = Backing(device, 257, path, generation), 10 * pid
        stored.feed(*launch(time, pid), mmap(time + 2, pid, 1, 2, backing, SHARED_RW))
        stored.feed(identified(time + 3, pid, namespace))
    ids = [stored.object_at(pid, 1, 90).id for pid in places]
    assert (ids[0] == ids[1], len(set(ids))) == (True, objects)
