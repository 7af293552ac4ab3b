"""Lines come from the code that the linker kept, and never from what it discarded."""

import random
import re
from pathlib import Path

import pytest

from elf_files import LINKERS, answers_in, code_offsets, compile_in
from harness import output, require_program

INLINE = "static inline __attribute__((always_inline))"
LIVE = f"""extern volatile int cell;
{INLINE} void inner(void) {{ for (cell = 0; cell < 100; cell++) {{}} }}
__attribute__((noinline)) void live(void) {{ inner(); }}
int main(void) {{ live(); }}
volatile int cell;
#include "dead.h"
"""
# Each of these is long enough to reach the live code from address 0, or from its own offset.
DEAD = f'{INLINE} void never(void) {{ cell++; asm volatile(".skip 64"); }}\n' + "".join(
    f'__attribute__((section(".text.dead"))) void dead{n}(void) {{ {"never(); " * 150} }}\n'
    for n in range(3)
)


def places_in(namer, program, function):
    answers = answers_in(namer, program, lines=True)
    return {
        tuple((name, Path(file).name) for name, file, _ in places)
        for symbol, places in answers
        if symbol == function
    }


def assert_only_live_places(namer, program):
    assert "dead0" not in output("nm", program)
    inlined = (("inner", "a.c"), (None, "a.c"))
    assert places_in(namer, program, "live") - {((None, "a.c"),)} == {inlined}


@pytest.mark.parametrize("linker", LINKERS)
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("version", [4, 5])
def test_a_discarded_function_lends_no_lines(namer, tmp_path, linker, compiler, version):
    flags = ("-O1", f"-gdwarf-{version}", "-Wl,--gc-sections")
    sources = {"a.c": LIVE, "dead.h": DEAD}
    program = compile_in(tmp_path, sources, *flags, compiler=compiler, linker=linker)
    assert_only_live_places(namer, program)


@pytest.mark.parametrize("tombstone", [1, 2**64 - 1, 2**64 - 2])
def test_any_tombstone_is_known(namer, tmp_path, tombstone):
    flags = ("-O1", "-g", f"-Wl,--gc-sections,-z,dead-reloc-in-nonalloc=.debug_*={tombstone:#x}")
    sources = {"a.c": LIVE, "dead.h": DEAD}
    assert_only_live_places(namer, compile_in(tmp_path, sources, *flags, linker="lld"))


@pytest.mark.parametrize("linker", LINKERS)
@pytest.mark.parametrize("size", [1, 20_000])
def test_a_comdat_function_has_the_lines_of_the_copy_that_was_kept(namer, tmp_path, linker, size):
    shared = 'inline __attribute__((noinline)) void shared() {{ asm(".skip {}"); }}\n'
    sources = {
        "a.cpp": shared.format(1) + "void other(); int main() { shared(); other(); }",
        "b.cpp": shared.format(size) + "void other() { shared(); }",
    }
    program = compile_in(tmp_path, sources, "-g", compiler="g++", linker=linker)
    for function, file in (("shared", "a.cpp"), ("main", "a.cpp"), ("other", "b.cpp")):
        assert places_in(namer, program, function) == {((None, file),)}


@pytest.mark.parametrize(
    "flags", ["-gdwarf-2", "-gdwarf-4 -gz", "-gdwarf-5 -gdwarf64", "-g -gz=zlib-gnu"]
)
def test_lines_are_those_that_the_table_lists(namer, build, flags):
    require_program("readelf")
    program = build("split.c", "-pie", "-fuse-ld=bfd", *flags.split())
    rows = re.findall(r" (\d+) +0x(\w+)", output("readelf", "-W", "-wL", program))
    lines = {int(address, 16): int(line) for line, address in rows}
    answers = namer.look_up(program, list(lines), lines=True)
    assert len(lines) > 20
    assert [places[0][2] for _, places, *_ in answers if places] == [
        line for line, (_, places, *_) in zip(lines.values(), answers, strict=True) if places
    ]
    assert sum(bool(places) for _, places, *_ in answers) >= len(lines) - 1


@pytest.mark.parametrize("section", [".debug_line", ".eh_frame"])
def test_a_damaged_table_costs_no_symbols_and_no_worker(namer, build, tmp_path, section):
    chance, program = random.Random(3), build("inlined.c", "-g")
    found = re.search(rf"{section} +\w+ +\w+ (\w+) (\w+)", output("readelf", "-SW", program))
    start, size, offsets = int(found[1], 16), int(found[2], 16), code_offsets(program)
    for number in range(100):
        data = bytearray(program.read_bytes())
        for _ in range(4):
            data[start + chance.randrange(size)] = chance.choice([0, 1, 255, chance.randrange(256)])
        (path := tmp_path / str(number)).write_bytes(data)
        assert "main" in {name for name, *_ in namer.look_up(path, offsets, lines=True)}
    assert not namer._bans
