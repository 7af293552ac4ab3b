"""Builds a guest's second disk, at /srv, with everything that changes as perfmapd does.

perfmapd/   the checkout
site/       the package, compiled
programs/   the tests' programs
package/    the Debian package, for a guest with systemd
commands/   a script for each boot
"""

import os
import shutil

import arm64
from harness import BIN, PROGRAMS, ROOT, output
from hotspot import SOURCES, tool
from vm.system_disk import CACHE, make_disk, patiently

COMPILERS = {"x86_64": ["cc"], "aarch64": arm64.COMPILER}
NARROW_COMPILERS = {
    "x86_64": ["cc", "-m32", "-idirafter", "/usr/include/x86_64-linux-gnu"],
    "aarch64": ["arm-linux-gnueabihf-gcc"],
}
# The flags for each program, whose source has its name.
FLAGS = {
    "bystander": [],
    "chaos": [],
    "crasher": ["-fomit-frame-pointer", "-w"],
    "frames": ["-O2", "-fomit-frame-pointer"],
    "leaker": ["-fomit-frame-pointer"],
    "map_calls": [],
    "pinner": [],
    "plugin": ["-shared", "-fPIC", "-DNAME=greet"],
    "puppet": [],
    "split": [],
    "toolchains/filters": [],
    "waiter": ["-fomit-frame-pointer", "-w"],
}


def _copy_checkout(folder):
    listing = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    for name in output(*listing, cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


def _extension_modules(machine):
    if machine == "x86_64":
        return (ROOT / "daemon/perfmapd").glob("*.so")
    folder = CACHE / "arm64-modules"
    sources = [
        path for path in ROOT.glob("native/**/*.[ch]") if "bpf" not in path.relative_to(ROOT).parts
    ]
    built = [path.stat().st_mtime for path in folder.glob("*.so")]
    if len(built) < 2 or min(built) < max(path.stat().st_mtime for path in sources):
        folder.mkdir(exist_ok=True)
        arm64.build_extension_modules(folder)
    return folder.glob("*.so")


def _install(checkout, site, machine):
    shutil.copytree(checkout / "daemon/perfmapd", site / "perfmapd")
    shutil.copytree(checkout / "native/bpf", site / "perfmapd/_bpf")
    for module in _extension_modules(machine):
        shutil.copy(module, site / "perfmapd")
    (metadata,) = BIN.parent.glob("lib/*/site-packages/perfmapd-*.dist-info")
    shutil.copytree(metadata, site / metadata.name)


def _build_programs(folder, machine):
    folder.mkdir()
    usual = "-O1", "-fno-omit-frame-pointer", "-pthread"
    for name, flags in FLAGS.items():
        source = PROGRAMS / f"{name}.c"
        output(*COMPILERS[machine], *usual, source, *flags, "-o", folder / source.stem)
    output(tool("17", "javac"), "-nowarn", "-d", folder / "classes", SOURCES / "Scenes.java")
    narrow = *NARROW_COMPILERS[machine], *usual, "-static"
    output(*narrow, PROGRAMS / "chaos.c", "-o", folder / "chaos-32")
    if machine == "aarch64":
        settings = os.environ | {"GOARCH": "arm64", "GOCACHE": CACHE / "go"}
        patiently("go", "build", "-o", folder / "pprof", "cmd/pprof", env=settings, cwd="/")


def make_project_disk(machine, commands, disk, has_package):
    shutil.rmtree(root := CACHE / "project", ignore_errors=True)
    _copy_checkout(root / "perfmapd")
    _install(root / "perfmapd", root / "site", machine)
    output(BIN / "python", "-m", "compileall", "-qq", root / "site", root / "perfmapd/tests")
    _build_programs(root / "programs", machine)
    if has_package:
        patiently(ROOT / "scripts/package", root / "package")
    (root / "commands").mkdir()
    for number, command in enumerate(commands):
        (root / "commands" / str(number)).write_text(command)
    output("chmod", "-R", "a+rX", root)
    make_disk(root, disk, "256M")
    shutil.rmtree(root)
