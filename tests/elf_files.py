"""Builds small programs from source text, and asks the ELF worker what their code is called."""

import re

from harness import output, require_program

LINKERS = {"bfd": "ld.bfd", "gold": "ld.gold", "lld": "ld.lld", "mold": "ld.mold"}


def compile_in(folder, sources, *flags, compiler="gcc", linker=None, to="program"):
    """`sources` is the text of each file by its name, or None for one that is there already."""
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
    """Every offset in its executable sections."""
    require_program("readelf")
    rows = re.findall(r"PROGBITS +\w+ (\w+) (\w+) \w+ +AX", output("readelf", "-SW", program))
    return [int(at, 16) + into for at, size in rows for into in range(int(size, 16))]


def answers_in(namer, program, lines=False):
    return namer.look_up(program, code_offsets(program), lines=lines)


def names_in(namer, program, containing=""):
    return {name for name, _ in answers_in(namer, program) if name and containing in name}


def name_of_bytes(namer, program, marker):
    """The name of the one place where the program has these bytes."""
    data = program.read_bytes()
    assert data.count(marker) == 1
    return namer.look_up(program, [data.index(marker)])[0][0]
