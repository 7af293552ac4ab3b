"""Stripped Go has the names and places that Go's own tools and runtime give."""

import os
import platform
import random
import re
from functools import cache

import pytest

from elf_files import file_offset_of
from harness import BIN, PROGRAMS, output, require, require_program, run

RECENT = BIN.parent / "go/bin/go"
STRIPPED = "-s -w"
EXTERNAL = "-linkmode=external"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def built(go, mode, linker_flags, architecture=""):
        require_program(go)
        program = tmp_path_factory.mktemp("go") / "nested"
        settings = {"GOARCH": architecture, "CC": "gcc", "GOTOOLCHAIN": "local"}
        settings["CGO_ENABLED"] = str(int(EXTERNAL in linker_flags))
        flags = f"-buildmode={mode}", f"-ldflags={linker_flags}", "-o", program
        source = PROGRAMS / "toolchains/nested.go"
        output(go, "build", *flags, source, env=os.environ | settings, timeout=300)
        return program

    return built


def functions_of(go, program):
    """Lists the address, size and name of each of Go's own functions, by `go tool nm`."""
    listed = output(go, "tool", "nm", "-size", "-n", program)
    rows = re.findall(r"(?m)^ *(\w+) +(\d+) [Tt] ((?:main|runtime|strconv)\.[\w.()*]+)$", listed)
    return [(int(at, 16), int(size), name) for at, size, name in rows if int(size) > 8]


@pytest.mark.parametrize(
    ("go", "mode", "flags", "architecture"),
    [
        ("go", "exe", "", ""),
        ("go", "pie", "", ""),
        ("go", "exe", EXTERNAL, ""),
        ("go", "pie", f"{EXTERNAL} -extldflags=-fuse-ld=lld", ""),
        ("go", "exe", "", "arm64"),
        (RECENT, "exe", "", ""),
    ],
)
@pytest.mark.slow
def test_functions_are_those_that_go_tool_nm_lists(namer, built, go, mode, flags, architecture):
    whole = built(go, mode, f"-w {flags}", architecture)
    stripped = built(go, mode, f"{STRIPPED} {flags}", architecture)
    assert "main.outer" not in run("nm", stripped).stdout
    functions, offset_of = functions_of(go, whole), file_offset_of(stripped)
    answers = namer.look_up(stripped, [offset_of(at) for at, _, _ in functions])
    assert len(functions) > 1000
    assert [a.symbol for a in answers] == [name.removesuffix(".abi0") for _, _, name in functions]


@pytest.mark.parametrize(("go", "mode"), [("go", "exe"), ("go", "pie"), (RECENT, "exe")])
def test_the_innermost_place_is_the_one_that_the_runtime_gives(namer, built, go, mode):
    require(platform.machine() == "x86_64", "needs x86_64")
    program, symbols = built(go, mode, f"{STRIPPED} ", ""), built(go, mode, "-w ", "")
    outer = next(at for at, _, name in functions_of(go, symbols) if name == "main.outer")
    rows = [line.split() for line in run(program).stderr.splitlines()]
    rows = [row for row in rows if int(row[3]) > 0]  # the rest is padding
    offsets = [file_offset_of(program)(outer) + int(row[0]) for row in rows]
    answers = namer.look_up(program, offsets, lines=True)
    found = [[a.places[0][0] or a.symbol, a.places[0][1], str(a.places[0][2])] for a in answers]
    assert len(rows) > 400
    assert found == [row[1:] for row in rows]
    chains = {tuple((function, line) for function, _, line in a.places) for a in answers}
    assert (("main.scramble", 14), ("main.twice", 16), (None, 22)) in chains


def test_lines_are_those_that_go_tool_addr2line_gives(namer, built):
    program = built("go", "exe", f"{STRIPPED} ", "arm64")
    functions = functions_of("go", built("go", "exe", "-w ", "arm64"))
    addresses = [at + size // 8 * 4 for at, size, _ in functions]
    theirs = output("go", "tool", "addr2line", program, input="\n".join(map(hex, addresses)))
    answers = namer.look_up(program, list(map(file_offset_of(program), addresses)), lines=True)
    pairs = zip(answers, theirs.splitlines()[1::2], strict=True)
    known = [(answer, place) for answer, place in pairs if not place.endswith(":-1")]
    assert len(known) > 1000
    assert ["{1}:{2}".format(*a.places[0]) for a, _ in known] == [place for _, place in known]


def test_a_damaged_pclntab_costs_no_worker(namer, built, tmp_path):
    chance, program = random.Random(4), built("go", "exe", f"{STRIPPED} ", "")
    found = re.search(r"\.gopclntab +\w+ +\w+ (\w+) (\w+)", output("readelf", "-SW", program))
    start, size, named = int(found[1], 16), int(found[2], 16), []
    offsets = list(range(0x1000, 0x60000, 499))
    for number in range(30):
        data = bytearray(program.read_bytes())
        data[start + 8 + chance.randrange(64)] ^= number % 2 << chance.randrange(8)
        for _ in range(3000):
            data[start + 72 + chance.randrange(size - 72)] = chance.choice([0, 128, 255])
        (path := tmp_path / "damaged").unlink(missing_ok=True)
        path.write_bytes(data)
        named.append(sum(bool(a.symbol) for a in namer.look_up(path, offsets, lines=True)))
        with path.open("rb") as file:
            assert namer.rules(str(number), file.fileno(), [2 * at for at in offsets])
    assert max(named) > 0
    assert not namer._bans
