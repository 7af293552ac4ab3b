"""The parsers of /proc's files and of the journal give back what was written, and never crash."""

import struct
from contextlib import suppress
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from perfmapd.kernel.proc import parse_stat
from perfmapd.kernel.system import parse_cpu_list
from perfmapd.model.mapping import Backing, Mapping
from perfmapd.model.procmaps import format_device, format_path, format_perms, parse_maps
from perfmapd.store.journal import decode_events, snapshot_record

words = st.integers(0, 2**64 - 1)
paths = st.binary(max_size=30).map(lambda path: b"/" + path.replace(b"\n", b""))


@given(
    words, words, st.integers(0, 15), words, st.integers(0, 2**32 - 1), words, paths | st.just(b"")
)
def test_a_line_of_proc_maps_reads_back(start, end, perms, offset, device, inode, path):
    line = f"{start:08x}-{end:08x} {format_perms(perms)} {offset:08x} "
    line += f"{format_device(device)} {inode}  "
    expected = Mapping(start, end, offset, perms, Backing(device, inode, path), 7, 7)
    assert parse_maps((line.encode() + path + b"\n") * 2, 7) == [expected] * 2


def test_every_line_of_the_kernels_own_maps_is_read():
    text = Path("/proc/self/maps").read_bytes()
    assert len(parse_maps(text, 0)) == text.count(b"\n")


def test_a_path_is_escaped_as_in_proc_and_is_valid_text():
    assert format_path(b"/a\nb\xff \xc3\xa9") == "/a\\012b\\xff é"


@given(st.text(max_size=15))
def test_a_process_may_have_any_name(name):
    text = f"12 ({name}) S 34 0 0 0 -1 4 {'0 ' * 12}500 {'0 ' * 5}77 {'0 ' * 18}88 0\n"
    found = parse_stat(text.encode(), 0)
    assert (*found[:3], found.stack_top, found.heap) == (name, 34, True, 77, 88)


def test_cpu_lists_are_expanded():
    assert parse_cpu_list("0-2,8,10-11\n") == [0, 1, 2, 8, 10, 11]
    assert parse_cpu_list("\n") == []


def journal_block(text, kind=8):
    entry = struct.pack("<HHIIIQ5Q", kind, 0, 0, 0, 0, 99, 0, 0, 0, 0, 0)
    return struct.pack("<II", 1, len(text)) + text + entry


@given(paths, st.text(max_size=15))
def test_a_snapshot_passes_through_the_journal_unchanged(path, comm):
    maps = b"1000-2000 r-xp 00000000 08:01 5 " + path + b"\n"
    (snapshot,) = decode_events(journal_block(snapshot_record(4, maps, {4: comm}, 5, 6, None, {})))
    assert snapshot == (99, 4, parse_maps(maps, 99), {4: comm}, 5, 6, None)


@given(
    st.binary(max_size=200) | st.builds(journal_block, st.binary(max_size=20), st.integers(0, 20))
)
def test_a_malformed_journal_block_is_a_value_error(plain):
    with suppress(ValueError):
        assert isinstance(decode_events(plain), list)
