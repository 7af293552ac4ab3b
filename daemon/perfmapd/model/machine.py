"""What the tracker must know of where its events come from."""

from dataclasses import dataclass
from enum import StrEnum

from perfmapd.model.mapping import Mapping


class Hook(StrEnum):
    """Where in the kernel the probe is attached."""

    LOCK = "lock"
    SYSCALLS = "syscalls"


@dataclass(frozen=True)
class Machine:
    """How the events were recorded, and what the kernel maps with no event."""

    hook: Hook | None = None
    has_task_events: bool = False  # as opposed to a CPU's, which no exec takes off
    fixed: tuple[Mapping, ...] = ()  # in every 64-bit process and never reported: [vsyscall]
