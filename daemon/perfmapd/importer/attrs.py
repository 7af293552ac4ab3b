"""An event's attributes, and the layout that they give to its records: see perf_event_open(2)."""

import struct
from array import array
from operator import itemgetter

from perfmapd.native.samples import DataAccess

IP, TID, TIME, ADDR, READ, CALLCHAIN, ID, CPU, PERIOD, STREAM_ID = (1 << bit for bit in range(10))
RAW, BRANCHES, REGS_USER, STACK_USER, WEIGHT, DATA_SOURCE = (1 << bit for bit in range(10, 16))
IDENTIFIER, TRANSACTION, REGS_INTR, PHYSICAL = (1 << bit for bit in range(16, 20))
CGROUP, PAGE_SIZE, WEIGHT_STRUCT = 1 << 21, 1 << 22, 1 << 24
_SAMPLE_FIELDS = (IDENTIFIER, IP, TID, TIME, ADDR, ID, STREAM_ID, CPU, PERIOD)
_TRAILER_FIELDS = (TID, TIME, ID, STREAM_ID, CPU, IDENTIFIER)
_EXCLUDES_KERNEL, _IS_BY_FREQUENCY, _HAS_TRAILERS, _HAS_CLOCK = 5, 10, 18, 25  # flags
_TRACKING_FLAGS = (8, 9, 13, 17, 23)  # mmap, comm, task, mmap_data, mmap2
_CLOCK_AT, _MONOTONIC = 92, 1
_PRECISION_FLAGS = 15, 16
_MASKS = "72xQQ8xQ"  # those of branches, of the user's registers, and of the interrupt's
_BRANCHES_HAVE_INDEX, _BRANCHES_HAVE_COUNTERS = 1 << 17, 1 << 19
_FAULTS = "page-faults", "minor-faults", "major-faults"
_RAW_TYPE, _BREAKPOINT_TYPE = 4, 5  # the types after these are of PMUs that are found at boot
_UNKNOWN_SOURCE = 1  # PERF_MEM_OP_NA. With 0, a sample is taken for a page fault
_NAMES = {  # by type, and then by config
    0: "cycles instructions cache-references cache-misses branches branch-misses bus-cycles "
    "stalled-cycles-frontend stalled-cycles-backend ref-cycles",
    1: "cpu-clock task-clock page-faults context-switches cpu-migrations minor-faults major-faults "
    "alignment-faults emulation-faults dummy",
}

# Its ABI, which registers it has, their values, the top of its stack, and whether that is cut.
UserStack = tuple[int, int, tuple[int, ...], bytes, bool]
# Its ip, pid, tid, time, CPU and period, and its call chain in this machine's byte order.
RawSample = tuple[int, int, int, int, int, int, bytes, UserStack | None, DataAccess | None]


class _Words:
    """Reads the fields of a sample in turn. Raises struct.error past its end."""

    def __init__(self, body: bytes, at: int, order: str) -> None:
        self._body, self._at, self._order = body, at, order

    def take(self, size: int) -> bytes:
        if (end := self._at + size) > len(self._body):
            raise struct.error
        taken, self._at = self._body[self._at : end], end
        return taken

    def numbers(self, count: int) -> tuple[int, ...]:
        return struct.unpack(f"{self._order}{count}Q", self.take(8 * count))

    def number(self, code: str = "Q") -> int:
        return int(struct.unpack(self._order + code, self.take(struct.calcsize(code)))[0])


class Attr:
    """A perf_event_attr, which decodes that event's records. Its methods raise struct.error."""

    def __init__(self, raw: bytes, order: str) -> None:
        kind, config, rate, self.fields, self._read_format = struct.unpack_from(
            order + "I4x4Q", raw
        )
        (flags,) = struct.unpack_from(order + "Q", raw, 40)

        def has(flag: int) -> bool:  # a big-endian compiler fills a bit field from the top
            return bool(flags >> (flag if order == "<" else 63 - flag) & 1)

        names = _NAMES.get(kind, "").split()
        self.name = names[config] if config < len(names) else f"{kind}:{config:#x}"
        self.frequency: int | None = rate if has(_IS_BY_FREQUENCY) else None
        self.period: int | None = None if has(_IS_BY_FREQUENCY) else rate
        self.is_dummy = self.name == "dummy"
        self.tracks_maps = any(map(has, _TRACKING_FLAGS))
        self.samples_kernel = not has(_EXCLUDES_KERNEL)
        clock = raw[_CLOCK_AT : _CLOCK_AT + 4]
        self.is_monotonic = has(_HAS_CLOCK) and clock == struct.pack(order + "i", _MONOTONIC)
        self._order = order
        self._branch_kinds, self._user_registers, self._other_registers = struct.unpack_from(
            order + _MASKS, raw.ljust(struct.calcsize(_MASKS), b"\0")
        )
        # `perf record -d` asks every event for addresses, and most give none.
        self._fault = self.name if self.name in _FAULTS else None
        is_of_memory = kind == _BREAKPOINT_TYPE or (
            kind >= _RAW_TYPE and any(map(has, _PRECISION_FLAGS))
        )
        self.is_of_data = bool(self.fields & ADDR and (self._fault or is_of_memory))
        self.copies_stacks = bool(self.fields & STACK_USER and self.fields & REGS_USER)

        present = [field for field in _SAMPLE_FIELDS if self.fields & field]
        self.id_at = next((8 * present.index(f) for f in (IDENTIFIER, ID) if f in present), None)
        self._address_at = 8 * present.index(ADDR) if self.is_of_data else 0
        codes = {IP: "Q", TID: "II", TIME: "Q", CPU: "I4x", PERIOD: "Q"}
        self._head = struct.Struct(order + "".join(codes.get(field, "8x") for field in present))
        # `_pick` takes these from the unpacked fields followed by `_defaults`, for those that the
        # event lacks. TID gives two numbers, the pid and the tid, so -TID stands for the second.
        wanted = [IP, TID, -TID, TIME, CPU, PERIOD]
        had = [field for field in wanted if self.fields & abs(field)]
        self._defaults = (0, 2**32 - 1, 2**32 - 1, 0, 0, self.period or 1)
        self._pick = itemgetter(
            *(had.index(f) if f in had else len(had) + at for at, f in enumerate(wanted))
        )
        trailer = [field for field in _TRAILER_FIELDS if self.fields & field and has(_HAS_TRAILERS)]
        self.trailer_bytes = 8 * len(trailer)
        self._from_end = {field: 8 * (len(trailer) - at) for at, field in enumerate(trailer)}

    def _word(self, body: bytes, at: int) -> int:
        return int(struct.unpack_from(self._order + "Q", body, min(at, len(body)))[0])

    def _read_bytes(self, body: bytes, at: int) -> int:
        times, each = (self._read_format & 3).bit_count(), 1 + (self._read_format & 20).bit_count()
        is_group = self._read_format & 8
        return int(8 * (1 + times + each * self._word(body, at) if is_group else times + each))

    def sample(self, body: bytes) -> RawSample:
        fields, at, chain = self._head.unpack_from(body), self._head.size, b""
        at += self._read_bytes(body, at) if self.fields & READ else 0
        if self.fields & CALLCHAIN:
            if (end := at + 8 + 8 * self._word(body, at)) > len(body):
                raise struct.error
            chain, at = body[at + 8 : end], end
            if self._order == ">":
                (words := array("Q", chain)).byteswap()
                chain = words.tobytes()
        ip, pid, tid, time_ns, cpu, period = self._pick(fields + self._defaults)
        stack = access = None
        if self.copies_stacks or self.is_of_data:
            stack = self._user_stack(rest := _Words(body, at, self._order))
            access = (
                self._access(self._word(body, self._address_at), rest) if self.is_of_data else None
            )
        return ip, pid, tid, time_ns, cpu, period, chain, stack, access

    def _user_stack(self, rest: _Words) -> UserStack | None:
        """Reads on from the call chain, to the end of the stack. A kernel thread has none."""
        if self.fields & RAW:
            rest.take(rest.number("I"))
        if self.fields & BRANCHES:
            each = 32 if self._branch_kinds & _BRANCHES_HAVE_COUNTERS else 24
            rest.take(each * rest.number() + 8 * bool(self._branch_kinds & _BRANCHES_HAVE_INDEX))
        abi = rest.number() if self.fields & REGS_USER else 0
        registers = rest.numbers(self._user_registers.bit_count() if abi else 0)
        room = rest.take(rest.number()) if self.fields & STACK_USER else b""
        filled = rest.number() if room else 0
        if not (abi and self.copies_stacks):
            return None
        return abi, self._user_registers, registers, room[:filled], filled >= len(room)

    def _access(self, address: int, rest: _Words) -> DataAccess:
        """Reads on from the stack."""

        def take(field: int) -> int:
            return rest.number() if self.fields & field else 0

        latency = take(WEIGHT | WEIGHT_STRUCT) & 0xFFFFFFFF
        source = take(DATA_SOURCE) or _UNKNOWN_SOURCE
        take(TRANSACTION)
        rest.numbers(self._other_registers.bit_count() if take(REGS_INTR) else 0)
        physical = take(PHYSICAL)
        take(CGROUP)
        page_bits = max(take(PAGE_SIZE).bit_length() - 1, 0)
        if self._fault in ("minor-faults", "major-faults"):
            source = 0
        return DataAccess(
            address, physical, page_bits, self._fault == "major-faults", latency, source
        )

    def trailing(self, body: bytes, field: int) -> int | None:
        """Reads TIME, CPU, ID or IDENTIFIER from a record that is not a sample, if it has that."""
        if len(body) < self.trailer_bytes:
            raise struct.error
        if field not in self._from_end:
            return None
        code = self._order + ("I" if field == CPU else "Q")
        return int(struct.unpack_from(code, body, len(body) - self._from_end[field])[0])
