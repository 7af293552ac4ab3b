"""What the tracker concludes. A later fact about the same thing replaces the earlier one."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from perfmapd.maps.events import Identity
from perfmapd.maps.mapping import Lifetime


class ProcessFact(NamedTuple):
    """One holder of a pid."""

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
    process: int
    parent: int | None
    born_ns: int
    died_ns: int


class ThreadName(NamedTuple):
    process: int
    tid: int
    since_ns: int
    comm: str


class IdentityFact(NamedTuple):
    process: int
    since_ns: int
    identity: Identity
    inherited: bool  # the parent's at the fork, not read from this process


class Cause(StrEnum):
    """Why a space's map may differ from the kernel's. The values are stored."""

    UNREAD = "unread"  # it has mappings from before it was watched
    LOADING = "loading"  # exec has not finished
    UNFOLLOWED = "unfollowed"  # a call changed it in a way that is not worked out
    LOSS = "loss"  # events were lost


class Doubt(NamedTuple):
    space: int
    cause: Cause
    since_ns: int
    until_ns: int


@dataclass
class Facts:
    processes: list[ProcessFact] = field(default_factory=list)
    spaces: list[SpaceFact] = field(default_factory=list)
    lifetimes: list[tuple[int, list[Lifetime]]] = field(default_factory=list)  # by space
    thread_names: list[ThreadName] = field(default_factory=list)
    identities: list[IdentityFact] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)


@dataclass
class Errands:
    """What the tracker would have someone find out, since it cannot look for itself."""

    newcomers: set[int] = field(default_factory=set)  # pids whose identity may have changed
    active: set[int] = field(default_factory=set)  # pids that were sampled
    exited: dict[int, int] = field(default_factory=dict)  # pid: time
