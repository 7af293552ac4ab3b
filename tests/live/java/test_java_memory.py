"""A JVM's memory may hold anything. That costs names, and never the reader."""

import random
import signal
from collections import Counter
from pathlib import Path

import pytest

from harness import PIPES, output
from hotspot import VERSIONS, tool
from perfmapd.native._c import lib
from perfmapd.native.runtimes.java import Question, descriptions_of
from perfmapd.runtimes.java.blobs import CompiledMethod
from perfmapd.runtimes.java.jvm import Jvm, UnknownVersionError
from perfmapd.runtimes.java.layout import SYMBOLS
from perfmapd.runtimes.java.memory import CorruptError, Memory, NotUpError


class DamagedMemory(Memory):
    """Spoils a share of what is read. The JVM itself is left as it is."""

    share = 0

    def __init__(self, fd, seed):
        super().__init__(fd)
        self.random = random.Random(seed)

    def read(self, address, size):
        data, pick = bytearray(super().read(address, size)), self.random
        for _ in range(1 + size // 32 if size and pick.random() < self.share else 0):
            data[pick.randrange(size)] = pick.choice([0, 0x7F, 0x80, 0xFF, pick.randrange(256)])
        return bytes(data)


@pytest.fixture(params=VERSIONS)
def idle_jvm(request, spawn, classes):
    """Gives its memory's descriptor, its symbols, and where it may have code."""
    scenes = "Scenes", 0.1, "virtual", "indirect", "wait"
    jvm = spawn(tool(request.param), *classes, *scenes, **PIPES)
    assert "{}\n" in jvm.stdout  # which reads until the scenes are over
    jvm.send_signal(signal.SIGSTOP)
    rows = [line.split() for line in Path(f"/proc/{jvm.pid}/maps").read_text().splitlines()]
    spans = [range(*(int(end, 16) for end in row[0].split("-"))) for row in rows]
    first = next(index for index, row in enumerate(rows) if row[-1].endswith("/libjvm.so"))
    listing = output("nm", "-D", "--defined-only", "--without-symbol-versions", rows[first][-1])
    offsets = {words[2]: int(words[0], 16) for words in map(str.split, listing.splitlines())}
    code = [span[: 512 << 10] for span, row in zip(spans, rows, strict=True) if row[1] == "rwxp"]
    with open(f"/proc/{jvm.pid}/mem", "rb") as memory:
        yield memory.fileno(), {name: spans[first].start + offsets[name] for name in SYMBOLS}, code


def test_damage_to_code_and_classes_costs_single_answers(idle_jvm):
    fd, symbols, code = idle_jvm
    subjects = lib.PM_JAVA_INTERRUPTED, lib.PM_JAVA_RETURN, lib.PM_JAVA_METHOD
    questions = [Question(at, 1, it) for span in code for at in span[::200] for it in subjects]
    _, sites = Jvm(Memory(fd), symbols).look(questions)
    questions = [asked for asked, site in zip(questions, sites, strict=True) if site.frames]
    named = Counter()
    for seed, share in enumerate([0.02, 0.2] * 8):
        jvm = Jvm(memory := DamagedMemory(fd, seed), symbols)
        jvm.look([])
        memory.share = share
        for question in memory.random.sample(questions, 200):
            _, (site,) = jvm.look([question])
            assert site.pack()
            named[share] += bool(descriptions_of([site]))
    assert 0 < named[0.2] < named[0.02] < 8 * 200


def test_damage_to_the_tables_is_refused_with_a_reason(idle_jvm):
    fd, symbols, code = idle_jvm
    outcomes = Counter()
    for seed in range(40):
        memory = DamagedMemory(fd, seed)
        memory.share = 0.01 * (seed % 8)
        try:
            questions = [Question(at, 1, lib.PM_JAVA_INTERRUPTED) for at in code[-1][::4096]]
            outcomes["read"] += all(site.pack() for site in Jvm(memory, symbols).look(questions)[1])
        except (CorruptError, NotUpError, UnknownVersionError):
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) >= 5


class ReloadedMemory(Memory):
    """Shows another class in the place of one, as when it is loaded into memory that was freed."""

    name = b"Scenes"

    def read(self, address, size):
        return super().read(address, size).replace(b"Scenes", self.name)


def test_a_method_that_may_have_been_freed_is_not_remembered(idle_jvm):
    fd, symbols, code = idle_jvm
    finder = Jvm(Memory(fd), symbols)
    blobs = (finder._code.blob_at(at) for span in code for at in span[::64])
    methods = {blob.method for blob in blobs if isinstance(blob, CompiledMethod)}
    address = next(m for m in methods if b"Scenes.count" in finder._methods.at(m).function[1])

    jvm = Jvm(memory := ReloadedMemory(fd), symbols)
    for name in b"Scenes", b"Others":
        memory.name = name
        look, (site,) = jvm.look([Question(address, 1, lib.PM_JAVA_METHOD)])
        assert name + b".count" in descriptions_of([site])
        assert site.until_ns == look.time_ns


class DisorderedMemory(Memory):
    """Shows the descriptors of one compiled method backwards."""

    def __init__(self, fd, descriptors, size):
        super().__init__(fd)
        self.descriptors, self.size = descriptors, size

    def read(self, address, size):
        data = super().read(address, size)
        if address != self.descriptors.start:
            return data
        return b"".join(data[at : at + self.size] for at in range(0, size, self.size)[::-1])


def test_a_method_whose_descriptors_are_out_of_order_is_not_named(idle_jvm):
    fd, symbols, code = idle_jvm
    finder = Jvm(Memory(fd), symbols)
    blobs = {finder._code.blob_at(at) for span in code for at in span[::64]}
    methods = [blob for blob in blobs if isinstance(blob, CompiledMethod)]
    blob = max(methods, key=lambda method: len(method._descriptors[0]))
    asked = [Question(blob.code.start + at, 1, lib.PM_JAVA_RETURN) for at in blob._descriptors[0]]
    assert any(site.frames for site in finder.look(asked)[1])

    memory = DisorderedMemory(fd, blob._pcs, blob._layout.size("PcDesc"))
    assert not any(site.frames for site in Jvm(memory, symbols).look(asked)[1])
