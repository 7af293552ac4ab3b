"""Different functions of one name are told apart."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elf_files import LINKERS, answers_in, compile_in, names_in
from perfmapd.native.elf import GLOBAL, LOCAL, Symbol
from perfmapd.symbols import kallsyms
from perfmapd.symbols.namesakes import tell_apart

KEEP = "__attribute__((noinline, used)) "
MAIN = "int main() {}"


def body(count):
    return f"{{ for (volatile int i = 0; i < {count}; i = i + 1) {{}} }}\n"


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_only_overloads_have_their_parameters(namer, tmp_path, compiler):
    text = f"""
        namespace my {{
        void solve(int) {body(1)} void solve(double) {body(2)} void alone(int) {body(3)}
        struct Box {{ void get(); void get() const; }};
        void Box::get() {body(4)} void Box::get() const {body(5)}
        template <class T> int put(T) {{ return 6; }}
        template <class T> int put(T, T) {{ return 7; }}
        template int put(char); template int put(char, char); template int put(long);
        }} {MAIN}"""
    assert names_in(namer, compile_in(tmp_path, {"a.cpp": text}, compiler=compiler), "my::") == {
        *("my::solve(int)", "my::solve(double)", "my::alone"),
        *("my::Box::get()", "my::Box::get() const"),
        *("my::put<char>(char)", "my::put<char>(char, char)", "my::put<long>"),
    }


@pytest.mark.parametrize("linker", LINKERS)
@pytest.mark.parametrize("suffix", ["c", "cpp"])
def test_statics_of_one_name_have_their_files(namer, tmp_path, linker, suffix):
    sources = {f"{x}.{suffix}": f"static {KEEP} void helper(void) {body(ord(x))}" for x in "ab"}
    program = compile_in(tmp_path, {**sources, "main.c": MAIN}, linker=linker)
    assert names_in(namer, program, "helper") == {f"helper ({x}.{suffix})" for x in "ab"}


def test_statics_in_files_of_one_name_are_numbered_and_a_global_is_plain(namer, tmp_path):
    sources = {f"{x}/util.c": f"static {KEEP} void helper(void) {body(ord(x))}" for x in "ab"}
    program = compile_in(tmp_path, {**sources, "main.c": f"void helper(void) {body(1)} {MAIN}"})
    assert names_in(namer, program, "helper") == {
        "helper",
        *(f"helper (util.c #{n})" for n in "12"),
    }


def test_statics_that_link_time_optimisation_renamed_stay_apart(namer, tmp_path):
    text = "static __attribute__((noipa)) void helper() {} void {}() {{ helper(); }}"
    sources = {f"{x}.cpp": text.format(body(ord(x)), x) for x in "ab"}
    sources["main.cpp"] = "void a(), b(); int main() { a(); b(); }"
    assert len(names_in(namer, compile_in(tmp_path, sources, "-O2", "-flto"), "helper")) == 2


@pytest.mark.parametrize("kind", ["", "static", '__attribute__((visibility("hidden")))'])
def test_a_cold_part_makes_no_name_ambiguous(namer, tmp_path, kind):
    text = f"{kind} {KEEP} int check(int n) {{ if (n == 7) __builtin_abort(); return n; }} {MAIN}"
    program = compile_in(tmp_path, {"a.cpp": text}, "-O2", compiler="g++")
    assert b"checki.cold" in program.read_bytes()
    assert names_in(namer, program, "check") == {"check"}


def test_a_deleting_destructor_is_not_the_one_that_it_calls(namer, tmp_path):
    text = f"struct Box {{ virtual ~Box(); }}; Box::~Box() {body(1)} {MAIN}"
    program = compile_in(tmp_path, {"a.cpp": text}, compiler="g++")
    assert names_in(namer, program, "Box") == {"Box::~Box", "Box::~Box (deleting)"}


def test_an_inlined_overload_is_not_the_function_that_it_is_in(namer, tmp_path):
    text = f"""inline __attribute__((always_inline)) void solve(int) {body(1)}
        void solve(double) {{ solve(1); }} {MAIN}"""
    program = compile_in(tmp_path, {"a.cpp": text}, "-g", "-O1", compiler="clang++")
    answers = answers_in(namer, program, lines=True)
    assert {(name, at[0][0]) for name, at in answers if len(at) > 1} == {("solve", "solve(int)")}


def test_instances_of_a_rust_generic_have_a_name_each(namer, tmp_path):
    text = """#[inline(never)] fn generic<T>(x: T) { std::hint::black_box(x); }
        fn main() { generic(1u8); generic([1u64; 9]); }"""
    program = compile_in(tmp_path, {"a.rs": text}, "-Cprefer-dynamic", compiler="rustc")
    names = names_in(namer, program, "a::generic")
    assert len(names) == 2
    assert all(re.fullmatch(r"a::generic( \(h[0-9a-f]{16}\)|::<.*>)", name) for name in names)


@given(
    st.lists(
        st.tuples(st.sampled_from([b"_ZL1fi", b"_ZL1fd", b"f"]), st.sampled_from([b"", b"a", b"b"]))
    ),
    st.sets(st.sampled_from([b"_Z1fi", b"_Z1fd", b"f"])),
)
def test_no_two_functions_are_shown_alike(statics, exported):
    rows = [(*static, LOCAL) for static in statics] + [(name, b"", GLOBAL) for name in exported]
    symbols = [
        Symbol(name, source, 16 * number, 16, binding, False, False)
        for number, (name, source, binding) in enumerate(rows, 1)
    ]
    assert len(set(tell_apart(symbols).values())) == len(symbols)


@pytest.mark.parametrize("others", [0, 100])
def test_the_kernels_statics_of_one_name_are_numbered(others):
    symbols = [b"t other%d" % number for number in range(others)]
    symbols += [b"t show", b"t alone", b"T show", b"t show", b"? end"]
    text = b"".join(b"%016x %s\n" % (at, symbol) for at, symbol in enumerate(symbols))
    namesakes = kallsyms.Namesakes()
    names = [kallsyms.name_at(text, at, namesakes) for at in range(others + 4)]
    assert names[others:] == ["show (#1)", "alone", "show", "show (#2)"]
