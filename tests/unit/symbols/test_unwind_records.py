"""A jitdump's unwinding records, from the file to the unwinder's request."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jitdumps import header, load, record
from perfmapd.model.symbols.jit_symbols import JitSymbolTable
from perfmapd.recorder.jit import unwind_records
from perfmapd.recorder.jit.programs import Program
from perfmapd.recorder.jit.unwind_records import Load, UnwindRecords
from perfmapd.symbols import jitdump

EH_FRAME = struct.pack("<II", 12, 0) + b"\x01zR\0\x01\x78\x10\x01"
EH_FRAME_HDR = b"\x01\x1b\x03\x3b" + b"\xf0" * 16


def unwinding(data):
    return record(
        "<", 4, 0, "3Q", len(data), len(EH_FRAME_HDR), 0, tail=data + bytes(-len(data) % 8)
    )


def eh_frames_by_name(body, step=1 << 20):
    data = header("<") + body
    reader = jitdump.Reader(jitdump.parse_header(data), lambda n, at: data[at : at + n])
    found = {}
    for size in range(jitdump.HEADER_SIZE, len(data) + step, step):
        for function in reader.read_on(min(size, len(data))):
            found[function[4]] = reader.eh_frames.get(function)
    return found


def program(parent=None, forked_ns=0):
    return Program(JitSymbolTable(1, 7, None, forked_ns, forked_ns), None, parent, 7, 7, None)


@given(st.sampled_from([EH_FRAME + EH_FRAME_HDR, EH_FRAME_HDR + EH_FRAME]), st.integers(1, 300))
def test_an_unwinding_record_applies_to_the_next_load_alone(data, step):
    body = unwinding(data) + load("<", 0, 64, 9, b"first") + load("<", 1, 128, 9, b"second")
    body += unwinding(data) + load("<", 2, 192, 0, b"empty") + load("<", 3, 192, 9, b"third")
    body += unwinding(EH_FRAME_HDR) + load("<", 4, 256, 9, b"as V8's")
    expected = {b"first": EH_FRAME, b"second": None, b"third": None, b"as V8's": None}
    assert eh_frames_by_name(body, step) == expected


@given(st.integers(0, 2**64 - 1) | st.integers(0, 99), st.integers(0, 99), st.binary(max_size=60))
def test_any_unwinding_record_costs_no_load(size, header_size, data):
    body = record("<", 4, 0, "3Q", size, header_size, 0, tail=data) + load("<", 0, 64, 9, b"f")
    assert (eh_frames_by_name(body)[b"f"] or b"") in data


def test_a_load_with_no_record_hides_the_record_that_it_covers():
    records, own = UnwindRecords(), program()
    records.add(own, [Load(100, 50, 1, b"old"), Load(120, 10, 2, None)])
    found = [records.find(own, address) for address in (99, 100, 125, 149, 150)]
    assert found == [None, (100, 50, b"old"), None, (100, 50, b"old"), None]


def test_a_child_inherits_the_records_from_before_its_fork():
    records, parent = UnwindRecords(), program()
    child = program(parent, forked_ns=5)
    records.add(parent, [Load(10, 5, 1, b"kept"), Load(20, 5, 2, b"hid"), Load(30, 5, 9, b"late")])
    records.add(child, [Load(20, 5, 7, None)])
    records.keep_only_for([child])
    assert [records.find(child, at) for at in (10, 20, 30)] == [(10, 5, b"kept"), None, None]
    records.keep_only_for([])
    assert records.find(child, 10) is None


@pytest.mark.parametrize("bound", ["MAX_BYTES", "MAX_BYTES_A_PROGRAM"])
def test_a_record_past_the_bound_is_dropped_and_still_hides_the_old(monkeypatch, bound):
    monkeypatch.setattr(unwind_records, bound, 2000)
    records, own = UnwindRecords(), program()
    records.add(own, [Load(10, 5, 1, b"small"), Load(10, 5, 2, bytes(2000))])
    assert records.find(own, 10) is None
