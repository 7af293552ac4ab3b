"""Names of any length and in any script, as compilers mangle them."""

import random
import re
from contextlib import suppress

import pycxxfilt
import pytest

from elf_files import compile_in, names_in
from harness import output, require_program
from perfmapd.native.elf_reader import Demangling
from perfmapd.symbols import demangling

LONG = """#include <utility>
namespace größe {{
template <int> struct ö {{}};
template <class> struct Box {{}};
template <int N> struct Deep {{ using type = Box<typename Deep<N - 1>::type>; }};
template <> struct Deep<0> {{ using type = int; }};
template <class...> void 计算(int) {{}}
template <class...> void 计算(char) {{ asm("nop"); }}
template <class> std::pair<int, int> deep(int) {{ return {{}}; }}
template <int... N> void with(std::integer_sequence<int, N...>) {{
    计算<ö<N>...>(1);
    计算<ö<N>...>('a');
}}
}}
int main() {{
    größe::with(std::make_integer_sequence<int, {width}>());
    größe::deep<größe::Deep<{depth}>::type>(1);
}}
"""


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize(("width", "depth"), [(110, 150), (3000, 700)])
def test_cxx_of_any_width_and_depth_is_whole(namer, tmp_path, compiler, width, depth):
    source = LONG.format(width=width, depth=depth)
    program = compile_in(tmp_path, {"a.cpp": source}, compiler=compiler)
    options = ",".join(f"größe::ö<{n}>" for n in range(width))
    names = {name.replace(" ", "") for name in names_in(namer, program, "größe")}
    assert {name for name in names if "::with<" not in name} == {
        f"größe::计算<{options}>(int)",
        f"größe::计算<{options}>(char)",
        f"größe::deep<{'größe::Box<' * depth}int{'>' * depth}>",
    }


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ((), "nested::größe::Wert<T>::gib"),
        (("-Csymbol-mangling-version=v0",), "<nested::größe::Wert<u64>>::gib"),
    ],
)
def test_rust_is_whole_in_any_script(namer, build, flags, name):
    program = build("toolchains/nested.rs", "-O", "-Cprefer-dynamic", *flags)
    assert names_in(namer, program, "gib") == {name}


def test_manglings_that_are_newer_than_libiberty_are_read():
    # clang 18 mangles the kinds of template parameters, and requires-clauses.
    assert demangling.demangle(b"_ZN4shop4takeITnPvLS1_0EEEii") == "shop::take<(void*)0>"
    constrained = b"_ZN4shop3putIiEEvT_Q7IntegerIS1_E"
    assert demangling.demangle(constrained) == "shop::put<int>"


@pytest.fixture(scope="module")
def mangled():
    require_program("g++")
    library = output("g++", "-print-file-name=libstdc++.so").strip()
    return sorted({*re.findall(r" [TW] (_Z[NS]\w+)", output("nm", "-D", library))})


def test_llvms_signatures_are_cut_where_libiberty_ends_its_names(mangled):
    def skeleton(name):  # the two spell types differently
        while (shorter := re.sub(r"<[^<>]*>", "", name)) != name:
            name = shorter
        return name.rpartition("::")[2].replace("basic_", "").replace(" ", "")

    compared = 0
    for name in mangled:
        with suppress(ValueError):
            cut = demangling._shortened(pycxxfilt.demangle(name), Demangling.BARE)
            if not re.search(r"operator[<>-]", cut):
                assert skeleton(cut) == skeleton(demangling.demangle(name.encode())), name
                compared += 1
    assert compared > 3000


def test_damaged_names_give_text(namer, mangled):
    chance = random.Random(6)
    rust = "_ZN1u11donn$ue9$es15_$u8ba1$$u7b97$17hf2a0ee4e41a95843E"
    names = []
    for name in chance.sample(mangled, 1000) + [rust] * 1000:
        at = chance.randrange(2, len(name))
        names.append(name[:at] + chance.choice(["", "9", "$", "E", "d8", "ff"]) + name[at + 1 :])
    assert all(text.encode() for text in namer.demangle(names))
    assert not namer._bans
