"""Builds for arm64, and runs the result under qemu-user."""

import runpy
from contextlib import chdir
from functools import cache

from harness import ROOT, output, require, require_program, run

SYSROOT = ROOT / ".venv/arm64"
PAGE_SIZES = 4096, 16384, 65536
COMPILER = (
    "aarch64-linux-gnu-gcc",
    f"--sysroot={SYSROOT}",
    "-idirafter/usr/arm-linux-gnueabihf/include",  # the numbers of 32-bit Arm's system calls
)


def require_arm64():
    require_program(COMPILER[0])
    require_program("qemu-aarch64")
    require(SYSROOT.exists(), "needs the arm64 libraries that `scripts/setup --dev` unpacks")


@cache
def emulator(page_size=4096):
    """Gives qemu-user's command.

    Its CPU has pointer authentication, with a cipher that is quick to emulate.
    """
    command = "qemu-aarch64", "-cpu", "max,pauth-impdef=on", "-L", SYSROOT
    command += ("-p", page_size) * (page_size != 4096)
    facts = run(*command, SYSROOT / "lib/ld-linux-aarch64.so.1", "--list-diagnostics").stdout
    require(f"dl_pagesize={page_size:#x}\n" in facts, "needs a qemu that sets page sizes, before 9")
    return command


def build_extension_modules(folder):
    """Builds them as setup.py would, with warnings as errors."""
    (headers,) = SYSROOT.glob("usr/include/python3*")
    with chdir(ROOT):
        recipe = runpy.run_path("native/build_ffi.py")
        flags = *recipe["FLAGS"], "-Werror", "-shared", "-fPIC", f"-I{headers}", "-Inative"
        for module in recipe["CORE"], recipe["ELF"]:
            module.builder().emit_c_code(str(binding := folder / f"{module.name}.c"))
            sources = binding, *module.sources(), *(f"-l{name}" for name in module.libraries)
            output(*COMPILER, *flags, *sources, "-o", folder / f"{module.name}.abi3.so")
