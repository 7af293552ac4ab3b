"""Runs a command as systemd would run perfmapd.service, so far as that can be done without systemd.

Usage: confined.py WRITABLE_FOLDER COMMAND...

From the unit it takes the capabilities, the system calls, and what is read-only or hidden.
"""

import ctypes
import errno
import os
import subprocess
import sys
from collections import defaultdict
from mmap import PROT_EXEC, PROT_WRITE
from pathlib import Path

UNIT = Path(__file__).resolve().parent.parent / "systemd/perfmapd.service"
ALLOW, FAIL_WITH = 0x7FFF0000, 0x50000
MASKED_EQUALS = 7


def settings(path=UNIT):
    found = defaultdict(list)
    for line in path.read_text().splitlines():
        key, is_setting, value = line.partition("=")
        if is_setting and not line.startswith("#"):
            found[key] += value.split()
    return found


def system_calls(names):
    command = ["systemd-analyze", "syscall-filter"]
    listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    sets = {}
    for paragraph in listing.strip().split("\n\n"):
        name, *members = (line.strip() for line in paragraph.strip().splitlines())
        sets[name] = [member for member in members if not member.startswith("#")]
    calls, waiting = set(), ["@default", *names]
    while waiting:
        name = waiting.pop()
        if name.startswith("@"):
            waiting += sets[name]
        else:
            calls.add(name)
    return calls


class Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


def load_filter(default, rules):
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(default))
    for action, name, *comparisons in rules:
        if (number := library.seccomp_syscall_resolve_name(name.encode())) >= 0:
            array = (Comparison * len(comparisons))(*comparisons)
            assert not library.seccomp_rule_add_array(context, action, number, len(array), array)
    assert not library.seccomp_load(context)


def filter_calls(unit):
    refuse, allowed = FAIL_WITH | errno.EPERM, system_calls(unit["SystemCallFilter"])
    rules = []
    if unit["RestrictNamespaces"] == ["yes"]:
        rules += [(refuse, "unshare"), (refuse, "setns"), (FAIL_WITH | errno.ENOSYS, "clone3")]
    if unit["MemoryDenyWriteExecute"] == ["yes"]:
        both = PROT_EXEC | PROT_WRITE
        rules.append((refuse, "mmap", Comparison(2, MASKED_EQUALS, both, both)))
        rules.append((refuse, "mprotect", Comparison(2, MASKED_EQUALS, PROT_EXEC, PROT_EXEC)))
    load_filter(ALLOW, rules)
    load_filter(refuse, [(ALLOW, name) for name in allowed])


def protect_files(unit, writable):
    def mount(*arguments):
        subprocess.run(["mount", *arguments], check=True)

    assert not ctypes.CDLL(None).unshare(0x20000)  # CLONE_NEWNS
    mount("--make-rprivate", "/")
    mount("--bind", writable, writable)
    assert unit["ProtectSystem"] == ["strict"]
    for path in unit["ReadOnlyPaths"]:
        mount("--rbind", path, path)
    for path in ("/", *filter(os.path.ismount, ["/tmp", "/run"]), *unit["ReadOnlyPaths"]):
        mount("-o", "remount,bind,ro", path)
    for path in filter(os.path.exists, (path.lstrip("-") for path in unit["InaccessiblePaths"])):
        mount("--bind", os.devnull, path)


def main():
    writable, *command = sys.argv[1:]
    protect_files(unit := settings(), writable)
    os.umask(int(unit["UMask"][0], 8))
    filter_calls(unit)
    kept = "".join(",+" + name[4:].lower() for name in unit["CapabilityBoundingSet"])
    os.execvp("setpriv", ["setpriv", "--no-new-privs", f"--bounding-set=-all{kept}", *command])


if __name__ == "__main__":
    main()
