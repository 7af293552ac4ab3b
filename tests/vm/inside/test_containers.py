"""Programs on overlayfs are named, and their maps are /proc's, whatever MMAP2 says of them."""

import itertools
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

from harness import (
    NO_PROBE,
    PIPES,
    SLOWNESS,
    Puppet,
    Run,
    kernel_map,
    now,
    our_map,
    output,
    wait_until,
)
from vm.guest import PROGRAMS, ask, exact_map

_numbers = itertools.count()
# The upper layer's file system, and more options. The lower layers are on the root's.
OVERLAYS = {
    "one_file_system": ("", ""),
    "xino": ("tmpfs", ",xino=on"),
    "no_xino": ("tmpfs", ",xino=off"),
    "metacopy": ("", ",metacopy=on"),
}
CHANGES = {
    "plain": lambda path: None,
    "chmod": lambda path: path.chmod(0o750),
    "chown": lambda path: os.chown(path, 1, 1),
}


@pytest.fixture(scope="module")
def unprobed(public):
    run = Run(public / "unprobed", NO_PROBE).begun()
    yield run
    run.stop()


@pytest.fixture(params=OVERLAYS)
def overlay(request):
    """An image with the system's libraries, and a copy of a program for each change."""
    output("modprobe", "overlay")
    kind, options = OVERLAYS[request.param]
    top = Path(f"/var/overlay{next(_numbers)}")
    for name in ("image/app", "writable", "root"):
        (top / name).mkdir(parents=True)
    if kind:
        output("mount", "-t", kind, "none", top / "writable")
    for name in ("upper", "work"):
        (top / "writable" / name).mkdir()
    for name in CHANGES:
        shutil.copy(PROGRAMS / "puppet", top / "image/app" / name)
    for library in output("ldd", PROGRAMS / "puppet").split():
        if library.startswith("/"):
            (top / "image" / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, top / "image" / library[1:])
    layers = f"lowerdir={top}/image,upperdir={top}/writable/upper,workdir={top}/writable/work"
    output("mount", "-t", "overlay", "-o", layers + options, "none", top / "root")
    for name, change in CHANGES.items():
        change(top / "root/app" / name)
    return top / "root"


def in_a_container(root, name):
    enter = f"cd {root}; mkdir -p old; pivot_root . old; exec /app/{name}"
    return "unshare", "--mount", "--uts", "--ipc", "sh", "-ec", enter


def stacks_of(run, puppet, since):
    samples = ask(run.socket, "samples", pids=[puppet.pid], since=since)
    return [[frame["symbol"] for frame in sample["stack"]] for sample in samples]


def is_unwound(run, puppet):
    """Tells whether a new stack is whole. In a guest, rules come too late for the first ones."""
    since = now()
    puppet.do("burn", 100)
    stacks = stacks_of(run, puppet, since)
    return any({"burn", "main", "__libc_start_main"} <= {*names} for names in stacks)


def test_a_program_on_an_overlay_is_named_and_mapped_as_proc_says(
    machine, unprobed, overlay, spawn
):
    commands = [in_a_container(overlay, name) for name in CHANGES] + [[overlay / "app/chmod"]]
    for command in commands:
        puppet, since = Puppet(spawn(*command, **PIPES)), now()
        puppet.do("burn", 300)
        assert our_map(exact_map(machine.socket, puppet.pid)) == kernel_map(puppet.pid)
        for run in (machine, unprobed):
            stacks = stacks_of(run, puppet, since)
            assert sum("burn" in names for names in stacks) > 0.7 * len(stacks) > 10, command
            wait_until(partial(is_unwound, run, puppet), 4)


def test_a_program_on_an_overlay_is_named_after_it_has_ended(machine, overlay):
    # The file must be opened while its container lives, so the opener may have no backlog.
    ask(machine.socket, "report", since=(since := now()))
    output(*in_a_container(overlay, "chown"), input=f"burn {300 * SLOWNESS}\n")
    rows = ask(machine.socket, "report", comm="chown", since=since)
    assert next(row["symbol"] for row in rows if row["path"] == "/app/chown") == "burn"
