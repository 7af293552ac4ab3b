"""A guest: in software emulation, with under 1 GB, no network, and none of this machine's folders.

Commands reach it through a serial port, with a root shell at the other end.
"""

import base64
import io
import os
import re
import select
import shlex
import subprocess
import tarfile
import time
from typing import NamedTuple

from harness import ROOT, output, rows_of
from vm.images import CACHE, image_for

CHECKOUT = "/srv/perfmapd"
SLOWNESS = 10
BOARDS = {
    "x86_64": ("ttyS0", "-machine q35 -cpu Nehalem"),
    # Pointer authentication, with a cipher that is quick to emulate.
    "aarch64": ("ttyAMA0", "-machine virt -cpu max,pmu=on,pauth-impdef=on,sve=off,sme=off"),
}
FENCE = "-accel tcg,tb-size=256 -m 896M -smp 2 -nodefaults -nic none -display none -no-reboot"


class Kernel(NamedTuple):
    machine: str
    release: str  # a pattern


class Guest:
    def __init__(self, name, kernel, disk):
        self.name, self.machine, self._disk = name, kernel.machine, disk
        self.console = CACHE / f"{name}.log"
        self.console.unlink(missing_ok=True)
        (self._kernel,) = image_for(kernel.machine).glob(f"vmlinuz-{kernel.release}")
        self.release = self._kernel.name.removeprefix("vmlinuz-")
        self._process = None

    def boot(self):
        terminal, board = BOARDS[self.machine]
        command = [
            *("setpriv", "--pdeathsig", "KILL", f"qemu-system-{self.machine}"),
            *f"{FENCE} {board}".split(),
            *("-kernel", self._kernel, "-initrd", self._kernel.with_name(f"initrd-{self.release}")),
            *("-append", f"console={terminal} panic=-1 systemd.mask=serial-getty@{terminal}"),
            *("-drive", f"file={self._disk},format=raw,if=virtio,cache=unsafe"),
            *("-chardev", f"file,id=console,path={self.console},append=on"),
            *("-serial", "chardev:console", "-device", "virtio-rng-pci"),
            *("-chardev", "stdio,id=shell,signal=off", "-device", "virtio-serial-pci"),
            *("-device", "virtserialport,chardev=shell"),
        ]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.output("uname -r", seconds=600).strip() == self.release

    def run(self, script, seconds=300):
        """Its status, and what it wrote to either stream."""
        line = f"bash -ec {shlex.quote(script)} </dev/null; printf '\\0%d\\0' $?\n"
        self._process.stdin.write(line.encode())
        self._process.stdin.flush()
        said, deadline, port = b"", time.monotonic() + seconds, self._process.stdout
        while not (end := re.search(rb"\0(\d+)\0$", said[-8:])):
            is_ready = select.select([port], [], [], max(deadline - time.monotonic(), 0))[0]
            if not (more := is_ready and os.read(port.fileno(), 1 << 16)):
                self.cut_power()
                raise EOFError(f"the guest fell silent. See {self.console}.\n{said[-4000:]}")
            said += more
        return int(end[1]), said[: -len(end[0])].decode(errors="replace")

    def output(self, script, **options):
        status, said = self.run(script, **options)
        assert status == 0, said
        return said

    def ask(self, *question):
        return rows_of(
            self.output(f"perfmapctl {shlex.join(map(str, question))} --json 2>/dev/null")
        )

    def python(self, *arguments):
        """A command line for the installed perfmapd's Python, with pytest and the harness."""
        settings = f"PYTHONPATH=/srv/pytest:{CHECKOUT}/tests PERFMAPD_SLOWNESS={SLOWNESS}"
        return f"cd {CHECKOUT}; {settings} /opt/perfmapd/bin/python {shlex.join(map(str, arguments))}"

    def copy_checkout(self):
        listing = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
            for name in output(*listing, cwd=ROOT).split("\0")[:-1]:
                if os.path.lexists(ROOT / name):
                    archive.add(ROOT / name, name)
        self.output(f"rm -rf {CHECKOUT}; mkdir {CHECKOUT}")
        # dd takes no more than its share of the shell's input.
        text = base64.b64encode(packed.getvalue())
        take = f"dd bs={len(text)} count=1 iflag=fullblock status=none"
        self._process.stdin.write(f"{take} | base64 -d | tar -xzo -C {CHECKOUT}\n".encode() + text)
        self.output(f"test -x {CHECKOUT}/scripts/install")

    def shut_down(self):
        if self._process and self._process.poll() is None:
            try:
                self._process.communicate(b"systemctl poweroff\n", timeout=300)
            finally:
                self.cut_power()

    def cut_power(self):
        self._process.kill()
        self._process.wait()


def fresh_disk(machine):
    output("cp", "--sparse=always", image_for(machine) / "disk", disk := CACHE / f"{machine}.disk")
    return disk
