"""An event's attributes, and the layout that they give to its records: see perf_event_open(2)."""

import struct
from array import array
from operator import itemgetter

IP, TID, TIME, ADDR, READ, CALLCHAIN, ID, CPU, PERIOD, STREAM_ID = (1 << bit for bit in range(10))
STACK_USER, IDENTIFIER = 1 << 13, 1 << 16
_SAMPLE_FIELDS = (IDENTIFIER, IP, TID, TIME, ADDR, ID, STREAM_ID, CPU, PERIOD)
_TRAILER_FIELDS = (TID, TIME, ID, STREAM_ID, CPU, IDENTIFIER)
_EXCLUDES_KERNEL, _IS_BY_FREQUENCY, _HAS_TRAILERS, _HAS_CLOCK = 5, 10, 18, 25  # flags
_TRACKING_FLAGS = (8, 9, 13, 17, 23)  # mmap, comm, task, mmap_data, mmap2
_CLOCK_AT, _MONOTONIC = 92, 1
_NAMES = {  # by type, and then by config
    0: "cycles instructions cache-references cache-misses branches branch-misses bus-cycles "
    "stalled-cycles-frontend stalled-cycles-backend ref-cycles",
    1: "cpu-clock task-clock page-faults context-switches cpu-migrations minor-faults major-faults "
    "alignment-faults emulation-faults dummy",
}

# Its ip, pid, tid, time, CPU and period, and its call chain in this machine's byte order.
RawSample = tuple[int, int, int, int, int, int, bytes]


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

        present = [field for field in _SAMPLE_FIELDS if self.fields & field]
        self.id_at = next((8 * present.index(f) for f in (IDENTIFIER, ID) if f in present), None)
        codes = {IP: "Q", TID: "II", TIME: "Q", CPU: "I4x", PERIOD: "Q"}
        self._head = struct.Struct(order + "".join(codes.get(field, "8x") for field in present))
        # Those that it has come first, and then a default for each that it may lack.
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
        if self.fields & CALLCHAIN:
            at += self._read_bytes(body, at) if self.fields & READ else 0
            if (end := at + 8 + 8 * self._word(body, at)) > len(body):
                raise struct.error
            chain = body[at + 8 : end]
            if self._order == ">":
                (words := array("Q", chain)).byteswap()
                chain = words.tobytes()
        ip, pid, tid, time_ns, cpu, period = self._pick(fields + self._defaults)
        return ip, pid, tid, time_ns, cpu, period, chain

    def trailing(self, body: bytes, field: int) -> int | None:
        """Reads TIME, CPU, ID or IDENTIFIER from a record that is not a sample, if it has that."""
        if len(body) < self.trailer_bytes:
            raise struct.error
        if field not in self._from_end:
            return None
        code = self._order + ("I" if field == CPU else "Q")
        return int(struct.unpack_from(code, body, len(body) - self._from_end[field])[0])
