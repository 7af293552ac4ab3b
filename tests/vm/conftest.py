import fcntl

import pytest

from vm.guests import CHECKOUT, Guest, Kernel, fresh_disk
from vm.images import CACHE

KERNELS = {
    "x86_64-6.1": Kernel("x86_64", "6.1.*"),
    "x86_64-6.12": Kernel("x86_64", "6.12.*"),
    "arm64-6.1": Kernel("aarch64", "6.1.*"),
    "arm64-6.12-16k": Kernel("aarch64", "6.12.*-16k"),
}


@pytest.fixture(scope="session")
def disks():
    """One for each architecture, so that its second guest upgrades what its first installed."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pytest.exit("another run has a guest up. Wait for it to end.", 1)
        yield (made := {})
        for disk in made.values():
            disk.unlink()


@pytest.fixture(scope="session", params=KERNELS)
def guest(request, disks):
    """Booted, with perfmapd installed as the README says."""
    kernel = KERNELS[request.param]
    if kernel.machine not in disks:
        disks[kernel.machine] = fresh_disk(kernel.machine)
    guest = Guest(request.param, kernel, disks[kernel.machine])
    try:
        guest.boot()
        guest.copy_checkout()
        guest.installer_said = guest.output(f"{CHECKOUT}/scripts/install", seconds=3600)
        yield guest
    finally:
        guest.shut_down()
