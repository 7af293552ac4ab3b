"""Describes the two extension modules to cffi. setup.py names this file.

`perfmapd._ffi` is what every process loads. `perfmapd._elf` parses files that any user may have
written, so it and its libraries are kept out of the recorder, which may run as root.
"""

import os
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

from cffi import FFI

NATIVE = Path("native")  # setuptools wants paths relative to the project's root
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-fvisibility=hidden", "-Wall", "-Wextra"]
if not any(flag.startswith("-O") for flag in os.environ.get("CFLAGS", "").split()):
    FLAGS.append("-O2")


class Module(NamedTuple):
    """An extension module: what Python may call in it, and what it is built from."""

    name: str
    headers: list[str]  # each after those that it includes
    folders: list[str]
    libraries: list[str]

    def sources(self) -> list[str]:
        return sorted(str(path) for name in self.folders for path in (NATIVE / name).glob("*.c"))

    def builder(self) -> FFI:
        builder = FFI()
        for header in self.headers:
            lines = (NATIVE / header).read_text().splitlines()
            builder.cdef("\n".join(line for line in lines if not line.startswith("#")))
        # A newer compiler's new warning must not stop a user's install.
        strictness = ["-Werror"] if os.environ.get("PERFMAPD_WERROR") else []
        builder.set_source(
            f"perfmapd.{self.name}",
            "\n".join(f'#include "{header}"' for header in self.headers),
            sources=self.sources(),
            depends=sorted(map(str, NATIVE.rglob("*.h"))),
            include_dirs=[str(NATIVE)],
            libraries=self.libraries,
            extra_compile_args=FLAGS + strictness,
        )
        return builder


def _has_zydis() -> bool:
    """Tells whether the compiler finds Zydis 4, by the test in code/instruction_x86.c."""
    command = [*shlex.split(os.environ.get("CC", "cc")), "-E", "-dM", "-"]
    found = subprocess.run(command, input=b"#include <Zydis/Zydis.h>", capture_output=True)
    return b"ZYDIS_MAX_OPERAND_COUNT_VISIBLE" in found.stdout


_FOLDERS = [
    *("base", "perf", "format", "unwind", "runtimes", "java", "waits"),
    *("drain", "tracker", "jit", "query"),
]
_MESSAGES = ["records.h", "runtimes/messages.h", "waits/messages.h"]
_HEADERS = [*_MESSAGES, *(f"{folder}/api.h" for folder in _FOLDERS)]
CORE = Module("_ffi", _HEADERS, _FOLDERS, ["zstd", "z"])
ELF = Module(
    "_elf",
    ["code/api.h", "elf/api.h"],
    ["code", "elf", "dwarf", "go"],
    ["dw", "elf", "iberty", "zstd"] + ["Zydis"] * _has_zydis(),
)

core_builder = CORE.builder()
elf_builder = ELF.builder()
