"""A signal that ended a process as a crash, or the handled fault that went before it."""

from enum import IntFlag
from typing import NamedTuple


class Trait(IntFlag):
    """What else is known of a signal. The values are stored, and are PM_CRASHED's flags."""

    READING = 1
    WRITING = 2
    EXECUTING = 4
    HAS_ADDRESS = 8
    BY_ANOTHER = 16  # process, which sent it
    BY_OOM = 32
    HANDLED = 64


class Signal(NamedTuple):
    """A signal, as it was delivered to a thread."""

    tid: int
    time_ns: int  # which its stack has too
    number: int
    code: int  # si_code
    address: int
    pc: int  # or 0
    traits: Trait
