"""Finds the blob of a JVM's code cache that holds an address: a compiled method, or a stub."""

import struct
from bisect import bisect_left
from functools import cached_property
from typing import NamedTuple

from perfmapd.runtimes.java.layout import Fields, Layout
from perfmapd.runtimes.java.memory import CorruptError, check
from perfmapd.runtimes.java.reclaiming import Reclaiming
from perfmapd.runtimes.java.streams import Stream

_FREE_SEGMENT = 0xFF
_MAP_WINDOW, _MOST_HOPS = 1024, 4096
_MOST_HEAPS, _MOST_BLOBS, _DEEPEST_INLINING = 8, 20_000, 128
_COMPILED = "nmethod", "native nmethod"
_UNLOADED = 3  # and later states, before Java 20
_ORDINARY_ENTRY = -1  # in the place of a bytecode's index
_LONGEST_SCOPE_HEAD = 15


class Blob:
    """Some generated code."""

    def __init__(self, start: int, name: str, fields: Fields) -> None:
        self.start, self.name = start, name
        self.frame_bytes = 8 * fields["_frame_size"]
        if "_code_begin" in fields:
            self.code = range(fields["_code_begin"], fields["_code_end"])
        else:
            self.code = range(start + fields["_code_offset"], start + fields["_data_offset"])
        check(start < self.code.start <= self.code.stop <= start + fields["_size"])


class CompiledMethod(Blob):
    """An nmethod. Its parts lie within it or, from Java 23, apart."""

    def __init__(self, layout: Layout, version: int, start: int, fields: Fields) -> None:
        super().__init__(start, "", fields)
        self._layout, self._version = layout, version
        self.id, self.method = fields["_compile_id"], fields["_method"]
        self.since_ns = 0  # from when no other code can have been in its place
        self.original_pc_offset = fields["_orig_pc_offset"]
        self.is_for_loop = fields["_entry_bci"] != _ORDINARY_ENTRY  # it replaces a running frame
        if "_immutable_data" in fields:
            entry = self.code.start + fields["_verified_entry_offset"]
            handlers = "_deopt_handler_offset", "_deopt_mh_handler_offset"
            self.deoptimisers = [start + fields[handler] for handler in handlers]
            self._scopes = fields["_immutable_data"] + fields["_scopes_data_offset"]
            self._scopes_end = fields["_immutable_data"] + fields["_immutable_data_size"]
            self._pcs = range(
                fields["_immutable_data"] + fields["_scopes_pcs_offset"], self._scopes
            )
            self._metadata = fields["_mutable_data"] + fields["_relocation_size"]
        else:
            entry = fields["_verified_entry_point"]
            self.deoptimisers = [fields["_deopt_handler_begin"], fields["_deopt_mh_handler_begin"]]
            self._scopes = fields["_scopes_data_begin"]
            self._scopes_end = start + fields["_scopes_pcs_offset"]
            self._pcs = range(self._scopes_end, start + fields["_dependencies_offset"])
            self._metadata = start + fields["_metadata_offset"]
        self.entry = fields["_osr_entry_point"] if self.is_for_loop else entry

    @cached_property
    def _descriptors(self) -> tuple[list[int], list[int]]:
        """Gives the offset of each pc that is described, in order, and that of its scope."""
        layout = self._layout
        size = layout.size("PcDesc")
        check(layout.offset("PcDesc", "_pc_offset") == 0)
        check(layout.offset("PcDesc", "_scope_decode_offset") == 4 and size >= 8)
        data = layout.memory.read(
            self._pcs.start, (self._pcs.stop - self._pcs.start) // size * size
        )
        pairs = [pair for pair in struct.iter_unpack(f"<ii{size - 8}x", data) if pair[1] > 0]
        return [pc for pc, _ in pairs], [scope for _, scope in pairs]

    def is_described(self, pc: int) -> bool:
        pcs, offset = self._descriptors[0], pc - self.code.start
        return offset in pcs[(index := bisect_left(pcs, offset)) : index + 1]

    def scopes(self, pc: int) -> list[tuple[int, int]]:
        """Lists the methods at the first described pc from this one on, innermost first.

        Each is its address, and the index of its bytecode.
        """
        pcs, offsets = self._descriptors
        if (index := bisect_left(pcs, pc - self.code.start)) == len(pcs):
            return [(self.method, _ORDINARY_ENTRY)]
        memory, offset = self._layout.memory, offsets[index]
        scopes: list[tuple[int, int]] = []
        while offset:
            check(len(scopes) < _DEEPEST_INLINING)
            size = min(_LONGEST_SCOPE_HEAD, self._scopes_end - self._scopes - offset)
            stream = Stream(memory.read(self._scopes + offset, size), self._version)
            offset, number, bytecode = stream.unsigned(), stream.unsigned(), stream.unsigned() - 1
            check(number)
            scopes.append((memory.word(self._metadata + 8 * (number - 1)), bytecode))
        return scopes


class _Heap(NamedTuple):
    """A part of the code cache. Its map has a byte for each segment: how far back its block is."""

    addresses: range
    segment_map: int
    segment_bits: int


class CodeCache:
    """One JVM's."""

    def __init__(self, layout: Layout, version: int, reclaiming: Reclaiming) -> None:
        self._layout, self._version, self._reclaiming = layout, version, reclaiming
        self._heaps = self._read_heaps()
        self.addresses = range(
            min(heap.addresses.start for heap in self._heaps),
            max(heap.addresses.stop for heap in self._heaps),
        )
        self._known: dict[int, CompiledMethod] = {}  # by their starts
        self._checked: set[int] = set()  # those that have been found there in this epoch

    def _read_heaps(self) -> list[_Heap]:
        layout, memory = self._layout, self._layout.memory
        array = layout.pointer("CodeCache::_heaps")
        count = layout.read("GrowableArrayBase", array)["_len"]
        check(0 < count <= _MOST_HEAPS)
        heaps, items = [], layout.read("GrowableArray<int>", array)["_data"]
        for address in (memory.word(items + 8 * index) for index in range(count)):
            space, segment_map = (
                layout.read("VirtualSpace", address + layout.offset("CodeHeap", name))
                for name in ("_memory", "_segmap")
            )
            bits = layout.read("CodeHeap", address)["_log2_segment_size"]
            check(3 <= bits <= 16)
            addresses = range(space["_low_boundary"], space["_high_boundary"])
            heaps.append(_Heap(addresses, segment_map["_low_boundary"], bits))
        return heaps

    def forget(self) -> None:
        """Has each blob checked again before it is believed."""
        self._checked.clear()

    def _block_of(self, address: int) -> int | None:
        heap = next((heap for heap in self._heaps if address in heap.addresses), None)
        if not heap:
            return None
        index = (address - heap.addresses.start) >> heap.segment_bits
        first, window = index + 1, b""
        for _ in range(_MOST_HOPS):
            if index < first:
                check(index >= 0)
                first = max(index + 1 - _MAP_WINDOW, 0)
                window = self._layout.memory.read(heap.segment_map + first, index + 1 - first)
            if (step := window[index - first]) == _FREE_SEGMENT:
                return None
            if not step:
                return heap.addresses.start + (index << heap.segment_bits)
            index -= step
        raise CorruptError

    def blob_at(self, address: int) -> Blob | None:
        """Gives the live blob whose code holds an address."""
        if (block := self._block_of(address)) is None:
            return None
        start = block + self._layout.size("HeapBlock")
        blob = self._known[start] if start in self._checked else self._read(block, start)
        return blob if blob and address in blob.code else None

    def _read(self, block: int, start: int) -> Blob | None:
        layout = self._layout
        if not layout.read("HeapBlock::Header", block)["_used"]:
            return None
        fields = layout.read("CodeBlob", start)
        if (name := layout.memory.c_string(fields["_name"])) not in _COMPILED:
            return Blob(start, name, fields)
        fields = layout.read("nmethod", start)
        if fields["_state"] >= _UNLOADED or not fields["_method"]:
            return None
        if len(self._known) >= _MOST_BLOBS:
            self._known.clear()
            self._checked.clear()
        earlier = self._known.get(start)
        if not earlier or (earlier.id, earlier.method) != (
            fields["_compile_id"],
            fields["_method"],
        ):
            blob = self._known[start] = CompiledMethod(layout, self._version, start, fields)
            blob.since_ns = self._reclaiming.calm_ns
        self._checked.add(start)
        return self._known[start]
