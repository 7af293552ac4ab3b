"""A cgroup v2, held open."""

import os
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from perfmapd.errors import PerfmapdError, is_out_of_descriptors
from perfmapd.kernel.mount_table import mounts_of
from perfmapd.native import syscalls
from perfmapd.open_file import OpenFile

V2_CURE = "boot with systemd.unified_cgroup_hierarchy=1, or mount cgroup2 in the place of v1"


def _mounts(kind: bytes = b"cgroup2") -> list[tuple[Path, Path]]:
    """Returns each mount point of that file system, with the cgroup that is its root."""
    return [
        (Path(os.fsdecode(mount.point)), Path(os.fsdecode(mount.root)))
        for mount in mounts_of()
        if mount.kind == kind
    ]


def is_mounted() -> bool:
    return bool(_mounts())


def why_unusable() -> str | None:
    """Says why no cgroup can be recorded, if cgroup v1 is in the way."""
    if not is_mounted():
        return "cgroup v2 is not mounted" + (", only v1" if _mounts(b"cgroup") else "")
    if re.search(rb"(?m)^\d+:[^:]*\bperf_event\b", Path("/proc/self/cgroup").read_bytes()):
        return "the perf_event controller belongs to cgroup v1"
    return None


def name_of(folder: Path) -> str | None:
    """Returns a directory's cgroup as /proc/PID/cgroup writes it, or None if it is no cgroup."""
    for point, root in _mounts():
        if folder.is_relative_to(point):
            return str(root / folder.relative_to(point))
    return None


def names_by_id(ids: Iterable[int]) -> dict[int, str]:
    """Returns the names of those cgroups that still exist. It needs CAP_DAC_READ_SEARCH."""
    names = {}
    for point, root in _mounts()[:1]:
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, mount := os.open(point, os.O_RDONLY | os.O_DIRECTORY))
            for id in ids:
                with suppress(OSError, ValueError), OpenFile(syscalls.open_cgroup(mount, id)) as it:
                    folder = Path(os.readlink(it.link).removesuffix(" (deleted)"))
                    name = os.fsencode(root / folder.relative_to(point))
                    names[id] = name.decode(errors="backslashreplace")
    return names


def _skip_folder(error: OSError) -> None:
    """Passes over a cgroup that has gone, or is threaded: then its parent lists its processes."""
    if is_out_of_descriptors(error):
        raise error


class Cgroup:
    """The cgroup that is recorded."""

    def __init__(self, path: Path) -> None:
        """Takes its directory, or its path as /proc/PID/cgroup spells it."""
        if cause := why_unusable():
            raise PerfmapdError(f"cannot record a cgroup: {cause}.\nUse --pid, or {V2_CURE}.")
        mounts = _mounts()
        spellings = [path, *(point / path.relative_to("/") for point, _ in mounts)]
        with suppress(ValueError):  # as typed, it was relative
            spellings += [point / path.relative_to(Path.cwd()) for point, _ in mounts]
        for folder in (spelling.resolve() for spelling in spellings):
            if (name := name_of(folder)) and (folder / "cgroup.procs").exists():
                self.name, self.fd = name, os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                return
        is_v1 = any(path.resolve().is_relative_to(point) for point, _ in _mounts(b"cgroup"))
        raise PerfmapdError(
            f"{path} is {'a cgroup v1, and ' if is_v1 else ''}not a cgroup v2.\n"
            f"Name a directory under {mounts[0][0]}; /proc/PID/cgroup shows a process's, after 0::"
        )

    def pids(self) -> set[int] | None:
        """Returns the processes in it and below it, or None once it has been removed."""
        top = f"/proc/self/fd/{self.fd}"
        if not os.path.exists(f"{top}/cgroup.procs"):
            return None
        pids: set[int] = set()
        for folder, _, _ in os.walk(top, onerror=_skip_folder):
            try:
                pids.update(map(int, Path(folder, "cgroup.procs").read_bytes().split()))
            except OSError as error:
                _skip_folder(error)
        return pids - {0}
