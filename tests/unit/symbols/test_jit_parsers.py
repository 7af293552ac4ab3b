"""The readers of perf maps, jitdumps and images are right on sound input, and harmless on any."""

import os
import random
import struct
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitdumps import header, load, record
from perfmapd.kernel.files.roots import Root
from perfmapd.model.symbols.jit_symbols import LIMIT
from perfmapd.native.perf_map_watcher import SizeObservation
from perfmapd.recorder.jit.map_file import MapFile
from perfmapd.symbols import anon_elf, debug_files, jitdump
from perfmapd.symbols.elf_headers import Headers
from perfmapd.symbols.perf_map import parse_lines

NAMES = st.binary(min_size=1, max_size=30).map(lambda name: b"f" + name.translate(None, b"\0\n\r"))
FUNCTIONS = st.lists(st.tuples(st.integers(0, 2**47), st.integers(1, 99), NAMES), max_size=12)
FORMATS = [b"%x %x %s\n", b"0x%016x 0x%x %s\r\n", b"  %X\t%X  %s\n", b"\0\0%x %x %s\n\n"]


@given(FUNCTIONS, st.sampled_from(FORMATS))
def test_a_perf_map_reads_back(functions, format):
    assert parse_lines(b"".join(format % function for function in functions)) == (functions, 0)


@pytest.mark.parametrize(
    "line", [b"x", b"10", b"10 zz f", b"-1 2 f", b"1_0 2 f", b"ffffffffffffffff 2 f", b"10 20f."]
)
def test_a_damaged_line_is_counted_and_costs_no_other(line):
    assert parse_lines(b"1 2 a\n%s\n3 4 b" % line) == ([(1, 2, b"a"), (3, 4, b"b")], 1)


def test_a_line_with_no_usable_name_still_ends_the_old_one():
    assert parse_lines(b"1 2\n3 4 " + b"n" * 70_000) == ([(1, 2, None), (3, 4, None)], 2)


@given(st.lists(st.sampled_from([b"0x", b"f" * 15, b"7", b" ", b"\n", b"\r", b"\0", b"\xff"])))
def test_any_bytes_give_lines_that_can_be_stored(parts):
    lines, _ = parse_lines(b"".join(parts))
    assert all(size > 0 and start + size < LIMIT for start, size, _ in lines)


@given(FUNCTIONS, st.lists(st.integers(1, 60)), st.booleans())
def test_a_line_is_stamped_from_its_first_byte_to_its_last(functions, steps, reads_often):
    text, fd = b"".join(FORMATS[0] % f for f in functions), os.memfd_create("map")
    file, batches, writes = MapFile(SizeObservation(fd, 0, 1, 0, 0, 0, 1, 0)), [], []
    for number, step in enumerate([*steps, len(text)], 1):
        writes += [number] * os.write(fd, text[len(writes) : len(writes) + step])
        file.observations.append(
            SizeObservation(fd, 0, 1, len(writes), 0, 10 * number, 10 * number + 1, 0)
        )
        if reads_often or number > len(steps):
            batches += file.read_on(fd)
    os.close(fd)
    expected, at = [], 0
    for function in functions:
        end = at + len(FORMATS[0] % function)
        expected.append((function, 10 * writes[at], 10 * writes[end - 1] + 1))
        at = end
    assert [(line, *batch[:2]) for batch in batches for line in batch.lines] == expected
    assert not file.observations


def read_all(data, steps=()):
    """Reads a jitdump as it grows by these steps, and then whole."""
    size = jitdump.HEADER_SIZE
    reader = jitdump.Reader(jitdump.parse_header(data), lambda n, at: data[at : min(at + n, size)])
    functions = []
    for step in steps:
        functions += reader.read_on(size := min(size + step, len(data)))
    size, reached = len(data), 0
    while reached < reader.offset:
        reached = reader.offset
        functions += reader.read_on(size, is_whole=True)
    return functions, reader


@given(FUNCTIONS, st.sampled_from("<>"), st.lists(st.integers(1, 200)))
def test_a_jitdump_reads_back_however_it_grows(functions, order, steps):
    others = record(order, 4, 0, "3Q", 0, 0, 0) + record(order, 9, 0, "")
    data = header(order) + b"".join(load(order, i, *f) + others for i, f in enumerate(functions))
    expected = [(7, 100 + i, *function, None) for i, function in enumerate(functions)]
    for index, (start, size, name) in enumerate(functions):
        data += record(order, 1, 999, "II5Q", 7, 7, 0, start, 4096, size, index)
        expected += [(7, 999, start, size, None, None), (7, 999, 4096, size, name, None)]
    found, reader = read_all(data + record(order, 3, 0, ""), steps)
    assert (found, reader.damaged, reader.counts[jitdump.CLOSE]) == (expected, 0, 1)


def test_a_long_jitdump_with_a_vast_function_is_read_whole():
    sizes = [3 << 20, *[90] * 30_000]
    data = header("<") + b"".join(load("<", i, 64 * i, n, b"f%d" % i) for i, n in enumerate(sizes))
    assert [f[4] for f in read_all(data)[0]] == [b"f%d" % i for i in range(len(sizes))]


@pytest.mark.parametrize("shift", [0, 0x40])
def test_lines_are_placed_whether_or_not_they_allow_for_perf(shift):
    entries = [(0, 1, b"a.js"), (8, 2, b"\xff"), (20, 9, b"b.js")]
    tail = b"".join(struct.pack("<QII", 4096 + shift + o, n, 0) + f + b"\0" for o, n, f in entries)
    data = header("<") + record("<", 2, 0, "QQ", 4096, 3, tail=tail) + load("<", 0, 4096, 90, b"f")
    lines = read_all(data)[0][0][5]
    places = [jitdump.line_at(lines, offset) for offset in (0, 8, 19, 89)]
    assert places == [("a.js", 1), ("a.js", 2), ("a.js", 2), ("b.js", 9)]


def test_lines_whose_file_names_are_freed_memory_are_dropped():
    tail = (struct.pack("<QII", 4096, 1, 0) + b"wj0\0\0\0\0\0\x0f\xe3/hot.js\0") * 3
    data = header("<") + record("<", 2, 0, "QQ", 4096, 3, tail=tail) + load("<", 0, 4096, 9, b"f")
    functions, reader = read_all(data)
    assert (functions, reader.damaged) == ([(7, 100, 4096, 9, b"f", None)], 1)


@given(FUNCTIONS, st.binary(min_size=1, max_size=80), st.integers(1, 50))
def test_a_damaged_or_torn_record_costs_no_other(functions, junk, cut):
    sound = b"".join(load("<", i, *function) for i, function in enumerate(functions))
    damaged = struct.pack("<IIQ", 0, 0x7FFFFFFF, 1) + b"\x01" * 40 + junk
    found, reader = read_all(header("<") + sound + damaged + sound + load("<", 0, 1, 1, b"f")[:cut])
    assert [function[2:5] for function in found] == 2 * functions
    assert reader.damaged >= 1


@settings(max_examples=300)
@given(FUNCTIONS, st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255))), st.integers(1, 99))
def test_any_jitdump_gives_functions_that_can_be_stored(functions, faults, step):
    lines = record("<", 2, 0, "QQQII", 64, 1, 64, 1, 0, tail=b"a\0") + load("<", 0, 64, 9, b"f")
    moves = record("<", 1, 0, "II5Q", 7, 7, 0, 64, 128, 9, 0)
    body = bytearray(lines + moves + b"".join(load("<", i, *f) for i, f in enumerate(functions)))
    for at, byte in faults:
        body[at % len(body)] = byte
    for _, _, start, size, _, its_lines in read_all(header("<") + body, [step] * 9)[0]:
        assert 0 < size < LIMIT - start
        assert its_lines is None or len(jitdump.line_at(its_lines, 1)) == 2


@pytest.mark.parametrize("flags", ["-shared", "-c", "-shared -m32"])
def test_a_damaged_image_is_refused_or_stays_within_bounds(build, flags):
    original = build("image.c", "-fPIC", "-DNAME=alpha", "-Wl,--build-id", *flags.split())
    chance, base, outcomes = random.Random(3), 1 << 30, set()
    for number in range(1500):
        data = bytearray(original.read_bytes())
        for _ in range(number % 12):
            data[chance.randrange(-min(len(data), 2000), 700)] = chance.choice([0, 1, 64, 255])

        def read(size, address, data=data):
            assert size <= 1 << 22
            part = data[address - base : address - base + size] if address >= base else b""
            return bytes(part).ljust(size, b"\0")

        outcomes.add((image := anon_elf.recognise(read, base)) is None)
        if image:
            assert 0 < image.size <= anon_elf.LARGEST
            assert len(next(image.chunks(read))) == min(image.size, 1 << 20)
        with suppress(ValueError):
            headers = Headers(lambda size, offset, data=data: bytes(data[offset : offset + size]))
            debug_files.debug_file(headers, b"/a", [b"/d"])
            debug_files.shared_file(headers, b"/a", [b"/d"])
    assert outcomes == {True, False}


def test_no_path_leads_out_of_a_root(tmp_path):
    (inside := tmp_path / "root/a").mkdir(parents=True)
    for folder, text in ((tmp_path, "outside"), (tmp_path / "root", "inside")):
        (folder / "file").write_text(text)
    links = {"up": "../../file", "top": "/file", "far": tmp_path / "file", "loop": "loop"}
    for name, target in links.items():
        (inside / name).symlink_to(target)
    with Root() as root:
        os.dup2(handle := os.open(tmp_path / "root", os.O_PATH), root._fd)
        os.close(handle)
        before, found = len(os.listdir("/proc/self/fd")), {}
        for path in (*links, "../../../file", "\0"):
            if fd := root.open(b"/a/" + path.encode(), {os.geteuid()}):
                found[path] = os.read(fd, 9)
                os.close(fd)
        assert found == dict.fromkeys(["up", "top", "../../../file"], b"inside")
        assert len(os.listdir("/proc/self/fd")) == before
