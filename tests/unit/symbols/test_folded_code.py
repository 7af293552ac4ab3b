"""Functions that were folded into one get a joint name, and aliases do not."""

import pytest

from elf_files import answers_in, code_offsets, compile_in, names_in
from perfmapd.symbols import kallsyms
from perfmapd.symbols.joint_names import joint_name

FOLDERS = ["gold", "lld", "mold"]
FOLDING = ("-O1", "-ffunction-sections", "-Wl,--icf=all")
BODY = "(int n) { for (volatile int i = 0; i < n; i++) {} }\n"
KEEP = "__attribute__((noinline)) "


def twins(first="", second=""):
    calls = "int main(int n, char **_) { twin_a(n); twin_b(n); }"
    return f"{KEEP}{first} void twin_a{BODY}{KEEP}{second} void twin_b{BODY}{calls}"


def assert_folded(namer, program, name="twin_a | twin_b (folded)"):
    answers = answers_in(namer, program, lines=True)
    assert {answer for answer in answers if "twin_" in (answer[0] or "")} == {(name, ())}


@pytest.mark.parametrize("linker", FOLDERS)
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("kinds", [("", ""), ("static", "static"), ("", "__attribute__((weak))")])
def test_functions_that_a_linker_folds_have_a_joint_name_and_no_lines(
    namer, tmp_path, linker, compiler, kinds
):
    sources = {"a.c": twins(*kinds)}
    flags = ("-g", *FOLDING, "-O0")
    program = compile_in(tmp_path, sources, *flags, compiler=compiler, linker=linker)
    assert_folded(namer, program)


@pytest.mark.parametrize("linker", FOLDERS)
def test_folded_exports_of_a_stripped_library_have_a_joint_name(namer, tmp_path, linker):
    flags = ("-shared", "-fPIC", "-s", *FOLDING)
    library = compile_in(
        tmp_path, {"a.c": f"void twin_a{BODY}void twin_b{BODY}"}, *flags, linker=linker
    )
    assert_folded(namer, library)


@pytest.mark.parametrize("flags", ["-O2", "-O2 -flto"])
def test_functions_that_gcc_folds_have_a_joint_name(namer, tmp_path, flags):
    sources = {"a.c": twins("static", "static")}
    assert_folded(namer, compile_in(tmp_path, sources, "-g", *flags.split(), linker="bfd"))


@pytest.mark.parametrize("linker", FOLDERS)
def test_folded_statics_of_one_name_say_their_files(namer, tmp_path, linker):
    text = f"static {KEEP} void twin_a{BODY}"
    sources = {
        "a.c": text + "void other(int n) { twin_a(n); }",
        "b.c": text + "void other(int); int main(int n, char **_) { twin_a(n); other(n); }",
    }
    program = compile_in(tmp_path, sources, "-g", *FOLDING, linker=linker)
    assert_folded(namer, program, "twin_a (a.c) | twin_a (b.c) (folded)")


def test_functions_that_rustc_merges_have_a_joint_name(namer, tmp_path):
    body = "(n: u64) -> u64 { (0..n).map(std::hint::black_box).sum() }\n"
    text = "".join(f"#[inline(never)] pub fn twin_{x}{body}" for x in "ab")
    flags = ("-O", "--crate-type=dylib", "-Cprefer-dynamic")
    library = compile_in(tmp_path, {"a.rs": text}, *flags, compiler="rustc")
    assert names_in(namer, library, "twin_") == {"a::twin_a | a::twin_b (folded)"}


@pytest.mark.parametrize("linker", ["bfd", *FOLDERS])
@pytest.mark.parametrize(
    "alias",
    [
        'void __own_work(int) __attribute__((alias("work")));',
        'void labour(int) __attribute__((weak, alias("work")));',
        'asm(".symver work, old@V1");',
    ],
)
def test_an_alias_keeps_a_single_name_and_its_lines(namer, tmp_path, linker, alias):
    (script := tmp_path / "versions").write_text("V1 { global: *; };")
    flags = ("-g", "-shared", "-fPIC", f"-Wl,--version-script={script}")
    library = compile_in(tmp_path, {"a.c": f"void work{BODY}{alias}"}, *flags, linker=linker)
    answers = answers_in(namer, library, lines=True)
    assert {name for name, places in answers if places} in ({"work"}, {"old"})


@pytest.mark.parametrize("linker", ["bfd", *FOLDERS])
def test_the_two_symbols_of_a_constructor_are_one_function(namer, tmp_path, linker):
    text = f"struct Box {{ Box(int); }}; Box::Box{BODY} int main() {{ Box box(1); }}"
    program = compile_in(tmp_path, {"a.cpp": text}, "-g", compiler="g++", linker=linker)
    assert names_in(namer, program, "Box") == {"Box::Box"}


def test_the_c_librarys_aliases_are_not_taken_for_folded_code(namer, tmp_path):
    text = '#include <stdio.h>\nint main(int n, char **words) { printf("%d", n); }'
    program = compile_in(tmp_path, {"a.c": text}, "-static", linker="bfd")
    names = {name or "" for name, *_ in namer.look_up(program, code_offsets(program)[::16])}
    assert {"malloc", "printf"} <= names
    assert not {name for name in names if "|" in name and ("malloc" in name or "memmove" in name)}


def test_thousands_of_functions_folded_into_one_are_named_within_the_workers_time(namer, tmp_path):
    source = "".join(f"int twin_{n}(void) {{ return 7; }}" for n in range(4000))
    library = compile_in(tmp_path, {"a.c": source}, "-shared", "-fPIC", *FOLDING, linker="lld")
    (name,) = (name for name in names_in(namer, library) if "twin_" in name)
    assert name.endswith("| 3984 more (folded)")


def test_a_joint_name_counts_the_functions_that_it_does_not_list():
    assert joint_name(f"f{n:02}" for n in range(20)).endswith("| f15 | 4 more (folded)")


@pytest.mark.parametrize(
    ("symbols", "name"),
    [
        ([b"t one", b"t two"], "one | two (folded)"),
        ([b"T memcpy", b"T __memcpy"], "memcpy"),
        ([b"t init_module", b"t wifi_module_init"], "wifi_module_init"),
    ],
)
def test_the_kernels_folded_statics_have_a_joint_name(symbols, name):
    text = b"".join(b"%016x %s\n" % (16, symbol) for symbol in symbols) + b"%016x ? end\n" % 32
    assert kallsyms.name_at(text, 20, kallsyms.Namesakes()) == name


@pytest.mark.parametrize("linker", ["bfd", *FOLDERS])
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_nothing_is_called_folded_where_nothing_was(namer, tmp_path, compiler, linker):
    shared = """#include <string>
        inline int twice(int n) { return [=] { return 2 * n; }(); }
        static std::string text = "built before main";
    """
    sources = {
        "a.cpp": shared + "int other(); int main() { return twice(other()); }",
        "b.cpp": shared + "static int own() { return twice(1); } int other() { return own(); }",
    }
    program = compile_in(tmp_path, sources, "-g", compiler=compiler, linker=linker)
    assert {"main", "twice"} <= (names := names_in(namer, program))
    assert {name for name in names if "folded" in name} == set()
