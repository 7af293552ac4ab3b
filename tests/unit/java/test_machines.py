"""How a frame is crossed at each instruction of a compiled method's entry and exit."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmapd.native.runtimes.java import Site, Step
from perfmapd.runtimes.java import arm64, x86

SAVED = {"has_frame_pointer": True}
# Each instruction, and the step that holds just before it runs. None is that of a whole frame.
X86_ENTRY = [
    ("89842400c0feff", Step(8)),  # mov [rsp - 0x14000], eax
    ("55", Step(8)),  # push rbp
    ("4883ec30", Step(16, **SAVED)),  # sub rsp, 48
    ("90", None),
]
X86_LEAF_ENTRY = [
    ("4881ec38000000", Step(8)),  # sub rsp, 56
    ("48896c2430", Step(64)),  # mov [rsp + 48], rbp
    ("90", None),
]
X86_EXIT = [
    ("4883c430", None),  # add rsp, 48
    ("5d", Step(16, **SAVED)),  # pop rbp
    ("493ba740030000", Step(8)),  # cmp rsp, [r15 + 0x340]
    ("0f8701000000", Step(8)),  # ja
    ("c3", Step(8)),  # ret
    ("90", None),
]
ARM64_ENTRY = [
    (0xD14053E9, Step(0, 30)),  # sub x9, sp, #0x14000
    (0xF900013F, Step(0, 30)),  # str xzr, [x9]
    (0xD10103FF, Step(0, 30)),  # sub sp, sp, #64
    (0xA9037BFD, Step(64, 30)),  # stp x29, x30, [sp, #48]
    (0xD503201F, None),  # nop
]
ARM64_EXIT = [
    (0xA9437BFD, None),  # ldp x29, x30, [sp, #48]
    (0x910103FF, Step(64, 30)),  # add sp, sp, #64
    (0xF941A388, Step(0, 30)),  # ldr x8, [x28, #0x340]
    (0xD65F03C0, Step(0, 30)),  # ret
    (0xD503201F, None),
]


@pytest.mark.parametrize(
    ("step_at", "listing"),
    [
        (x86.step_in_prologue, X86_ENTRY),
        (x86.step_in_prologue, X86_LEAF_ENTRY),
        (x86.step_in_epilogue, X86_EXIT),
        (arm64.step_in_prologue, ARM64_ENTRY),
        (arm64.step_in_epilogue, ARM64_EXIT),
    ],
)
def test_each_instruction_has_its_step(step_at, listing):
    parts = [bytes.fromhex(i) if isinstance(i, str) else struct.pack("<I", i) for i, _ in listing]
    offsets = [len(b"".join(parts[:count])) for count in range(len(parts))]
    assert [step_at(b"".join(parts), at, 64) for at in offsets] == [step for _, step in listing]


@given(st.sampled_from([x86, arm64]), st.binary(min_size=64, max_size=64), st.integers(0, 60))
def test_any_code_gives_a_step_that_can_be_sent(machine, code, at):
    steps = (
        machine.step_in_prologue(code, at, 48),
        machine.step_in_epilogue(code, at, 48),
        machine.step_in_adapter(code, at, 21),
        machine.step_in_entry_barrier(code, at),
        machine.step_in_interpreter_entry(code, at, 21),
        machine.step_in_interpreter_exit(code, at),
    )
    assert all(Site(step).pack() for step in steps if step)
