"""What HotSpot's x86_64 code has done to the stack at each instruction of its entries and exits.

`Machine`, in machine.py, says what each public function gives.
"""

import re
from functools import cache

from perfmapd.native.runtimes.java import INTERPRETED, UNKNOWN, Step

RAX, RBX, RBP, R13 = 0, 3, 6, 13  # as DWARF numbers them
_DWARF_NUMBERS = (0, 2, 1, 3, 7, 6, 4, 5, *range(8, 16))  # by the number in an instruction
FRAMELESS = Step(frame_bytes=8)
BYTECODE_REGISTER = R13

_CALL = re.compile(rb"(\xe8....|\xff[\xd0-\xd7\x10-\x17]|\xff[\x50-\x57].)\Z", re.DOTALL)
_POLL = rb"\x49\x3b(?:\x67.|\xa7....)\x0f\x87...."  # cmp rsp, [r15 + x]; ja
_EXCEPTION_CHECK = rb"\x49(?:\x83\x7f..|\x81\x7f.....)\x0f\x85...."  # cmp [r15 + x], 0; jne
_BUILDS_FRAME = b"\x50\x55\x48\x8b\xec"  # push rax; push rbp; mov rbp, rsp
_METHOD_IS_PUSHED = 24  # this many bytes after that, at the latest
# leave; pop the return address; mov rsp, the caller's; jmp
_LEAVES = re.compile(rb"\xc9(\x41?[\x58-\x5f])([\x48\x49]\x8b[\xe0-\xe7])(\x41?\xff[\xe0-\xe7])")


# An adapter has three parts that move the stack. The first aligns it for compiled code.
_ALIGNS = re.compile(rb"(?:\x48[\x81\x83]\xec.(?:...)?)?\x48\x83\xe4\xf0\x50", re.DOTALL)
# The second has the caller patched: mov r13, rsp; ...; mov rsp, r13
_PATCHES = re.compile(rb"(?<!\x58)\x4c\x8b\xec(.*?\x49\x8b\xe5)", re.DOTALL)
# The third makes room for the interpreter's arguments. In its groups rax is the return address.
_MAKES_ROOM = re.compile(
    rb"\x58(\x4c\x8b\xec\x48[\x81\x83]\xec.(?:...)?\x48\x89\x04\x24)"
    rb"|\x4c\x8d\x6c\x24\x08(?:\x58(\x48[\x81\x83]\xec.(?:...)?\x50))?",
    re.DOTALL,
)
# push -1; push rbp; mov rbp, rsp; ...; leave
_ENTRY_BARRIER = re.compile(rb"\xff\x55\x48\x8b\xec(.{,1024}?\xc9)\x48\x83\xc4\x08\xc3", re.DOTALL)


def ends_in_call(code: bytes) -> bool:
    return bool(_CALL.search(code[-5:]))


def begins_with_poll(code: bytes) -> bool:
    return code.startswith((b"\x85", b"\x41\x85"))  # test eax, [the polling page]


def _adding(operation: bytes, size: int) -> bytes:
    """Gives a pattern for an addition to rsp, or a subtraction, in either of its forms."""
    forms = [b"\x48\x81" + operation + size.to_bytes(4, "little")]
    forms += [b"\x48\x83" + operation + bytes([size])] if size < 128 else []
    return b"(?:%s)" % b"|".join(map(re.escape, forms))


@cache
def _prologue(size: int) -> re.Pattern[bytes]:
    pushing = rb"(\x55)(?:\x48\x8b\xec)?(%s%s)" % (_adding(b"\xec", size - 16), b"?" * (size == 16))
    storing = rb"(%s)(\x48\x89(?:\x6c\x24.|\xac\x24....))" % _adding(b"\xec", size - 8)
    return re.compile(pushing + b"|" + storing, re.DOTALL)


@cache
def _epilogue(size: int) -> re.Pattern[bytes]:
    """Gives a pattern for an epilogue, whose group is all that runs with no frame."""
    popping = rb"%s\x5d" % (_adding(b"\xc4", size - 16) + b"?" * (size == 16))
    rest = rb"((?:%s|%s)?[\xc3\xe9])" % (_POLL, _EXCEPTION_CHECK)
    return re.compile(rb"(?:%s|\xc9)%s" % (popping, rest), re.DOTALL)


def step_in_prologue(code: bytes, at: int, size: int) -> Step | None:
    match = _prologue(size).search(code)
    if not match or at >= match.end():
        return None
    if at <= match.start():
        return FRAMELESS
    return Step(16, has_frame_pointer=True) if match[1] else Step(size)


def step_in_epilogue(code: bytes, at: int, size: int) -> Step | None:
    if code[at] == 0x5D:  # pop rbp
        return Step(16, has_frame_pointer=True)
    # A match may be at a byte that begins no instruction, so a short one is not believed.
    for start in range(max(at - 24, 0), at):
        if (match := _epilogue(size).match(code, start)) and match.start(1) <= at < match.end(1):
            is_sure = match.end(1) - match.start() > 2 or code[at] == 0xC3
            return FRAMELESS if is_sure else None
    return FRAMELESS if code[at] == 0xC3 else None


def step_in_adapter(code: bytes, at: int, version: int) -> Step:
    if not (room := _MAKES_ROOM.search(code)):
        return UNKNOWN
    if room.lastindex and room.start(room.lastindex) <= at < room.end():
        return Step(0, RAX, sender_register=None if at == room.start(1) else R13)
    if at >= room.end():
        return Step(8, sender_register=R13)
    if (patches := _PATCHES.search(code)) and patches.start(1) <= at < patches.end():
        return Step(8, base_register=R13)
    if (aligns := _ALIGNS.search(code)) and aligns.start() <= at < aligns.end():
        return Step(0, RAX, loses_sp=True)
    return FRAMELESS


def step_in_entry_barrier(code: bytes, at: int) -> Step | None:
    match = _ENTRY_BARRIER.search(code, max(at - 1024, 0))
    is_inside = match and match.start(1) <= at < match.end(1)
    return Step(24, base_register=RBP) if is_inside else None


def step_in_interpreter_entry(code: bytes, at: int, version: int) -> Step:
    # The return address is in rax while the codelet makes room for the locals.
    start = code.find(_BUILDS_FRAME)
    if start < 0 or at <= start + 1:
        return Step(8, other_return_register=RAX, sender_register=R13, method_register=RBX)
    if at <= start + len(_BUILDS_FRAME):
        return Step(16, has_frame_pointer=True, sender_register=R13, method_register=RBX)
    is_early = at <= start + len(_BUILDS_FRAME) + _METHOD_IS_PUSHED
    return INTERPRETED._replace(method_register=RBX if is_early else None)


def _register(instruction: bytes) -> int:
    is_extended = instruction[0] in (0x41, 0x49)
    return _DWARF_NUMBERS[8 * is_extended + instruction[-1] % 8]


def step_in_interpreter_exit(code: bytes, at: int) -> Step | None:
    for match in _LEAVES.finditer(code, max(at - 8, 0), at + 12):
        address, sender = _register(match[1]), _register(match[2])
        if at == match.start(1):
            return Step(8, sender_register=sender)
        if at in (match.start(2), match.start(3)):
            return Step(0, return_register=address, sender_register=sender)
    return None
