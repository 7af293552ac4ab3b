"""perf.data files of every layout, made up here, go through the importer and come out the same."""

import struct
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from perfmapd.errors import PerfmapdError
from perfmapd.importer.job import import_file
from perfmapd.sources.directory import DirectorySource

IP, TID, TIME, ADDR, READ, CALLCHAIN, ID, CPU, PERIOD, STREAM_ID = (1 << bit for bit in range(10))
IDENTIFIER, KERNEL, USER = 1 << 16, 2**64 - 128, 2**64 - 512
PID, TEXT, KERNEL_TEXT = 77, 0x400000, 0xFFFFFFFF81000000
EVENTS = ("cycles", "instructions")


class Layout(NamedTuple):
    order: str
    fields: int
    read_format: int
    has_trailers: bool
    is_piped: bool
    is_old: bool
    packed_as: int

    def pack(self, codes, *values):
        return struct.pack(self.order + codes, *values)

    def record(self, kind, body, misc=2):
        return self.pack("IHH", kind, misc, 8 + len(body)) + body

    def _present(self, parts):
        return b"".join(self.pack(*part) for field, part in parts if self.fields & field)

    def other(self, kind, body, time_ns, misc=2):
        body += bytes(-len(body) % 8)
        parts = [(TID, ("II", PID, PID)), (TIME, ("Q", time_ns)), (ID, ("Q", 10))]
        parts += [(STREAM_ID, ("Q", 0)), (CPU, ("II", 0, 0)), (IDENTIFIER, ("Q", 10))]
        return self.record(kind, body + self._present(parts) * self.has_trailers, misc)

    def mmap(self, path, time_ns):
        head = self.pack("II3Q", PID, PID, TEXT, 0x10000, 0)
        if self.is_old:
            return self.other(1, head + path + b"\0", time_ns)
        return self.other(
            10, head + self.pack("IIQQII", 8, 1, len(path), 0, 0, 0) + path + b"\0", time_ns
        )

    def sample(self, time_ns, event, ip, callers, in_kernel):
        times, each = (self.read_format & 3).bit_count(), 1 + (self.read_format & 20).bit_count()
        read = [2, *[9] * (times + 2 * each)] if self.read_format & 8 else [9] * (times + each)
        chain = [KERNEL, ip, USER, *callers] if in_kernel else [USER, ip, *callers]
        parts = [(IDENTIFIER, ("Q", 10 + event)), (IP, ("Q", ip)), (TID, ("II", PID, PID + 1))]
        parts += [(TIME, ("Q", time_ns)), (ADDR, ("Q", 5)), (ID, ("Q", 10 + event))]
        parts += [(STREAM_ID, ("Q", 5)), (CPU, ("II", 3, 0)), (PERIOD, ("Q", 1234))]
        parts += [(READ, (f"{len(read)}Q", *read))]
        parts += [(CALLCHAIN, (f"{len(chain) + 1}Q", len(chain), *chain))]
        return self.record(9, self._present(parts), 1 if in_kernel else 2)

    def file(self, records):
        flags = self.has_trailers << (18 if self.order == "<" else 63 - 18)
        attrs = [
            self.pack("II5Q16x", 0, 64, config, 500, self.fields, self.read_format, flags)
            for config in (0, 1)
        ]
        data, magic = b"".join(records), self.pack("Q", int.from_bytes(b"PERFILE2", "little"))
        if self.packed_as:
            packer = zstandard.ZstdCompressor().compressobj()
            pieces = [
                packer.compress(data[at : at + 100])
                + packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
                for at in range(0, len(data), 100)
            ]
            if self.packed_as == 83:
                pieces = [self.pack("Q", len(p)) + p + bytes(-len(p) % 8) for p in pieces]
            data = b"".join(self.record(self.packed_as, piece) for piece in pieces)
        data = self.record(71, self.pack("Q32x", 24)) + b"\x09" * 24 + data  # a hardware trace
        if self.is_piped:
            told = (self.record(64, attr + self.pack("Q", 10 + n)) for n, attr in enumerate(attrs))
            return magic + self.pack("Q", 16) + b"".join(told) + data
        table = b"".join(attr + self.pack("QQ", 104 + 8 * n, 8) for n, attr in enumerate(attrs))
        sections = self.pack("8Q32x", 104, 80, 120, 160, 280, len(data), 0, 0)
        return magic + sections + self.pack("QQ", 10, 11) + table + data


def _with(fields):
    return sum(fields) | IP | TID | (0 if IDENTIFIER in fields else ID)


OPTIONAL = st.sets(
    st.sampled_from([TIME, ADDR, READ, CALLCHAIN, ID, CPU, PERIOD, STREAM_ID, IDENTIFIER])
)
LAYOUTS = st.builds(
    Layout,
    st.sampled_from("<>"),
    OPTIONAL.map(_with),
    st.integers(0, 31),
    *[st.booleans()] * 3,
    st.sampled_from([0, 81, 83]),
)
ADDRESSES = st.integers(TEXT + 1, TEXT + 0xFFFF)
SAMPLES = st.lists(
    st.tuples(
        st.integers(0, 1), ADDRESSES, st.lists(ADDRESSES, min_size=1, max_size=4), st.booleans()
    ),
    min_size=2,
    max_size=8,
)


def made_up(layout, samples):
    """Makes a perf.data in which, halfway through, another file is mapped over the first."""
    records = [layout.other(3, layout.pack("II", PID, PID) + b"app\0", 0), layout.mmap(b"/old", 0)]
    for index, (event, ip, callers, in_kernel) in enumerate(samples):
        time_ns = 10**10 + index * 10**6
        if index == len(samples) // 2:
            records.append(layout.mmap(b"/newer", time_ns - 1))
        ip += KERNEL_TEXT * in_kernel
        records += [layout.sample(time_ns, event, ip, callers, in_kernel), layout.record(68, b"")]
    return layout.file(records)


def imported(data, *questions):
    with tempfile.TemporaryDirectory() as name:
        path, state, notes = Path(name, "perf.data"), Path(name, "state"), []
        path.write_bytes(data)
        import_file(str(path), state, False, lambda *_: None, notes.append)
        with closing(DirectorySource(state)) as source:
            return "\n".join(notes), *(list(source.rows(*question)) for question in questions)


@settings(max_examples=120)
@given(LAYOUTS, SAMPLES)
def test_every_layout_gives_the_same_samples(layout, samples):
    notes, rows, maps = imported(made_up(layout, samples), ("Samples", {}), ("Maps", {"pid": PID}))
    assert "warning" not in notes
    for index, (row, (event, ip, callers, in_kernel)) in enumerate(zip(rows, samples, strict=True)):
        assert (row["event"], row["tid"], row["comm"]) == (EVENTS[event], PID + 1, "app")
        stack = [ip + KERNEL_TEXT * in_kernel, *(callers if layout.fields & CALLCHAIN else ())]
        assert [int(frame["address"], 16) for frame in row["stack"]] == stack
        assert row["period"] == (1234 if layout.fields & PERIOD else 500)
        assert row["cpu"] == (3 if layout.fields & CPU else 0)
        assert row["time_ns"] == 10**10 + index * 10**6 or not layout.fields & TIME
        path = "/old" if index < len(samples) // 2 else "/newer"
        assert (row["path"], row["symbol"]) == ("[kernel]" if in_kernel else path, None)
    device = None if layout.is_old else "08:01"
    assert [(m["path"], m["perms"], m["device"], m["exact"]) for m in maps] == [
        ("/newer", "r-xp", device, False)
    ]


@settings(max_examples=80)
@given(LAYOUTS, SAMPLES, st.data())
def test_a_file_cut_anywhere_gives_its_first_samples_or_is_refused(layout, samples, data):
    whole = made_up(layout, samples)
    size = data.draw(st.integers(0, len(whole) - 1))
    try:
        notes, rows = imported(whole[:size], ("Samples", {}))
    except PerfmapdError:
        assert size < 280
        return
    assert [int(row["ip"], 16) % KERNEL_TEXT for row in rows] == [
        s[1] for s in samples[: len(rows)]
    ]
    assert "truncated" in notes or layout.is_piped  # a pipe may end between two records


@settings(max_examples=200)
@given(LAYOUTS, SAMPLES, st.randoms())
def test_damage_gives_a_recording_that_answers_or_a_refusal(layout, samples, random):
    damaged = bytearray(made_up(layout._replace(packed_as=random.choice([0, 0, 81])), samples))
    for _ in range(random.randint(1, 6)):
        at = random.randrange(8, len(damaged))
        damaged[at : at + 8] = random.choice([b"\xff" * 8, bytes(8), random.randbytes(8)])
    try:
        _, rows, report = imported(bytes(damaged), ("Samples", {}), ("Report", {}), ("Ps", {}))[:3]
    except PerfmapdError as error:
        assert "\n" in str(error)  # noqa: PT017
    else:
        assert sum(row["self"] for row in report) == len(rows)
