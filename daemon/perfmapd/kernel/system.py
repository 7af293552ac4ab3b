"""What this machine is, and what it lets this process do."""

import os
import re
import resource
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from perfmapd.errors import PerfmapdError
from perfmapd.model.mapping import VDSO, Mapping
from perfmapd.model.procmaps import parse_maps

PAGE_SIZE = resource.getpagesize()
CAP_SYS_PTRACE, CAP_SYS_ADMIN, CAP_PERFMON, CAP_BPF = 19, 21, 38, 39
_SPARE_DESCRIPTORS = 32  # for the store, the binary capture and queries
_URGENT_NICENESS = -15
SEE_DOCTOR = "`perfmapctl doctor` shows what this machine allows."
AS_ROOT = f"Run with sudo, or grant CAP_PERFMON. {SEE_DOCTOR}"


def sysctl(name: str) -> int | None:
    try:
        return int(Path("/proc/sys", name.replace(".", "/")).read_text())
    except (OSError, ValueError):
        return None


def has_capability(number: int) -> bool:
    """Tells whether we have a capability, or CAP_SYS_ADMIN, from which it was split."""
    found = re.search(rb"^CapEff:\s*(\w+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    held = int(found[1], 16) if found else 0
    return bool(held >> number & 1 or (number >= CAP_PERFMON and held >> CAP_SYS_ADMIN & 1))


def parse_cpu_list(text: str) -> list[int]:
    spans = (part.partition("-") for part in text.replace(",", " ").split())
    return [cpu for low, _, high in spans for cpu in range(int(low), int(high or low) + 1)]


@cache
def _online_fd() -> int:
    """Stays open, since an idle recorder reads it often, and may be out of descriptors."""
    return os.open("/sys/devices/system/cpu/online", os.O_RDONLY | os.O_CLOEXEC)


def online_cpus() -> list[int]:
    try:
        return parse_cpu_list(os.pread(_online_fd(), 1 << 14, 0).decode())
    except OSError:
        return list(range(os.cpu_count() or 1))


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def raise_limit(kind: int) -> int:
    """Raises a resource limit as far as we may, and returns it."""
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (hard, hard))
    return hard


def raise_thread_priority() -> None:
    """Lowers the calling thread's niceness, so that it gets a CPU soon on a busy machine."""
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _URGENT_NICENESS)


def make_thread_real_time() -> None:
    """Gives the calling thread real-time priority, where that is allowed.

    No niceness outweighs thousands of running threads. Only for a thread without the GIL.
    """
    raise_thread_priority()
    with suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))


def check_descriptors(more: int, purpose: str, alternative: str = "") -> None:
    """Refuses now, and not half way, unless the hard limit leaves room for this many."""
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (need := len(os.listdir("/proc/self/fd")) + more + _SPARE_DESCRIPTORS) > limit:
        raise PerfmapdError(
            f"{purpose} needs {need} file descriptors, and the limit is {limit}.\n"
            f"Raise it: `ulimit -n {max(2 * need, 1024)}`. {alternative}".strip()
        )


def check_namespaces() -> None:
    """Refuses where /proc or the clock would tell of a world other than the samples'."""
    if not Path("/proc/self").exists() or os.readlink("/proc/self") != str(os.getpid()):
        raise PerfmapdError(
            "/proc does not belong to this pid namespace.\n"
            "Mount one that does, as `unshare --pid --fork --mount-proc` would."
        )
    offsets = Path("/proc/self/timens_offsets")
    if offsets.exists() and offsets.read_text().split()[1:3] != ["0", "0"]:
        raise PerfmapdError(
            "this time namespace shifts CLOCK_MONOTONIC, and samples are stamped without the "
            "shift.\nRun perfmapd outside it; its targets may stay inside."
        )


def fixed_mappings() -> tuple[Mapping, ...]:
    """Gives what the kernel puts in every 64-bit process with no event: [vsyscall], if any."""
    own = parse_maps(Path("/proc/self/maps").read_bytes(), 0)
    return tuple(mapping for mapping in own if mapping.start >> 63)


def read_vdso() -> bytes | None:
    """Returns our vDSO, which is that of every 64-bit process."""
    for mapping in parse_maps(Path("/proc/self/maps").read_bytes(), 0):
        if mapping.backing == VDSO:
            with open("/proc/self/mem", "rb", buffering=0) as memory:
                return os.pread(memory.fileno(), mapping.end - mapping.start, mapping.start)
    return None


def read_kallsyms() -> bytes:
    try:
        return Path("/proc/kallsyms").read_bytes()
    except OSError:
        return b""


def loaded_modules() -> set[tuple[str, str]]:
    """Returns the name and address of each kernel module."""
    try:
        lines = [line.split() for line in Path("/proc/modules").read_text().splitlines()]
    except OSError:
        return set()
    return {(fields[0], fields[5]) for fields in lines if len(fields) > 5 and fields[4] == "Live"}
