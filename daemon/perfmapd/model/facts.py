"""What the tracker concludes. A later fact about the same thing replaces the earlier one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from perfmapd.model.bursts import Trail
from perfmapd.model.changes import RawChange
from perfmapd.model.events import ClockSync, Function, Identity, PfnsRead
from perfmapd.model.mapping import FOREVER, Backing, Mapping
from perfmapd.model.packed.sheets import Sheet
from perfmapd.model.signals import Signal

EVERY_SPACE = 0  # in an InexactInterval


class ProcessFact(NamedTuple):
    """A process. Its id tells it from others that have had its pid."""

    id: int
    pid: int
    ppid: int | None
    comm: str | None
    seen_ns: int
    started_ns: int | None
    ended_ns: int | None


class SpaceFact(NamedTuple):
    """An address space. With a `parent`, it starts with the mappings which that one had then."""

    id: int
    parent: int | None
    born_ns: int
    met_ns: int = 0  # memory that it had by then may be older than the recording
    heap: int = 0  # where it starts, if that is known
    owner: int = 0  # the real uid of its latest user, whose share of the disk its history takes


class MmBinding(NamedTuple):
    """A process's use of an address space, which it may share: vfork, CLONE_VM."""

    process: int
    since_ns: int
    space: int
    until_ns: int


class SpaceNews(NamedTuple):
    """What has happened to one address space since the last facts were taken."""

    space: int
    begun: list[Mapping]
    ended: Sequence[tuple[int, Sequence[Mapping]]]  # by time; some of them are in `begun` too
    changes: list[RawChange]
    # More that have begun. The extents are its memory before any of its changes that a reader has.
    sheets: Sequence[Sheet] = ()
    trails: Sequence[tuple[int, Trail]] = ()  # each with how many of the changes came before it

    def lives(self) -> Iterator[tuple[Mapping, int]]:
        """Yields each mapping that has begun or ended, with when it ended."""
        gone = set()
        for died_ns, mappings in self.ended:
            for mapping in mappings:
                gone.add(id(mapping))
                if mapping.born_ns != died_ns:  # or it never was, and another may have its key
                    yield mapping, died_ns
        yield from ((mapping, FOREVER) for mapping in self.begun if id(mapping) not in gone)


class ShortProgram(NamedTuple):
    """A space whose history is left as a slice of the journal, until a query needs it."""

    space: int
    owner: int
    has_code: bool  # its executable mappings are among the facts, as any other space's are
    first_ns: int
    last_ns: int
    entries: bytes


class Bundle(NamedTuple):
    """The short programs of one block, and the backings that their entries number."""

    backings: list[Backing]
    programs: list[ShortProgram]


class Label(NamedTuple):
    """A name for part of the memory with this origin, and when it was first seen."""

    born_ns: int
    first: int
    low: int  # offsets
    high: int
    name: bytes
    seen_ns: int


class ThreadName(NamedTuple):
    """A thread's name, from a time on."""

    process: int
    tid: int
    since_ns: int
    comm: str


class CommandFact(NamedTuple):
    """A process's command line, from a time on until its program ends."""

    process: int
    since_ns: int
    words: bytes


class IdentityFact(NamedTuple):
    """A process's identity, from a time on."""

    process: int
    since_ns: int
    identity: Identity


class Ownership(NamedTuple):
    """An interval in which this user, with this group and no privilege, could have ptraced it."""

    process: int
    since_ns: int
    until_ns: int
    uid: int
    gid: int
    is_open: bool = True  # it may last longer, but has not been seen to


class Cause(StrEnum):
    """Why a space's map may differ from the kernel's. The values are stored."""

    UNREAD = "unread"  # it has mappings from before it was watched
    LOADING = "loading"  # exec has not finished
    UNEXPLAINED = "unexplained"  # it changed in a way that the events do not account for
    UNPROBED = "unprobed"  # the probe had no room for the process
    SHARED = "shared"  # with a process that is not recorded
    LOSS = "loss"  # events were lost
    LASTING_LOSS = "lasting-loss"  # likewise, in an import, where no /proc can say what survived
    OVER_BUDGET = "over-budget"  # changes to memory that is not code were left out
    EXPIRED = "expired"  # retention has dropped all but its code
    GUESSED_HEAP = "guessed-heap"  # whether memory is [heap] depends on an unknown break

    @property
    def is_of_changes(self) -> bool:
        """Whether some changes went unseen, or have been dropped."""
        return self not in (Cause.UNREAD, Cause.LOADING, Cause.GUESSED_HEAP)


class InexactInterval(NamedTuple):
    """An interval in which a space's map may differ from the kernel's."""

    space: int
    cause: Cause
    since_ns: int
    until_ns: int


@dataclass
class Facts:
    """All that the tracker has concluded since its facts were last taken."""

    processes: list[ProcessFact] = field(default_factory=list)
    spaces: list[SpaceFact] = field(default_factory=list)
    mm_bindings: list[MmBinding] = field(default_factory=list)
    news: list[SpaceNews] = field(default_factory=list)
    bundles: list[Bundle] = field(default_factory=list)
    thread_names: list[ThreadName] = field(default_factory=list)
    commands: list[CommandFact] = field(default_factory=list)
    new_threads: Counter[int] = field(default_factory=Counter)  # how many, by uid
    identities: list[IdentityFact] = field(default_factory=list)
    ownerships: list[Ownership] = field(default_factory=list)
    inexact_intervals: list[InexactInterval] = field(default_factory=list)
    labels: list[tuple[int, Label]] = field(default_factory=list)  # with their spaces
    pfn_readings: list[PfnsRead] = field(default_factory=list)
    clock_syncs: list[ClockSync] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)
    crashes: list[tuple[int, Signal]] = field(default_factory=list)  # with their processes


@dataclass
class ProcfsRequests:
    """What the tracker needs read from /proc, since it does no I/O itself."""

    newcomers: set[int] = field(default_factory=set)  # pids whose identity may have changed
    active: set[int] = field(default_factory=set)  # pids that were sampled
    exited: dict[int, int] = field(default_factory=dict)  # pid: time
    ended: set[int] = field(default_factory=set)  # pids that have left, in any way
    snapshotted: set[int] = field(default_factory=set)  # pids whose maps /proc has added to
    cgroups: set[int] = field(default_factory=set)  # ids that it cannot name
    over_budget: set[int] = field(default_factory=set)  # pids that have just gone over it
    has_lost: bool = False  # so there may be processes of which it has not heard
