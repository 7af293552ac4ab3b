"""A symbol with no size names its own code, and not the stripped code after it."""

import platform

import pytest

from elf_files import LINKERS, compile_in, name_of_bytes
from harness import output, require, require_program

OWN, STRIPPED = b"own code", b"not ours"
STACK_NOTE = '.section .note.GNU-stack, "", @progbits\n'
MAIN = "void entry(void); int main(void) { entry(); }"
HIDDEN = 'static __attribute__((noinline)) void hidden(void) { asm(".ascii \\"not ours\\""); }\n'
CALLERS = {
    "call": 'void entry(void) { hidden(); asm(""); }',
    "tail call": "void entry(void) { hidden(); }",
    "pointer": "void (*volatile kept)(void); void entry(void) { kept = hidden; }",
}


def assembly(body):
    require(platform.machine() == "x86_64", "needs x86_64")
    return f".text\n.globl by_hand\n.type by_hand, @function\nby_hand:\n{body}\n{STACK_NOTE}"


def with_stripped_object(folder, body, caller, *flags, linker=None):
    require_program("strip")
    part = compile_in(folder, {"part.c": HIDDEN + caller}, "-c", "-O2", *flags, to="part.o")
    output("strip", "--strip-unneeded", part)
    sources = {"main.c": MAIN, "hand.s": assembly(body), "part.o": None}
    return compile_in(folder, sources, linker=linker)


@pytest.mark.parametrize("linker", LINKERS)
@pytest.mark.parametrize("body", ["{}", ".cfi_startproc\n{}\n.cfi_endproc"])
def test_a_sizeless_symbol_ends_where_the_unwind_table_has_another_function(
    namer, tmp_path, body, linker
):
    body = body.format('nop\n.ascii "own code"\nret')
    program = with_stripped_object(tmp_path, body, CALLERS["call"], linker=linker)
    assert name_of_bytes(namer, program, OWN) == "by_hand"
    assert name_of_bytes(namer, program, STRIPPED) is None


@pytest.mark.parametrize("caller", CALLERS)
def test_with_no_unwind_table_a_sizeless_symbol_ends_where_other_code_leads(
    namer, tmp_path, caller
):
    body = 'nop\n.ascii "own code"\nret'
    flag = "-fno-asynchronous-unwind-tables"
    program = with_stripped_object(tmp_path, body, CALLERS[caller], flag)
    assert name_of_bytes(namer, program, OWN) == "by_hand"
    assert name_of_bytes(namer, program, STRIPPED) is None


def test_assembly_keeps_its_name_past_a_return_and_a_local_call(namer, tmp_path):
    body = 'jz 1f\nret\n.p2align 4\n1: call 2f\nret\n2: .ascii "own code"\nret'
    program = compile_in(tmp_path, {"hand.s": assembly(body), "main.c": "int main(void) {}"})
    assert name_of_bytes(namer, program, OWN) == "by_hand"


@pytest.mark.parametrize(
    ("body", "name"), [("{}", None), (".cfi_startproc\n{}\n.cfi_endproc", "by_hand")]
)
def test_in_a_stripped_file_only_the_unwind_table_gives_a_symbol_a_size(
    namer, tmp_path, body, name
):
    sources = {"hand.s": assembly(body.format('nop\n.ascii "own code"\nret'))}
    assert name_of_bytes(namer, compile_in(tmp_path, sources, "-shared", "-s"), OWN) == name
