"""Code that the kernel generates, as PERF_RECORD_KSYMBOL tells of it."""

import struct
from typing import NamedTuple

KSYMBOL_RECORD = 17
BPF, PROBES = "bpf", "probes"  # the second are the trampolines of ftrace and kprobes
_IS_BPF, _HAS_GONE = 1, 1  # a type, and a flag
_NAME_AT = 16


class KernelSymbol(NamedTuple):
    """One function, or a page of trampolines."""

    start: int
    end: int
    owner: str  # what stands for its binary
    name: str


class SymbolEvent(NamedTuple):
    """A symbol's code has been made, or is about to be freed."""

    time_ns: int
    symbol: KernelSymbol
    has_gone: bool


def trailer_at(body: bytes) -> int:
    """Finds a record's sample_id, which follows the name and need not end the record.

    perf_event_ksymbol_output never resets the size, so with each further listener a record grows by
    the sample_id of the one before. Those bytes hold whatever the ring did.
    """
    name = body[_NAME_AT:].partition(b"\0")[0]
    return _NAME_AT + len(name) // 8 * 8 + 8


def symbol_event(body: bytes, order: str, time_ns: int) -> SymbolEvent:
    """Decodes a record, given without its header. Raises struct.error."""
    start, size, kind, flags = struct.unpack_from(order + "QIHH", body)
    name = body[_NAME_AT:].partition(b"\0")[0].decode(errors="backslashreplace")
    symbol = KernelSymbol(start, start + size, BPF if kind == _IS_BPF else PROBES, name)
    return SymbolEvent(time_ns, symbol, bool(flags & _HAS_GONE))
