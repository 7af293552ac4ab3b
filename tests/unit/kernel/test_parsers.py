"""Every parser gives back what was written, and meets anything else without a crash."""

import importlib
import struct
from contextlib import suppress
from datetime import UTC, datetime, time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import require
from perfmapd.errors import UsageError
from perfmapd.kernel.proc import parse_stat
from perfmapd.kernel.system import parse_cpu_list
from perfmapd.model.mapping import Backing, Mapping
from perfmapd.model.procmaps import format_device, format_path, format_perms, parse_maps
from perfmapd.store.journal import decode_events, snapshot_record
from perfmapd.symbols import kallsyms
from perfmapd.times import SECOND, Ago, Mono, format_duration, parse_duration, parse_time

Btf = importlib.import_module("perfmapd._bpf.btf").Btf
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


def test_a_path_is_spelt_as_proc_spells_it_and_is_valid_text():
    assert format_path(b"/a\nb\xff \xc3\xa9") == "/a\\012b\\xff é"


@given(st.text(max_size=15))
def test_a_process_may_have_any_name(name):
    text = f"12 ({name}) S 34 0 0 0 -1 4 {'0 ' * 12}500 {'0 ' * 5}77 {'0 ' * 18}88 0\n"
    found = parse_stat(text.encode(), 0)
    assert (*found[:3], found.stack_top, found.heap) == (name, 34, True, 77, 88)


def test_cpu_lists_are_expanded():
    assert parse_cpu_list("0-2,8,10-11\n") == [0, 1, 2, 8, 10, 11]
    assert parse_cpu_list("\n") == []


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30s", 30), ("30", 30), ("1.5m", 90), ("1h30m", 5400), ("250ms", 0.25), ("2 min", 120)],
)
def test_durations_are_read_in_each_unit(text, seconds):
    assert parse_duration(text) == seconds * SECOND


def test_durations_are_spelt_for_people():
    assert [format_duration(ns) for ns in (5, 3_040_000, 999_900_000)] == [
        "5 ns",
        "3.04 ms",
        "1000 ms",
    ]


def test_each_form_of_time_is_understood():
    assert parse_time("-5m") == Ago(300 * SECOND)
    assert parse_time("mono:123") == Mono(123)
    assert parse_time("9:05") == time(9, 5)
    assert parse_time("2026-03-01T14:05:00Z") == datetime(2026, 3, 1, 14, 5, tzinfo=UTC)


@given(st.text("0123456789:-+.TZ msonhd", max_size=30) | st.text(max_size=8))
def test_any_time_is_understood_or_refused_with_a_cure(text):
    try:
        assert parse_time(text) is not None
    except UsageError as error:
        assert len(str(error).splitlines()) == 2  # noqa: PT017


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


KALLSYMS = b"""\
0000000000000000 A fixed_percpu_data
ffffffff81000000 T _stext
ffffffff81000000 T startup
ffffffff81000100 T __do_work
ffffffff81000100 T do_work
ffffffff81000200 r not_code
ffffffff81000300 t last
ffffffff81000400 T _etext
ffffffff82000000 D data
ffffffffc0001080 t second\t[wifi]
ffffffffc0001000 T first\t[wifi]
ffffffffc0001010 t $x\t[wifi]
ffffffffc0009000 d table\t[wifi]
ffffffffc0004000 t other\t[disk]
ffffffffc0006000 t bpf_prog_1\t[bpf]
"""


def test_kernel_names_end_with_the_kernels_text():
    text = bytes(kallsyms.core_table(KALLSYMS).text)
    offsets = (-1, 0, 0x1FF, 0x200, 0x3FF, 0x400, 0x1000000)
    names = [
        kallsyms.name_at(text, 0xFFFFFFFF81000000 + offset, kallsyms.Namesakes())
        for offset in offsets
    ]
    assert names == [None, "startup", "do_work", None, "last", None, None]


def test_a_modules_names_end_with_its_last_page():
    (table,) = kallsyms.module_tables(KALLSYMS, {"wifi"}, 4096)
    offsets = (0xFFF, 0x1020, 0x1FFF, 0x2000, 0x4000)
    names = [
        kallsyms.name_at(table.text, 0xFFFFFFFFC0000000 + offset, kallsyms.Namesakes())
        for offset in offsets
    ]
    assert (table.name, names) == ("wifi", [None, "first", "second", None, None])


def test_hidden_kernel_addresses_give_no_table():
    hidden = b"".join(b"0" * 16 + line[16:] for line in KALLSYMS.splitlines(keepends=True))
    assert kallsyms.core_table(hidden) is None
    assert kallsyms.module_tables(hidden, {"wifi"}, 4096) == []


@given(st.sets(st.integers(1, 300), min_size=1), st.integers(0, 310))
def test_searching_a_kernel_table_equals_scanning_it(starts, address):
    text = b"".join(b"%016x T f%d\n" % (start, start) for start in sorted(starts))
    before = [start for start in starts if start <= address]
    expected = f"f{max(before)}" if before and address < max(starts) else None
    assert kallsyms.name_at(text, address, kallsyms.Namesakes()) == expected


@given(st.binary(max_size=80) | st.text("0f Tx\n", max_size=80).map(str.encode), words)
def test_a_damaged_kernel_table_harms_nothing(text, address):
    assert isinstance(kallsyms.name_at(text, address, kallsyms.Namesakes()), str | None)


def test_btf_gives_the_offsets_that_the_abi_fixes():
    require(Path("/sys/kernel/btf/vmlinux").exists(), "needs a kernel with BTF")
    btf = Btf(Path("/sys/kernel/btf/vmlinux").read_bytes())
    assert (btf.offset("list_head", "prev"), btf.offset("timespec64", "tv_nsec")) == (8, 8)
    assert btf.offset("perf_event_attr", "sample_freq") == 16  # in a nameless union
    assert btf.tracepoint_arguments("sys_enter") == 2
    assert btf.parameters("find_vma") == ["mm", "addr"]
    assert (btf.has_name("task_struct"), btf.has_name("task_struc")) == (True, False)


@given(
    st.lists(
        st.sampled_from([0, 1, 2, 3, 4 << 24 | 1, 5 << 24 | 2, 12 << 24, 31 << 24]), max_size=30
    )
)
def test_malformed_btf_is_a_value_error(types):
    size = 4 * len(types)
    data = struct.pack(f"=HBBIIIII{len(types)}I", 0xEB9F, 1, 0, 24, 0, size, size, 5, *types)
    with suppress(ValueError):
        assert Btf(data + b"\0s\0m\0").offset("s", "m") >= 0
    with suppress(ValueError):
        assert {*Btf(data + b"\0s\0m\0").parameters("s")} <= {"", "s", "m"}
