"""Reads a JVM's generated code: where it lies, and which methods each part of it is of."""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property, lru_cache

from perfmapd.native.elf_reader import marks_in
from perfmapd.native.runtimes.java import LINKED, NO_LINE, UNKNOWN, Step
from perfmapd.runtimes.java.flow import Flow, Stop
from perfmapd.runtimes.java.inlining import Scope, scope_between
from perfmapd.runtimes.java.layout import Fields, Layout
from perfmapd.runtimes.java.machine import MACHINE
from perfmapd.runtimes.java.memory import check
from perfmapd.runtimes.java.streams import Stream

_DEEPEST_INLINING = 128
_ORDINARY_ENTRY = -1  # in the place of a bytecode's index
_LONGEST_SCOPE_HEAD = 15
_LARGEST_CODE, _LARGEST_FRAME, _MAX_SCOPES = 1 << 20, 1 << 20, 16_384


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
        check(abs(self.frame_bytes) <= _LARGEST_FRAME)  # a stub with none may have -8


class CompiledMethod(Blob):
    """An nmethod. Its parts lie within it or, from Java 23, apart."""

    def __init__(self, layout: Layout, version: int, start: int, name: str, fields: Fields) -> None:
        super().__init__(start, name, fields)
        self.is_native = name == "native nmethod"  # the wrapper of a JNI function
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
    def _descriptors(self) -> tuple[Sequence[int], Sequence[int]]:
        """Gives the offset of each pc that is described, in order, and that of its scope."""
        layout = self._layout
        size = layout.size("PcDesc")
        check(layout.offset("PcDesc", "_pc_offset") == 0)
        check(layout.offset("PcDesc", "_scope_decode_offset") == 4 and size >= 8)
        count = (self._pcs.stop - self._pcs.start) // size
        data = layout.memory.read(self._pcs.start, count * size)
        pairs = [pair for pair in struct.iter_unpack(f"<ii{size - 8}x", data) if pair[1] > 0]
        offsets = [pc for pc, _ in pairs]
        check(offsets == sorted(offsets))
        return array("i", offsets), array("i", [scope for _, scope in pairs])

    @cached_property
    def _flow(self) -> tuple[Flow, bool]:
        """Gives its flow, and whether all its code is described, as by -XX:+DebugNonSafepoints."""
        check(len(self.code) <= _LARGEST_CODE)
        code = self._layout.memory.read(self.code.start, len(self.code))
        offsets, stops = self._descriptors[0], []
        for offset in offsets:
            if MACHINE.ends_in_call(code[max(offset - 8, 0) : offset]):
                stops.append(Stop(offset - 1, is_poll=False))
            elif MACHINE.begins_with_poll(code[offset : offset + 4]):
                stops.append(Stop(offset, is_poll=True))
        return Flow(stops, marks_in(code)), len(stops) < 0.9 * len(offsets)

    def is_described(self, pc: int) -> bool:
        pcs, offset = self._descriptors[0], pc - self.code.start
        return offset in pcs[(index := bisect_left(pcs, offset)) : index + 1]

    def step_at(self, pc: int) -> Step:
        """Gives the step across a whole frame. A slow path may have pushed registers below it."""
        if self.is_native:
            return LINKED
        left_bytes = self.frame_bytes - MACHINE.FRAMELESS.frame_bytes
        pushed = self._flow[0].pushed_at(pc - self.code.start, left_bytes)
        if pushed is None:
            return UNKNOWN
        return Step(self.frame_bytes + pushed, has_frame_pointer=True)

    def scope_of_call(self, return_address: int) -> Scope:
        if self.is_described(return_address):
            return self._scope_from(return_address - self.code.start)
        return self.scope_at(return_address - 1)

    def scope_at(self, pc: int) -> Scope:
        """Gives the scope of any instruction, whether or not the JVM has described it."""
        offset = pc - self.code.start
        flow, is_all_described = self._flow
        if is_all_described:  # each description is of the code before it
            scope = self._scope_from(offset + 1)
        else:
            scope = scope_between(flow, offset, self._scope_of_stop)
        return scope or ((self.method, NO_LINE),)

    def _scope_of_stop(self, stop: Stop) -> Scope:
        return self._scope_from(stop.offset + (not stop.is_poll))

    def _scope_from(self, offset: int) -> Scope:
        """Gives the scope of the first described pc from an offset on, or ()."""
        pcs, places = self._descriptors
        index = bisect_left(pcs, offset)
        return _decode_scope(self, places[index]) if index < len(pcs) else ()

    def read_scope(self, place: int) -> tuple[int, int, int]:
        """Gives the place of a scope's caller or 0, its method, and the index of its bytecode."""
        memory = self._layout.memory
        size = min(_LONGEST_SCOPE_HEAD, self._scopes_end - self._scopes - place)
        stream = Stream(memory.read(self._scopes + place, size), self._version)
        caller, number, bytecode = stream.unsigned(), stream.unsigned(), stream.unsigned() - 1
        check(number)
        return caller, memory.word(self._metadata + 8 * (number - 1)), bytecode


@lru_cache(_MAX_SCOPES)
def _decode_scope(blob: CompiledMethod, place: int, depth: int = 0) -> Scope:
    check(depth < _DEEPEST_INLINING)
    caller, method, bytecode = blob.read_scope(place)
    return (*(_decode_scope(blob, caller, depth + 1) if caller else ()), (method, bytecode))
