"""Prints two lines for each code object in some modules: its line table, and what that means."""

import argparse
import asyncio.base_events
import ctypes
import sys
import tarfile
from pathlib import Path

line_of = ctypes.pythonapi.PyCode_Addr2Line
line_of.argtypes = ctypes.py_object, ctypes.c_int
FAR_APART = "x = f(\n" + "\n" * 9000 + "1)\n" + "y = [" + "a.b, " * 300 + "]"


def show(code):
    table = code.co_linetable if sys.version_info >= (3, 10) else code.co_lnotab
    print(sys.version_info[1], code.co_firstlineno, len(table), *table, len(code.co_code))
    print(*(max(line_of(code, offset), 0) for offset in range(0, len(code.co_code), 2)))
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            show(constant)


for module in (argparse, asyncio.base_events, tarfile):
    show(compile(Path(module.__file__).read_text(), "", "exec"))
show(compile(FAR_APART, "", "exec"))
