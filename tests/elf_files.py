"""Builds small programs from source text, and asks the ELF worker what their code is called."""

import re
from functools import cache

from harness import output, require_program

LINKERS = {"bfd": "ld.bfd", "gold": "ld.gold", "lld": "ld.lld", "mold": "ld.mold"}


def compile_in(folder, sources, *flags, compiler="gcc", linker=None, to="program"):
    """Builds a program.

    `sources` is the text of each file by its name, or None for one that is there already.
    """
    require_program(compiler)
    if linker:
        require_program(LINKERS[linker])
        flags = (*flags, f"-fuse-ld={linker}")
    for name, text in sources.items():
        if text is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
    inputs = [folder / name for name in sources if not name.endswith(".h")]
    output(compiler, *inputs, *flags, "-o", folder / to)
    return folder / to


def code_offsets(program):
    """Lists every offset in a program's executable sections."""
    require_program("readelf")
    rows = re.findall(r"PROGBITS +\w+ (\w+) (\w+) \w+ +AX", output("readelf", "-SW", program))
    return [int(at, 16) + into for at, size in rows for into in range(int(size, 16))]


def answers_in(namer, program, lines=False):
    return [answer[:2] for answer in namer.look_up(program, code_offsets(program), lines=lines)]


def names_in(namer, program, containing=""):
    return {name for name, _ in answers_in(namer, program) if name and containing in name}


def name_of_bytes(namer, program, marker):
    """Names the one place where the program has these bytes."""
    data = program.read_bytes()
    assert data.count(marker) == 1
    return namer.look_up(program, [data.index(marker)])[0][0]


@cache
def file_offset_of(program):
    """Returns a function from an address that the program states to its offset, by readelf."""
    require_program("readelf")
    rows = re.findall(r"LOAD +(\w+) (\w+) \w+ (\w+)", output("readelf", "-lW", program))
    loads = [[int(field, 16) for field in row] for row in rows]
    return lambda address: next(
        offset + address - start for offset, start, size in loads if 0 <= address - start < size
    )


def code_addresses(program, functions):
    """Maps each address in these functions to its offset, in their order, without cold parts."""
    rows = re.findall(r"(?m)^(\w+) (\w+) [tT] ([^(\n]+)(?:\(\w*\))?$", output("nm", "-SC", program))
    extents = {name: (int(at, 16), int(size, 16)) for at, size, name in rows}
    offset_of = file_offset_of(program)
    return {
        at + into: offset_of(at + into)
        for at, size in map(extents.get, functions)
        for into in range(size)
    }


def bolted(program, *hot):
    """Has BOLT move these functions of a program that was linked with -q."""
    require_program("llvm-bolt-16")
    profile = program.with_name("profile")
    profile.write_text("no_lbr cpu-clock:\n" + "".join(f"1 {name} 0 100\n" for name in hot))
    output("llvm-bolt-16", program, "-o", result := program.with_name("bolted"), "-data", profile)
    return result
