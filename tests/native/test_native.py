"""The C of the recorder, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import re
from functools import cache
from pathlib import Path

import pytest

from frame_shapes import assert_right
from harness import PROGRAMS, ROOT, output, require_program

HERE, NATIVE = Path(__file__).parent, ROOT / "native"
STRICT = ["-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", f"-I{NATIVE}"]
SANITIZE = ["-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
LIBRARIES = ["-pthread", "-ldw", "-lelf", "-liberty", "-lzstd", "-lz"]
CASES = [
    (source.stem, case)
    for source in sorted(HERE.glob("*_test.c"))
    for case in re.findall(r"^ +CASE\((\w+)\)", source.read_text(), re.MULTILINE)
]
# Older sanitizers crash at random under the wider address randomisation of newer kernels.
UNRANDOMISED = "setarch", "-R"


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    require_program("cc")
    folder = tmp_path_factory.mktemp("native")
    output("cc", *STRICT, *SANITIZE, "-c", *NATIVE.glob("*.c"), cwd=folder)

    @cache
    def linked(name):
        parts = HERE / f"{name}.c", *folder.glob("*.o")
        output("cc", *STRICT, *SANITIZE, *parts, *LIBRARIES, "-o", folder / name)
        return folder / name

    return linked


@pytest.mark.parametrize(("program", "case"), CASES)
def test_case(linked, program, case):
    assert output(*UNRANDOMISED, linked(program), case) == "ok\n"


def code_in(maps):
    for span, perms, offset, _, _, *path in map(str.split, maps.read_text().splitlines()):
        if "x" in perms:
            yield from (*span.split("-"), offset, "".join(path))


@pytest.mark.parametrize(
    ("flags", "more_shapes"),
    [
        ("-fomit-frame-pointer", ""),
        ("-mbranch-protection=standard", ",jit_leaf,jit_frame,bare_frame"),
        ("-mbranch-protection=standard -g -fno-asynchronous-unwind-tables -fno-unwind-tables", ""),
    ],
)
def test_arm64_is_unwound_from_any_instruction(linked, tmp_path, flags, more_shapes):
    require_program(compiler := "aarch64-linux-gnu-gcc")
    require_program("qemu-aarch64")
    sources = PROGRAMS / "frames.c", PROGRAMS / "snapshots.c"
    output(compiler, "-O2", "-w", *flags.split(), *sources, "-o", program := tmp_path / "frames")
    shapes = "qsort,signal,plt,kernel,realigned" + more_shapes
    # It takes a signal only between two blocks, so each is made of one instruction.
    stepping = os.environ | {"QEMU_SINGLESTEP": "1", "QEMU_ONE_INSN_PER_TB": "1"}
    emulator = "qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"
    output(*emulator, program, shapes, 0.2, cwd=tmp_path, env=stepping)
    words = set()
    for shape in shapes.split(","):
        files = tmp_path / f"{shape}.stacks", *code_in(tmp_path / f"{shape}.maps")
        rows = list(map(str.split, output(*UNRANDOMISED, linked("walk_test"), *files).splitlines()))
        assert_right(shape, [(row[2:], row[0] == "truncated") for row in rows])
        words.update(word for row in rows for word in row)
    assert {"trampoline", "pthread_getspecific@plt"} <= words
    assert ("signed" in words) == ("branch-protection" in flags)
