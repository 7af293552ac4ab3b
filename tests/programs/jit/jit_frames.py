"""Runs a chain of generated x86 functions with every kind of frame, and names them in a jitdump.

Usage: jit_frames.py SECONDS NAME,NAME,... [with-records]    Each function calls the next.
"""

import ctypes
import mmap
import os
import struct
import sys
import time

SLOT = 128
# mov eax, 4; dec eax; jnz. Without it, some processors seldom take an interrupt in a function.
DELAY = " b804000000 ffc8 75fc"
# What comes before the call, and after it.
FRAMES = {
    # push rbp; mov rbp, rsp; sub rsp, 64 ... leave
    "framed": ("55 4889e5 4883ec40" + DELAY, "c9"),
    # sub rsp, 40 ... add rsp, 40
    "unframed": ("4883ec28" + DELAY, "4883c428"),
    # As a JVM's: sub rsp, 24; mov [rsp+16], rbp; mov ebp, 5 ... add rsp, 16; pop rbp
    "clobbering": ("4883ec18 48896c2410 bd05000000" + DELAY, "4883c410 5d"),
    # As .NET's: push rbp; push rbx; push rax; lea rbp, [rsp+16] ... add rsp, 8; pop rbx; pop rbp
    "late_linking": ("55 53 50 488d6c2410" + DELAY, "4883c408 5b 5d"),
    # mov ecx, 24; sub rsp, rcx ... mov ecx, 24; add rsp, rcx
    "opaque": ("b918000000 4829cc", "b918000000 4801cc"),
    # push rbx; mov ebx, 100000 ... dec ebx; jnz (the call); pop rbx
    "looping": ("53 bba0860100", "ffcb 75f7 5b"),
    # It makes no call.
    "leaf": (DELAY, None),
}
# At 8 the CFA is rsp+32, and at 21 rsp+8 again.
OPAQUE_CFI = bytes.fromhex("48 0e20 4d 0e08 00")


def code_of(name):
    before, after = FRAMES[name.rstrip("0123456789")]
    code = bytes.fromhex(before)
    if after is not None:
        code += b"\xe8" + struct.pack("<i", SLOT - len(code) - 5) + bytes.fromhex(after)
    return (code + b"\xc3").ljust(SLOT, b"\xcc")


def record(kind, body):
    return struct.pack("<IIQ", kind, 16 + len(body), time.monotonic_ns()) + body


def unwinding_record():
    cie = struct.pack("<II", 20, 0) + bytes.fromhex("01 7a5200 01 78 10 01 1b 0c0708 9001 0000")
    fde = struct.pack("<IIiIB", 20, 28, -(SLOT + 32), SLOT, 0) + OPAQUE_CFI
    frames, header = cie + fde + bytes(4), bytes.fromhex("011b033b") + bytes(16)
    size = len(frames + header)
    return record(4, struct.pack("<3Q", size, len(header), size) + frames + header)


seconds, names = float(sys.argv[1]), sys.argv[2].split(",")
memory = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
start, pid = ctypes.addressof(ctypes.c_char.from_buffer(memory)), os.getpid()
with open(f"jit-{pid}.dump", "w+b", 0) as dump:
    dump.write(struct.pack("<6I2Q", 0x4A695444, 1, 40, 62, 0, pid, time.monotonic_ns(), 0))
    marker = mmap.mmap(dump.fileno(), 40, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)
    for index, name in enumerate(names):
        memory.write(code := code_of(name))
        if name == "opaque" and "with-records" in sys.argv:
            dump.write(unwinding_record())
        address = start + index * SLOT
        fields = struct.pack("<II4Q", pid, pid, address, address, SLOT, index)
        dump.write(record(0, fields + name.encode() + b"\0" + code))
time.sleep(0.5)  # in which the jitdump is read
enter, end = ctypes.CFUNCTYPE(None)(start), time.monotonic() + seconds
while time.monotonic() < end:
    enter()
time.sleep(0.5)
