"""The C of the recorder under sanitizers, on this machine and on an emulated arm64."""

import os
import re
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import arm64
from cpython import VERSIONS, cpython
from frame_shapes import assert_right
from harness import PROGRAMS, ROOT, output, require_program

HERE, NATIVE = Path(__file__).parent, ROOT / "native"
SOURCES = sorted(NATIVE.glob("*/*.c"))
STRICT = ["-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror"]
STRICT += [f"-I{NATIVE}", f"-I{NATIVE / 'bpf'}"]
SANITIZE = ["-g1", "-O1", "-fsanitize=undefined", "-fno-sanitize-recover=all"]
LIBRARIES = ["-pthread", "-ldw", "-lelf", "-liberty", "-lzstd", "-lz", "-lZydis"]
CASES = [
    (source.stem, case)
    for source in sorted(HERE.glob("*_test.c"))
    for case in re.findall(r"\bCASE\(\s*(\w+)\)", source.read_text())
]
KNOW_OF_PAGES = "drain_test", "probe_test"
# Older sanitizers crash at random under the wider address randomisation of newer kernels.
UNRANDOMISED = "setarch", "-R"


def linker(folder, *compiler):
    output(*compiler, *STRICT, "-c", *SOURCES, cwd=folder)

    @cache
    def linked(name):
        parts = HERE / f"{name}.c", *folder.glob("*.o")
        output(*compiler, *STRICT, *parts, *LIBRARIES, "-o", folder / name)
        return folder / name

    return linked


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    require_program("cc")
    return linker(tmp_path_factory.mktemp("native"), "cc", *SANITIZE, "-fsanitize=address")


@pytest.fixture(scope="module")
def cross_linked(tmp_path_factory):
    arm64.require_arm64()
    return linker(tmp_path_factory.mktemp("arm64"), *arm64.COMPILER, *SANITIZE, "-DSLOWNESS=10")


@pytest.mark.parametrize(("program", "case"), CASES)
def test_case(linked, program, case):
    assert output(*UNRANDOMISED, linked(program), case) == "ok\n"


@pytest.mark.parametrize(
    ("program", "case", "page_size"),
    [
        (program, case, page_size)
        for program, case in CASES
        for page_size in (arm64.PAGE_SIZES if program in KNOW_OF_PAGES else [4096])
    ],
)
def test_case_on_arm64(cross_linked, program, case, page_size):
    assert output(*arm64.emulator(page_size), cross_linked(program), case) == "ok\n"


@pytest.mark.parametrize("version", VERSIONS)
def test_line_tables_give_the_lines_that_python_does(linked, version):
    rows = output(cpython(version), PROGRAMS / "python/line_tables.py").splitlines()
    found = output(*UNRANDOMISED, linked("line_reader"), input="\n".join(rows[::2]))
    assert len(rows) > 500
    assert [line.strip() for line in found.splitlines()] == rows[1::2]


def test_threads_that_run_at_once_have_no_data_race(tmp_path):
    require_program("cc")
    threaded = ("base", "perf", "format", "unwind", "runtimes", "java", "waits", "drain", "jit")
    sources = HERE / "all_threads.c", *(path for path in SOURCES if path.parent.name in threaded)
    program = tmp_path / "all_threads"
    flags = "-g", "-fsanitize=thread", "-pthread"
    output("cc", *STRICT, *flags, *sources, "-lzstd", "-lz", "-o", program)
    # A report from the sanitizer makes the exit status non-zero.
    assert output(*UNRANDOMISED, program, tmp_path) == "ok\n"


def test_the_c_builds_with_red_hats_headers_and_no_zydis(tmp_path):
    require_program("cc")
    for header in Path("/usr/include").iterdir():
        own = header.iterdir() if header.name == "libiberty" else [header]
        for path in own:
            if path.name != "Zydis" and not (tmp_path / path.name).exists():
                (tmp_path / path.name).symlink_to(path)
    builtin, machine = (
        output("cc", f"-print-{it}").strip() for it in ("file-name=include", "multiarch")
    )
    flags = (f"-isystem{folder}" for folder in (builtin, tmp_path, tmp_path / machine))
    sources = NATIVE / "elf/demangle.c", NATIVE / "code/instruction_x86.c"
    output("cc", *STRICT, "-nostdinc", *flags, "-c", *sources, cwd=tmp_path)
    needs = output("nm", "--undefined-only", *tmp_path.glob("*.o"))
    assert ("cplus_demangle" in needs, "Zydis" in needs) == (True, False)


def in_order(needs):
    """Sorts a graph, and raises CycleError, which names the files, if it has a circle."""
    return list(TopologicalSorter(needs).static_order())


def test_no_two_files_call_each_other_in_a_circle(linked):
    objects = {path.stem: path for path in linked("drain_test").parent.glob("*.o")}
    assert len(objects) == len(SOURCES), "two sources have the same name"

    def symbols(path, which):
        return output("nm", "--extern-only", which, "--format=just-symbols", path).split()

    homes = {s: name for name, path in objects.items() for s in symbols(path, "--defined-only")}
    callees = {
        name: {homes[s] for s in symbols(path, "--undefined-only") if s in homes}
        for name, path in objects.items()
    }
    order = in_order(callees)
    assert order.index("block") < order.index("block_writer") < order.index("merge")


def test_no_two_headers_include_each_other_in_a_circle():
    includes = {
        str(path.relative_to(NATIVE)): re.findall(r'#include "(.*)"', path.read_text())
        for path in NATIVE.glob("*/*.h")
    }
    order = in_order(includes)
    assert order.index("records.h") < order.index("drain/sink.h")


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
        ("-fno-asynchronous-unwind-tables -fno-unwind-tables", ",untabled"),
    ],
)
def test_arm64_is_unwound_from_any_instruction(linked, cross_linked, tmp_path, flags, more_shapes):
    sources = PROGRAMS / "frames.c", PROGRAMS / "snapshots.c"
    program = tmp_path / "frames"
    output(*arm64.COMPILER, "-O2", "-w", *flags.split(), *sources, "-o", program)
    shapes = "qsort,signal,plt,kernel,realigned" + more_shapes
    # It takes a signal only between two blocks, so each is made of one instruction.
    stepping = os.environ | {"QEMU_SINGLESTEP": "1", "QEMU_ONE_INSN_PER_TB": "1"}
    output(*arm64.emulator(), program, shapes, 0.2, cwd=tmp_path, env=stepping)
    words = set()
    for shape in shapes.split(","):
        files = tmp_path / f"{shape}.stacks", *code_in(tmp_path / f"{shape}.maps")
        stacks = output(*arm64.emulator(), cross_linked("walk_test"), *files)
        assert stacks == output(*UNRANDOMISED, linked("walk_test"), *files)
        rows = list(map(str.split, stacks.splitlines()))
        assert_right(shape, [(row[2:], row[0] == "truncated") for row in rows])
        words.update(word for row in rows for word in row)
    assert {"trampoline", "pthread_getspecific@plt"} <= words
    assert ("signed" in words) == ("branch-protection" in flags)
