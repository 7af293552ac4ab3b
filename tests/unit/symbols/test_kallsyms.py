"""Kernel and module names, from the text of /proc/kallsyms."""

from hypothesis import given
from hypothesis import strategies as st

from perfmapd.symbols import kallsyms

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


@given(
    st.binary(max_size=80) | st.text("0f Tx\n", max_size=80).map(str.encode),
    st.integers(0, 2**64 - 1),
)
def test_a_damaged_kernel_table_harms_nothing(text, address):
    assert isinstance(kallsyms.name_at(text, address, kallsyms.Namesakes()), str | None)
