"""What HotSpot's arm64 code has done to the stack at each instruction of its entries and exits.

`Machine`, in machine.py, says what each public function gives.
"""

import struct

from perfmapd.native.runtimes.java import INTERPRETED, LINKED, Step

METHOD, LINK = 12, 30
FRAMELESS = Step(0, return_register=LINK)
BYTECODE_REGISTER = 22
_FIRST_WITH_SENDER_IN_X19 = 20
_SENDER_IS_STORED = 48  # this many bytes after the frame pointer is set, at the latest

# Each is a mask, and what an instruction has under it.
_Form = tuple[int, int]
_CALLS = (0xFC000000, 0x94000000), (0xFFFFFC1F, 0xD63F0000)
_JUMPS = (0xFC000000, 0x14000000), (0xFFBFFC1F, 0xD61F0000)  # b; br and ret
_LOWERS_SP, _RAISES_SP = (0xFF8003FF, 0xD10003FF), (0xFF8003FF, 0x910003FF)
_LOWERS_SP_BY_REGISTER = 0xFFE0FFFF, 0xCB2063FF
_STORES_RECORD, _PUSHES_RECORD = (0xFFC07FFF, 0xA9007BFD), (0xFFFFFFFF, 0xA9BF7BFD)
_LOADS_RECORD, _POPS_RECORD = (0xFFC07FFF, 0xA9407BFD), (0xFFFFFFFF, 0xA8C17BFD)
_COPIES_SP = 0x910003E0  # to the register whose number is added
_POLLS = 0xFFFFFC1F, 0xB940001F  # ldr wzr, [the polling page]
_SETS_FRAME_POINTER = 0xFF8003FF, 0x910003FD


def _is(instruction: int, *forms: _Form) -> bool:
    return any(instruction & mask == bits for mask, bits in forms)


def _instructions(code: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(code) // 4}I", code)


def ends_in_call(code: bytes) -> bool:
    return any(_is(instruction, *_CALLS) for instruction in _instructions(code[-4:]))


def begins_with_poll(code: bytes) -> bool:
    return any(_is(instruction, _POLLS) for instruction in _instructions(code[:4]))


def step_in_prologue(code: bytes, at: int, size: int) -> Step | None:
    lowered, has_record = 0, False
    for instruction in _instructions(code[:at]):
        if _is(instruction, _LOWERS_SP):
            lowered += (instruction >> 10 & 0xFFF) << 12 * (instruction >> 22 & 1)
        elif _is(instruction, _LOWERS_SP_BY_REGISTER):
            lowered = size
        lowered += 16 * _is(instruction, _PUSHES_RECORD)
        has_record |= _is(instruction, _STORES_RECORD, _PUSHES_RECORD)
        if has_record and lowered >= size:
            return None
    if at >= len(code):
        return None
    return Step(lowered, has_frame_pointer=True) if has_record else Step(lowered, LINK)


def step_in_epilogue(code: bytes, at: int, size: int) -> Step | None:
    if _is(_instructions(code[at:])[0], _POPS_RECORD):
        return Step(16, has_frame_pointer=True)
    is_raised = False
    for instruction in reversed(_instructions(code[:at])):
        if _is(instruction, *_JUMPS, *_CALLS):
            return None
        is_raised |= _is(instruction, _RAISES_SP)
        if _is(instruction, _LOADS_RECORD, _POPS_RECORD):
            return FRAMELESS if is_raised or _is(instruction, _POPS_RECORD) else Step(size, LINK)
    return None


def _sender_register(version: int) -> int:
    return 19 if version >= _FIRST_WITH_SENDER_IN_X19 else 13


def step_in_adapter(code: bytes, at: int, version: int) -> Step:
    sender, instructions = _sender_register(version), _instructions(code)
    for instruction in reversed(instructions[: at // 4]):
        if instruction == _COPIES_SP | sender:
            return Step(0, LINK, sender_register=sender)
        if _is(instruction, _SETS_FRAME_POINTER):  # while it has the caller patched
            return LINKED
        if _is(instruction, _POPS_RECORD, *_JUMPS):
            break
    return FRAMELESS


def step_in_entry_barrier(code: bytes, at: int) -> Step | None:
    return None  # that stub has an ordinary frame


def step_in_interpreter_entry(code: bytes, at: int, version: int) -> Step:
    sender = _sender_register(version)
    starts = (4 * n for n, each in enumerate(_instructions(code)) if _is(each, _SETS_FRAME_POINTER))
    if at <= (start := next(starts, at)):
        return Step(0, LINK, sender_register=sender, method_register=METHOD)
    if at <= start + _SENDER_IS_STORED:
        return INTERPRETED._replace(sender_register=sender, method_register=METHOD)
    return INTERPRETED


def step_in_interpreter_exit(code: bytes, at: int) -> Step | None:
    if not any(_is(each, _POPS_RECORD) for each in _instructions(code[max(at - 8, 0) : at])):
        return None
    return Step(0, LINK, loses_sp=True)
