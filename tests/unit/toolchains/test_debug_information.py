"""Every form of DWARF gives the lines and inlined calls that addr2line finds in the plain form."""

import os
import random
import re
from contextlib import ExitStack
from functools import cache

import pytest

from elf_files import code_addresses
from harness import PROGRAMS, output, require_program
from perfmapd.open_file import OpenFile
from perfmapd.symbols.elf import DebugFds
from perfmapd.symbols.split_dwarf import SplitFiles, package_paths

HERE = PROGRAMS / "toolchains"
UNITS = "first", "second"
OWN = "main", "shop::checkout", "second"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def built(compiler, flags, then=""):
        folder = tmp_path_factory.mktemp("built")
        require_program(compiler)
        if compiler == "rustc":
            output(compiler, "-O", "-g", *flags.split(), HERE / "nested.rs", "-oapp", cwd=folder)
        else:
            sources = (HERE / f"{unit}.cpp" for unit in UNITS)
            output(compiler, "-O2", "-w", *flags.split(), "-c", *sources, cwd=folder)
            output(compiler, *flags.split(), *(f"{unit}.o" for unit in UNITS), "-oapp", cwd=folder)
        if then:
            require_program(then.split()[0])
            output("sh", "-ec", then, cwd=folder)
        return folder / "app"

    return built


def opened(path):
    return OpenFile(os.open(path, os.O_RDONLY)) if os.path.exists(path) else None


def archive_of(namer, program):
    path, skeletons = os.fsencode(program), namer.skeletons(program, DebugFds())
    return b"".join(SplitFiles(skeletons, path, package_paths(path, None, []), opened).chunks())


def answers_of(namer, program, addresses, archive):
    (kept := program.with_name(f"archive{len(archive)}")).unlink(missing_ok=True)
    kept.write_bytes(archive)
    with ExitStack() as files:
        debug = DebugFds(split=files.enter_context(kept.open("rb")).fileno())
        return namer.look_up(program, list(addresses.values()), debug, lines=True)


def ours(namer, program, functions=OWN):
    """For each byte of the functions: the file and line of each frame, and the inlined names."""
    addresses = code_addresses(program, functions)
    answers = answers_of(namer, program, addresses, archive_of(namer, program))
    assert not any(answer.lacks_split_unit for answer in answers)
    places = [[(os.path.basename(f), n or 0) for _, f, n in a.places] for a in answers]
    return places, {function for a in answers for function, _, _ in a.places if function}


def by_addr2line(program, functions=OWN):
    require_program("addr2line")
    addresses = "\n".join(map(hex, code_addresses(program, functions)))
    found = output("addr2line", "-a", "-i", "-e", program, input=addresses)
    frames = re.split(r"(?m)^0x", found)[1:]
    return [
        [(file, int(n.replace("?", "0"))) for file, n in re.findall(r"([^/\n]+):(\d+|\?)", some)]
        for some in frames
    ]


PACK = "dwp -e app -o app.dwp; rm *.dwo"
LLVM_PACK = "llvm-dwp *.dwo -o app.dwp; rm *.dwo"


def packed(how, *files):
    return "; ".join(f"objcopy --compress-debug-sections={how} {file}" for file in files)


@pytest.mark.parametrize(
    ("compiler", "flags", "then"),
    [
        *(("g++", f"-gdwarf-{version}", "") for version in (2, 3, 4, 5)),
        *(("g++", "-g", packed(how, "app")) for how in ("zlib", "zlib-gnu", "zstd")),
        ("g++", "-g -gdwarf64 -fdebug-types-section", ""),
        ("g++", "-g1", ""),
        ("g++", "-gdwarf-4 -gsplit-dwarf", ""),
        ("g++", "-gdwarf-4 -gsplit-dwarf", PACK),
        ("g++", "-gdwarf-4 -gsplit-dwarf -fdebug-types-section -gz=zlib-gnu", ""),
        ("g++", "-gdwarf-5 -gsplit-dwarf", ""),
        ("g++", "-gdwarf-5 -gsplit-dwarf", packed("zstd", "app", "first.dwo", "second.dwo")),
        ("g++", "-gdwarf-5 -gsplit-dwarf -gdwarf64 -gz", ""),
        ("g++", "-gdwarf-5 -gsplit-dwarf -fdebug-types-section -fuse-ld=gold", ""),
        ("g++", "-gdwarf-5 -gsplit-dwarf -fdebug-prefix-map=/=.", ""),
        ("clang++", "-gdwarf-4", ""),
        ("clang++", "-gdwarf-5 -gz", ""),
        ("clang++", "-gline-tables-only", ""),
        ("clang++", "-gdwarf-4 -gsplit-dwarf -fsplit-dwarf-inlining", PACK),
        ("clang++", "-gdwarf-5 -gsplit-dwarf -fuse-ld=lld", ""),
        ("clang++", "-gdwarf-5 -gsplit-dwarf=single -fuse-ld=mold", ""),
        ("clang++", "-gdwarf-5 -gsplit-dwarf", LLVM_PACK),
        ("clang++", "-gdwarf-5 -gsplit-dwarf", f"{LLVM_PACK}; {packed('zlib', 'app.dwp')}"),
    ],
)
def test_cxx_has_the_places_that_addr2line_gives(namer, built, compiler, flags, then):
    places, inlined = ours(namer, built(compiler, flags, then))
    level = "-gline-tables-only" if "tables" in flags else ""  # which keeps other rows
    assert places == by_addr2line(built(compiler, f"-gdwarf-4 {level}"))
    assert max(map(len, places)) == 5
    assert {"churn", "scramble"} <= inlined


@pytest.mark.parametrize("flags", ["-gdwarf-4 -flto", "-g -m32", "-g -gsplit-dwarf -m32"])
def test_lto_and_32_bit_code_have_the_lines_that_addr2line_gives(namer, built, flags):
    plain = built("gcc", flags.replace("-gsplit-dwarf", "").replace("-g ", "-gdwarf-4 "))
    lines = [[n for _, n in some] for some in ours(namer, built("gcc", flags))[0]]
    assert lines == [[n for _, n in some] for some in by_addr2line(plain)]


@pytest.mark.parametrize("kind", ["off", "unpacked", "packed"])
@pytest.mark.parametrize("version", [4, 5])
def test_rust_has_the_places_that_addr2line_gives(namer, built, kind, version):
    program = built("rustc", f"-Csplit-debuginfo={kind} -Cdwarf-version={version}")
    plain, own = built("rustc", "-Csplit-debuginfo=off -Cdwarf-version=4"), ["nested::outer"]
    places, inlined = ours(namer, program, own)
    assert places == by_addr2line(plain, own)
    assert {"nested::middle", "nested::größe::计算"} <= inlined


def test_a_function_with_no_mangled_name_has_its_scopes(namer, built):
    assert ours(namer, built("g++", "-gdwarf-5"))[1] >= {
        "(anonymous namespace)::local",
        "shop::Cart::total",
        "shop::checkout::{unnamed type at line 16}::operator()",
    }


def test_a_dwo_file_of_another_build_is_not_believed(namer, built):
    program = built("g++", "-g -gsplit-dwarf -gz -DOTHER", "")
    other = built("g++", "-g -gsplit-dwarf -gz -O1", "")
    for unit in UNITS:
        program.with_name(f"{unit}.dwo").write_bytes(other.with_name(f"{unit}.dwo").read_bytes())
    answers = answers_of(namer, program, code_addresses(program, OWN), archive_of(namer, program))
    assert {(len(answer.places), answer.lacks_split_unit) for answer in answers} == {(1, True)}


@pytest.mark.parametrize(
    ("compiler", "flags", "then"),
    [
        ("g++", "-gdwarf-4 -gsplit-dwarf", PACK),
        ("clang++", "-gdwarf-5 -gsplit-dwarf", LLVM_PACK),
        ("g++", "-gdwarf-5 -gsplit-dwarf", packed("zstd", "app", "first.dwo", "second.dwo")),
    ],
)
def test_damaged_split_files_cost_no_symbols_and_no_worker(namer, built, compiler, flags, then):
    chance, program = random.Random(5), built(compiler, flags, then)
    addresses, sound = code_addresses(program, OWN), archive_of(namer, program)
    for number in range(60):
        data = bytearray(sound + bytes(number))
        for _ in range(chance.choice([2, 40])):
            # Indices, range lists and section headers are at the end.
            at = len(sound) - 1 - int(chance.random() ** 3 * len(sound))
            data[at] = chance.choice([0, 1, 255, chance.randrange(256)])
        assert all(a.symbol for a in answers_of(namer, program, addresses, bytes(data)))
    assert not namer._bans
