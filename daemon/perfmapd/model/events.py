"""The tracker's input. Each event starts with its time and, except for losses, a pid."""

from typing import NamedTuple

from perfmapd.model.bursts import Storm
from perfmapd.model.changes import Kind
from perfmapd.model.mapping import Backing, Mapping
from perfmapd.model.signals import Signal

# From the kernel's rings.


class Mmap(NamedTuple):
    """The kernel reports a mapping that is new, or has changed."""

    time_ns: int
    pid: int
    tid: int
    mapping: Mapping
    generation: int = 0  # of the inode


class Fork(NamedTuple):
    """A process or thread has been created."""

    time_ns: int
    pid: int
    tid: int
    parent_pid: int
    parent_tid: int


class Exit(NamedTuple):
    """A thread has exited."""

    time_ns: int
    pid: int
    tid: int
    parent_pid: int


class Exec(NamedTuple):
    """A process has begun an exec."""

    time_ns: int
    pid: int
    comm: str


class Rename(NamedTuple):
    """A thread has a new name."""

    time_ns: int
    pid: int
    tid: int
    comm: str


class Seen(NamedTuple):
    """The process was sampled. The address and the stack pointer are 0 unless they are known."""

    time_ns: int
    pid: int
    address: int = 0
    stack_pointer: int = 0


class Overflow(NamedTuple):
    """A ring overflowed, so any events between these times may be missing."""

    time_ns: int
    until_ns: int


# From the probe. A `total` is the kernel's sum of the space's mappings afterwards, or 0 if unknown.


class Unmapped(NamedTuple):
    """An munmap, an mremap or a brk has removed a range."""

    time_ns: int
    pid: int
    tid: int
    start: int
    end: int
    kind: Kind
    total: int = 0


class Moved(NamedTuple):
    """An mremap that has moved or grown something."""

    time_ns: int
    pid: int
    tid: int
    start: int
    length: int
    to: int
    new_length: int
    keeps_source: bool = False
    is_unsure: bool = False  # it may have stopped part of the way
    total: int = 0


class Detached(NamedTuple):
    """An shmdt at `start` has removed `size` bytes, and has left nothing of it below `end`."""

    time_ns: int
    pid: int
    tid: int
    start: int
    end: int
    size: int
    total: int = 0


class ImplicitUnmap(NamedTuple):
    """Some other call has ended, and has removed `size` bytes. The range is known to be empty."""

    time_ns: int
    pid: int
    tid: int
    start: int
    end: int
    size: int
    total: int = 0


class MapFixedBegin(NamedTuple):
    """The thread's next Mmap is of a MAP_FIXED or a brk here, unless an ImplicitUnmap precedes."""

    time_ns: int
    pid: int
    tid: int
    start: int
    end: int
    is_brk: bool = False


class Advised(NamedTuple):
    """The thread has given MADV_DONTFORK, or else MADV_DOFORK, for a range."""

    time_ns: int
    pid: int
    tid: int
    start: int
    end: int
    withholds: bool


class DupMmap(NamedTuple):
    """The thread's fork is copying the space."""

    time_ns: int
    pid: int
    tid: int


class SyscallBegin(NamedTuple):
    """The thread begins a call that is reported at its exit, while others may make theirs."""

    time_ns: int
    pid: int
    tid: int
    is_brk: bool = False


class Attaching(NamedTuple):
    """The space's next Mmap of a System V segment is of an shmat, in this IPC namespace."""

    time_ns: int
    pid: int
    tid: int
    namespace: int


class Forked(NamedTuple):
    """Completes a Fork with what the probe saw, before the child has run."""

    time_ns: int
    pid: int
    child: int
    shares: bool  # its parent's space
    is_unprobed: bool = False
    heap_end: int = 0  # the child's, like the total
    total: int = 0


class ExecDone(NamedTuple):
    """An exec has finished."""

    time_ns: int
    pid: int
    heap: int
    stack_top: int
    total: int = 0


class Credentials(NamedTuple):
    """What decides who may ptrace a process."""

    uids: tuple[int, ...]  # real, effective, saved
    gids: tuple[int, ...]
    is_capable: bool  # it has some permitted capability
    is_dumpable: bool  # and is not root's


class Observed(NamedTuple):
    """Who a process is as its program begins or is about to end, or after a move of cgroup."""

    time_ns: int
    pid: int
    credentials: Credentials
    cgroup_id: int
    is_beginning: bool = False
    is_ending: bool = False


class Command(NamedTuple):
    """A program's command line: the probe's as it begins, or as /proc has shown it since a time."""

    time_ns: int
    pid: int
    words: bytes
    read_since_ns: int


class Crashed(NamedTuple):
    """A signal is ending a process or, if it was handled, went before one that is."""

    time_ns: int
    pid: int
    signal: Signal


# From the drain.


class ClockSync(NamedTuple):
    """How the other clocks stand to CLOCK_MONOTONIC, from a time on."""

    time_ns: int
    wall_offset_ns: int
    slept_ns: int  # CLOCK_BOOTTIME's offset


class Function(NamedTuple):
    """A runtime's function, and the number by which the segment's samples know it."""

    time_ns: int
    number: int
    name: str
    file: str
    kind: int  # its index in FUNCTION_KINDS


class Budget(NamedTuple):
    """Says which of a process's changes are left out from now on, for being over its budget."""

    time_ns: int
    pid: int
    sheds_data: bool
    sheds_code: bool = False  # then any code that they touch is told of as unmapped


# From the reader of the journal, which makes launches cheap.


class Vfork(Fork):
    """A Fork and its Forked in one, where the child shares its parent's space."""

    __slots__ = ()


class ShortExec(NamedTuple):
    """Begins a program that ends within the block, and whose changes are cut out of it.

    If it was sampled, those that decide its code are left in.
    """

    time_ns: int
    pid: int
    comm: str
    is_sampled: bool


class Slices(NamedTuple):
    """Ends a block, with the changes of each ShortExec in it."""

    time_ns: int
    backings: list[Backing]  # by the numbers that the entries give
    slices: list[tuple[int, int, bytes]]  # the first and last time of each, and its journal entries


# From /proc.


class SnapshotBegin(NamedTuple):
    """The reading of a Snapshot begins. With `resumed`, the process outlived its Exit."""

    time_ns: int
    pid: int
    resumed: bool = False


class Snapshot(NamedTuple):
    """What /proc showed, each part at some moment since the SnapshotBegin."""

    time_ns: int
    pid: int
    mappings: list[Mapping]
    threads: dict[int, str]
    heap: int = 0  # where it starts
    stack_top: int = 0
    shares_with: int | None = None  # a pid that has the same address space; 0 if not the likeliest


class Identity(NamedTuple):
    """A process's credentials, cgroup and namespaces."""

    credentials: Credentials
    cgroup: str | None
    namespaces: dict[str, int]


class Identified(NamedTuple):
    """A process's identity as /proc showed it, at some moment since `read_since_ns`."""

    time_ns: int
    pid: int
    read_since_ns: int
    parent_pid: int
    started_ns: int
    comm: str
    identity: Identity


class CgroupNamed(NamedTuple):
    """The path of the cgroup with this id."""

    time_ns: int
    id: int
    name: str | None  # None if it has gone


class Gone(NamedTuple):
    """The process has exited unseen or, if not `exited`, has left the recorded cgroup."""

    time_ns: int
    pid: int
    exited: bool = True
    unseen_ns: int = 0  # from this time on, it may have been making changes outside


class LostInterval(NamedTuple):
    """Any events since `since_ns` may be missing, and nobody knew it at the time."""

    time_ns: int
    since_ns: int


class PfnsRead(NamedTuple):
    """The physical addresses that pagemap showed for some pages, between two times."""

    time_ns: int
    pid: int
    since_ns: int
    until_ns: int
    frames: list[tuple[int, int]]  # virtual address, physical address


ProcfsRecord = (
    SnapshotBegin | Snapshot | Identified | Command | CgroupNamed | Gone | LostInterval | PfnsRead
)
Report = (
    Unmapped
    | Moved
    | Detached
    | ImplicitUnmap
    | MapFixedBegin
    | Advised
    | DupMmap
    | SyscallBegin
    | Attaching
)
Shortcut = Storm | Vfork | ShortExec | Slices
Milestone = Forked | ExecDone | Observed | Crashed
Record = Mmap | Fork | Exit | Exec | Rename | Seen | Overflow
Event = Record | Report | Milestone | ClockSync | Function | Budget | ProcfsRecord | Shortcut
