"""Boots each guest, which runs its tests and powers off.

A guest is emulated in software, with under 1 GB, no network, and none of this machine's folders.
"""

import argparse
import subprocess
import sys
import time
from typing import NamedTuple

from harness import output
from vm.project_disk import make_project_disk
from vm.system_disk import CACHE, system_for

BOOT_SECONDS = 600
PASSED = "perfmapd-guest-status=0"  # as `init` prints it
LIMITS = "-accel tcg,tb-size=256 -m 896M -smp 2 -nodefaults -nic none -display none -no-reboot"
BOARDS = {
    "x86_64": ("ttyS0", "-machine q35 -cpu Nehalem"),
    # It has a PMU, and pointer authentication with a cipher that is quick to emulate.
    "aarch64": ("ttyAMA0", "-machine virt -cpu max,pmu=on,pauth-impdef=on,sve=off,sme=off"),
}


class Guest(NamedTuple):
    machine: str
    release: str  # a pattern
    boots: list[str]  # the command for each, which runs in the folder `inside`
    has_systemd: bool = False


_EVERY = [
    "pytest test_machine.py test_containers.py",
    "pytest test_targets.py",
    "pytest test_python.py test_kernel_code.py",
    "pytest test_java.py",
    "pytest test_makers.py",
    "pytest test_waits.py",
    "python bystanders.py 3",
]
_CYCLES = "pytest test_cycles.py"
_SERVICE = ["pytest test_package.py", "pytest test_service.py", "pytest test_reboot.py"]
GUESTS = {
    "amd64-6.1": Guest("x86_64", "6.1.0-*", [*_EVERY, "pytest test_old_bcc.py"]),
    "amd64-6.12": Guest("x86_64", "6.12.???+*", _EVERY),
    # Its MMAP2 tells of overlays as that of 6.8 does.
    "amd64-6.12.43": Guest("x86_64", "6.12.43+*", ["pytest test_containers.py"]),
    "arm64-6.1": Guest("aarch64", "6.1.0-*", [*_EVERY, _CYCLES]),
    "arm64-6.12-16k": Guest("aarch64", "6.12.*-16k", [*_EVERY, _CYCLES]),
    # It also charges rings to the user's locked memory, as 5.15 and 6.8 do.
    "systemd": Guest("x86_64", "6.12.43+*", _SERVICE, has_systemd=True),
}


def boot(guest, number, log):
    """Shows the console, and returns whether the guest passed and powered off in time."""
    terminal, board = BOARDS[guest.machine]
    (kernel,) = system_for(guest.machine).glob(f"vmlinuz-{guest.release}")
    settings = f"console={terminal} quiet panic=-1 perfmapd_boot={number} "
    if guest.has_systemd:
        settings += f"systemd.mask=serial-getty@{terminal}.service systemd.show_status=0 "
        settings += "first_program=/sbin/init"
    else:
        settings += "first_program=/srv/perfmapd/tests/vm/init"
    command = [
        *("timeout", "--foreground", "--signal", "KILL", str(BOOT_SECONDS)),
        *f"qemu-system-{guest.machine} {LIMITS} {board}".split(),
        *("-kernel", kernel, "-append", settings),
        *("-initrd", kernel.with_name(kernel.name.replace("vmlinuz", "initrd"))),
        *("-drive", f"file={CACHE}/system.disk,format=raw,if=virtio,cache=unsafe"),
        *("-drive", f"file={CACHE}/project.disk,format=raw,if=virtio,cache=unsafe"),
        *("-device", "virtio-rng-pci", "-serial", "file:/dev/stdout"),
    ]
    has_passed = False
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as qemu:
        for line in qemu.stdout:
            has_passed |= line.strip() == PASSED
            for stream in (sys.stdout, log):
                print(line, end="", file=stream, flush=True)
    return has_passed and qemu.returncode == 0


def run_guest(name, commands):
    """Boots it once for each command, with the same disks. Returns whether all passed."""
    guest = GUESTS[name]
    commands = commands or guest.boots
    output("cp", "--sparse=always", system_for(guest.machine) / "disk", CACHE / "system.disk")
    make_project_disk(guest.machine, commands, CACHE / "project.disk", guest.has_systemd)
    results = []
    with (CACHE / f"{name}.log").open("w") as log:
        for number, command in enumerate(commands):
            print(f"==== {name}: {command}", flush=True)
            results.append(boot(guest, number, log))
    return all(results)


def main():
    parser = argparse.ArgumentParser(prog="tests/vm/run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(GUESTS)}")
    parser.add_argument(
        "--command",
        action="append",
        metavar="LINE",
        help="boot once to run this in place of the tests, such as 'pytest test_machine.py -k cpu'",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - GUESTS.keys():
        parser.error(f"there is no guest {min(unknown)}. Choose from {', '.join(GUESTS)}")
    verdicts = {}
    for name in arguments.names or GUESTS:
        began = time.monotonic()
        verdicts[name] = run_guest(name, arguments.command), time.monotonic() - began
    for name, (has_passed, seconds) in verdicts.items():
        verdict = "passed" if has_passed else f"FAILED: see {CACHE / name}.log"
        print(f"{name:16}{seconds:6.0f} s  {verdict}")
    sys.exit(0 if all(has_passed for has_passed, _ in verdicts.values()) else 1)


if __name__ == "__main__":
    main()
