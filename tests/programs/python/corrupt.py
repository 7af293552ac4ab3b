"""Damages its own interpreter's memory, spins, and mends it. For 3.9 and 3.10.

Usage: corrupt.py OFFSET_OF_F_BACK OFFSET_OF_F_CODE OFFSET_OF_CO_NAME
"""

import ctypes
import json
import sys
import time

BACK, CODE, NAME = map(int, sys.argv[1:])
RUBBISH = ctypes.create_string_buffer(b"A" * 4096)
NUMBER = 10**50


def spin(harm, address, value):
    word = ctypes.c_uint64.from_address(address)
    before, word.value = word.value, value
    since_ns, until = time.monotonic_ns(), time.thread_time() + 0.1
    while time.thread_time() < until:
        pass
    until_ns, word.value = time.monotonic_ns(), before
    print(json.dumps({"harm": harm, "since_ns": since_ns, "until_ns": until_ns}))


def victim():
    frame = sys._getframe()
    spin("none", id(frame) + BACK, id(frame.f_back))
    spin("caller is unmapped", id(frame) + BACK, 0x1000)
    spin("caller is rubbish", id(frame) + BACK, ctypes.addressof(RUBBISH))
    spin("caller is itself", id(frame) + BACK, id(frame))
    spin("code is a number", id(frame) + CODE, id(NUMBER))
    spin("name is a number", id(frame.f_code) + NAME, id(NUMBER))
    spin("name is unmapped", id(frame.f_code) + NAME, 0x1000)


sys.stdin.readline()
victim()
