"""The layouts of each linker and of BOLT, stripped or not, against readelf and objdump."""

import os
import platform
import re
import struct

import pytest

from elf_files import LINKERS, bolted, compile_in, file_offset_of
from harness import PROGRAMS, output, require, require_program

SOURCES = {"a.c": (PROGRAMS / "split.c").read_text()}
INCLUDES = f"-I{PROGRAMS}"
X86_SP, RULE_TERMS = 7, 3


@pytest.fixture(autouse=True)
def on_x86():
    require(platform.machine() == "x86_64", "needs x86_64")
    require_program("readelf")


def link(folder, linker, *flags):
    if linker != "bolt":
        return compile_in(folder, SOURCES, "-O2", INCLUDES, *flags, linker=linker)
    return bolted(compile_in(folder, SOURCES, "-O2", INCLUDES, "-Wl,-q", *flags), "sixty")


def stripped(program):
    require_program("llvm-strip")  # GNU's would rearrange what BOLT has made
    output("llvm-strip", program, "-o", bare := program.with_name("bare"))
    return bare


def functions_of(program):
    rows = re.findall(r": (\w+) +(\d+) FUNC .* \d+ (\S+)", output("readelf", "-sW", program))
    return {name: (int(at, 16), int(size)) for at, size, name in rows if int(size)}


def pushed_at(namer, program, addresses):
    """How far the stack pointer is below the CFA at each, or None where the rule says otherwise."""
    sites = [2 * file_offset_of(program)(address) for address in addresses]
    rules, found = namer.rules(str(program), fd := namer.open(program), sites), []
    os.close(fd)
    while rules:
        kind, count, base, offset = struct.unpack_from("<BxH9xB2xi", rules)
        found.append(offset if (kind, base) == (RULE_TERMS, X86_SP) else None)
        rules = rules[20 + 8 * count :]
    return found


LAYOUTS = [(linker, flags) for linker in (*LINKERS, "bolt") for flags in ("-pie", "-no-pie")]
LAYOUTS += [("bfd", "-Wl,-z,noseparate-code"), ("lld", "-Wl,--no-rosegment"), ("mold", "-static")]


@pytest.mark.parametrize(("linker", "flags"), LAYOUTS)
def test_functions_are_named_and_stripped_ones_begin_where_readelf_says(
    namer, tmp_path, linker, flags
):
    program = link(tmp_path, linker, flags)
    own = [functions_of(program)[name] for name in ("main", "sixty", "thirty", "ten")]
    offsets = [file_offset_of(program)(at + size - 1) for at, size in own]
    assert [a.symbol for a in namer.look_up(program, offsets)] == ["main", "sixty", "thirty", "ten"]
    offsets = [file_offset_of(bare := stripped(program))(at + size - 1) for at, size in own]
    assert [(a.symbol, a.start) for a in namer.look_up(bare, offsets)] == [
        (None, at) for at, _ in own
    ]


@pytest.mark.parametrize(("linker", "flags"), LAYOUTS)
def test_rules_are_those_that_readelf_lists(namer, tmp_path, linker, flags):
    program = link(tmp_path, linker, flags)
    plain = tmp_path / "program"  # or BOLT's input, whose table has what that did not move
    rows = re.findall(r"(?m)^(\w{16}) rsp\+(\d+)", output("readelf", "-wF", plain))
    start, size = functions_of(plain)["main"]
    expected = {int(at, 16): int(n) for at, n in rows if start <= int(at, 16) < start + size}
    assert len(expected) > 2
    assert pushed_at(namer, stripped(program), expected) == list(expected.values())


def plt_of(program):
    """Yields the address and the text of each instruction."""
    sections = (f"--section={name}" for name in (".plt", ".plt.got", ".plt.sec"))
    listing = output("objdump", "-d", "--no-show-raw-insn", *sections, program)
    for address, text in re.findall(r"(?m)^ +(\w+):\t(.*)", listing):
        yield int(address, 16), text


PLTS = [(linker, f"-Wl,-z,{binding}") for linker in LINKERS for binding in ("lazy", "now")]
PLTS += [("bfd", "-Wl,-z,ibtplt"), ("lld", "-Wl,-z,force-ibt"), ("bolt", "-pie")]


@pytest.mark.parametrize(
    ("linker", "flags"),
    [*PLTS, ("lld", "-Wl,-z,retpolineplt"), ("lld", "-Wl,-z,retpolineplt,-z,now")],
)
def test_each_plt_entry_is_named_after_the_slot_that_it_reads(namer, tmp_path, linker, flags):
    program = stripped(link(tmp_path, linker, flags))
    relocations = re.findall(
        r"(?m)^0*(\w+) +\w+ R_\w+ +\w+ (\w+)", output("readelf", "-rW", program)
    )
    slots = {slot: f"{name}@plt" for slot, name in relocations}
    reads = ((at, re.search(r"# (?:0x)?(\w+)", text)) for at, text in plt_of(program))
    expected = {at: slots[slot[1]] for at, slot in reads if slot and slot[1] in slots}
    answers = namer.look_up(program, list(map(file_offset_of(program), expected)))
    assert len(expected) >= 2
    assert [answer.symbol for answer in answers] == list(expected.values())


@pytest.mark.parametrize("flags", ["-pie", "-no-pie"])
def test_molds_32_bit_entries_have_the_names_of_its_own_symbols(namer, tmp_path, flags):
    program = link(tmp_path, "mold", "-m32", flags)
    expected = re.findall(r"(\w+) t (\w+)\$plt", output("nm", program))
    offsets = [file_offset_of(program)(int(at, 16)) for at, _ in expected]
    assert len(expected) >= 2
    assert [a.symbol for a in namer.look_up(stripped(program), offsets)] == [
        f"{name}@plt" for _, name in expected
    ]


@pytest.mark.parametrize(("linker", "flags"), PLTS)
def test_a_plt_is_unwound_past_all_that_it_has_pushed(namer, tmp_path, linker, flags):
    program = stripped(link(tmp_path, linker, flags))
    code, expected = list(plt_of(program)), {}
    # An entry pushes its number before it goes to the first, except in mold's.
    pushed = 16 if code[0][1].startswith("push") else 8
    for address, text in code:
        if not text.startswith(("nop", "xchg", "int3", "add")):
            expected[address] = pushed
        pushed = 8 if "jmp" in text else pushed + 8 * text.startswith("push")
    assert pushed_at(namer, program, expected) == list(expected.values())
