"""Finds the blob of a JVM's code cache that holds an address: a compiled method, or a stub."""

from typing import NamedTuple

from perfmapd.runtimes.java.blobs import Blob, CompiledMethod
from perfmapd.runtimes.java.layout import Layout
from perfmapd.runtimes.java.memory import CorruptError, check
from perfmapd.runtimes.java.reclaiming import Reclaiming

_FREE_SEGMENT = 0xFF
_MAP_WINDOW, _MAX_HOPS = 1024, 4096
_MAX_HEAPS, _MAX_BLOBS = 8, 20_000
_COMPILED = "nmethod", "native nmethod"
_UNLOADED = 3  # and later states, before Java 20


class _Heap(NamedTuple):
    """A part of the code cache. Its map has a byte for each segment: how far back its block is."""

    addresses: range
    segment_map: int
    segment_bits: int


class CodeCache:
    """One JVM's code cache. It keeps the compiled methods that it has read."""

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
        check(0 < count <= _MAX_HEAPS)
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
        for _ in range(_MAX_HOPS):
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
        if len(self._known) >= _MAX_BLOBS:
            self._known.clear()
            self._checked.clear()
        earlier, identity = self._known.get(start), (fields["_compile_id"], fields["_method"])
        if not earlier or (earlier.id, earlier.method) != identity:
            blob = self._known[start] = CompiledMethod(layout, self._version, start, name, fields)
            blob.since_ns = self._reclaiming.calm_ns
        self._checked.add(start)
        return self._known[start]
