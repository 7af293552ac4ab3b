"""What the tracker is told. Each event starts with its time and, but for Overflow, a pid."""

from typing import NamedTuple

from perfmapd.maps.mapping import Mapping

# From the kernel's rings.


class Mmap(NamedTuple):
    time_ns: int
    pid: int
    tid: int
    mapping: Mapping
    generation: int = 0  # of the inode


class Fork(NamedTuple):
    time_ns: int
    pid: int
    tid: int
    parent_pid: int
    parent_tid: int


class Exit(NamedTuple):
    time_ns: int
    pid: int
    tid: int
    parent_pid: int


class Exec(NamedTuple):
    time_ns: int
    pid: int
    comm: str


class Rename(NamedTuple):
    time_ns: int
    pid: int
    tid: int
    comm: str


class Seen(NamedTuple):
    """The process was sampled."""

    time_ns: int
    pid: int


class Overflow(NamedTuple):
    """Any events between these times may be missing."""

    time_ns: int
    until_ns: int


# From the probe: calls that hold the mmap lock, and may yet fail.


class Munmap(NamedTuple):
    time_ns: int
    pid: int
    start: int
    length: int


class Brk(NamedTuple):
    time_ns: int
    pid: int
    address: int


class Mremap(NamedTuple):
    time_ns: int
    pid: int
    start: int
    length: int
    new_length: int
    flags: int
    new_start: int


class Shmdt(NamedTuple):
    time_ns: int
    pid: int
    start: int


# From /proc.


class Looking(NamedTuple):
    """The reading of a Snapshot begins. `resumed`: the process outlived its Exit."""

    time_ns: int
    pid: int
    resumed: bool = False


class Snapshot(NamedTuple):
    """What /proc showed, each part at some moment since the Looking."""

    time_ns: int
    pid: int
    mappings: list[Mapping]
    threads: dict[int, str]


class Identity(NamedTuple):
    """Who a process is and where it lives: what decides who may see it. None is unknown."""

    uids: tuple[int, ...]  # real, effective, saved, filesystem
    gids: tuple[int, ...]
    capabilities: int  # permitted
    dumpable: bool | None
    cgroup: str | None
    namespaces: dict[str, int]


class Identified(NamedTuple):
    time_ns: int
    pid: int
    parent_pid: int
    started_ns: int
    comm: str
    identity: Identity


class Gone(NamedTuple):
    """The process has exited unseen or, if not `exited`, has left the recorded cgroup."""

    time_ns: int
    pid: int
    exited: bool = True


Note = Looking | Snapshot | Identified | Gone
Call = Munmap | Brk | Mremap | Shmdt
Event = Mmap | Fork | Exit | Exec | Rename | Seen | Overflow | Call | Note
