"""Describes the extension module `perfmapd._ffi` to cffi. setup.py names this file."""

import os
from pathlib import Path

from cffi import FFI

NATIVE = Path("native")  # setuptools wants paths relative to the project's root
FLAGS = ["-std=gnu11", "-O2", "-D_GNU_SOURCE", "-fvisibility=hidden", "-Wall", "-Wextra"]
LIBRARIES = ["dw", "elf", "iberty", "zstd", "z", "Zydis"]

builder = FFI()
header = (NATIVE / "perfmapd.h").read_text().splitlines()
builder.cdef("\n".join(line for line in header if not line.startswith("#")))
builder.set_source(
    "perfmapd._ffi",
    '#include "perfmapd.h"',
    sources=sorted(map(str, NATIVE.glob("*.c"))),
    depends=sorted(map(str, NATIVE.glob("*.h"))),
    include_dirs=[str(NATIVE)],
    libraries=LIBRARIES,
    # A newer compiler's new warning must not stop a user's install.
    extra_compile_args=FLAGS + (["-Werror"] if os.environ.get("PERFMAPD_WERROR") else []),
)
