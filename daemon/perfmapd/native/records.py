"""The kinds, flags and layouts of journal entries, read from native/records.h.

That file defines and explains each of them. No number is repeated here.
"""

import struct
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from perfmapd.native._c import ffi, lib

MMAP: int = lib.PM_MMAP
FORK: int = lib.PM_FORK
EXIT: int = lib.PM_EXIT
COMM: int = lib.PM_COMM
EXEC: int = lib.PM_EXEC
SEEN: int = lib.PM_SEEN
OVERFLOW: int = lib.PM_OVERFLOW
PROCFS: int = lib.PM_PROCFS
CLOCK: int = lib.PM_CLOCK
BUDGET: int = lib.PM_BUDGET
FUNCTION: int = lib.PM_FUNCTION
UNMAPPED: int = lib.PM_UNMAPPED
MOVED: int = lib.PM_MOVED
DETACHED: int = lib.PM_DETACHED
IMPLICIT_UNMAP: int = lib.PM_IMPLICIT_UNMAP
MAP_FIXED_BEGIN: int = lib.PM_MAP_FIXED_BEGIN
ADVISED: int = lib.PM_ADVISED
DUP_MMAP: int = lib.PM_DUP_MMAP
FORKED: int = lib.PM_FORKED
EXEC_DONE: int = lib.PM_EXEC_DONE
SYSCALL_BEGIN: int = lib.PM_SYSCALL_BEGIN
ATTACHING: int = lib.PM_ATTACHING
OBSERVED: int = lib.PM_OBSERVED
CRASHED: int = lib.PM_CRASHED
COMMAND: int = lib.PM_COMMAND

# Flags.
CALL_MUNMAP: int = lib.PM_CALL_MUNMAP
CALL_MREMAP: int = lib.PM_CALL_MREMAP
CALL_BRK: int = lib.PM_CALL_BRK
CALL_SHMDT: int = lib.PM_CALL_SHMDT
CALL_MMAP: int = lib.PM_CALL_MMAP
CALL_SHMAT: int = lib.PM_CALL_SHMAT
CALL_UNTOLD: int = lib.PM_CALL_UNTOLD
SHED_NOTHING: int = lib.PM_SHED_NOTHING
SHED_ALL: int = lib.PM_SHED_ALL
FORK_SHARES_MM: int = lib.PM_FORK_SHARES_MM
EXEC_SHORT: int = lib.PM_EXEC_SHORT
EXEC_SAMPLED: int = lib.PM_EXEC_SAMPLED
MMAP_PROT: int = lib.PM_MMAP_PROT
MMAP_SHARED: int = lib.PM_MMAP_SHARED
MMAP_HUGETLB: int = lib.PM_MMAP_HUGETLB
MOVED_KEEPS_SOURCE: int = lib.PM_MOVED_KEEPS_SOURCE
MOVED_MAY_BE_PARTIAL: int = lib.PM_MOVED_MAY_BE_PARTIAL
ADVISED_DONTFORK: int = lib.PM_ADVISED_DONTFORK
FORKED_SHARES_MM: int = lib.PM_FORKED_SHARES_MM
FORKED_UNPROBED: int = lib.PM_FORKED_UNPROBED
OBSERVED_DUMPABLE: int = lib.PM_OBSERVED_DUMPABLE
OBSERVED_CAPABLE: int = lib.PM_OBSERVED_CAPABLE
OBSERVED_AT_BEGINNING: int = lib.PM_OBSERVED_AT_BEGINNING
OBSERVED_AT_END: int = lib.PM_OBSERVED_AT_END
COMMAND_CUT: int = lib.PM_COMMAND_CUT

SMALL_STACK: int = lib.PM_SMALL_STACK  # in bytes
MEDIUM_STACK: int = lib.PM_MEDIUM_STACK
STACKS_A_SECOND: int = lib.PM_STACKS_A_SECOND
LONGEST_FUNCTION_TEXT: int = lib.PM_LONGEST_FUNCTION_TEXT  # in bytes

# The states in the probe's table of targets.
TARGET_HINTS: int = lib.PM_TARGET_HINTS
TARGET_SAMPLED: int = lib.PM_TARGET_SAMPLED
TARGET_AWAITS_EXEC: int = lib.PM_TARGET_AWAITS_EXEC

# struct pm_entry, unpacked: the fields of its header, and then its values. There are millions, so
# they stay plain tuples.
Entry = tuple[int, ...]

_HEADER = {name: field for name, field in ffi.typeof("struct pm_entry").fields if name != "values"}
_CODES = {2: "H", 4: "I", 8: "Q"}
_HEADER_FORMAT = "".join(_CODES[ffi.sizeof(field.type)] for field in _HEADER.values())
ENTRY = struct.Struct(f"<{_HEADER_FORMAT}{lib.PM_VALUES}Q")
KIND_OFFSET: int = ffi.offsetof("struct pm_entry", "kind")
PID_OFFSET: int = ffi.offsetof("struct pm_entry", "pid")


def _fields(*names: str) -> Callable[[Entry], Any]:
    return itemgetter(*map(list(_HEADER).index, names))


def _values(*indexes: int) -> Callable[[Entry], Any]:
    return itemgetter(*(len(_HEADER) + index for index in indexes))


# Each of these picks from an entry, and gives a tuple, or a lone number.
header_of = _fields("kind", "flags", "pid", "tid", "text", "time_ns")
time_of = _fields("time_ns")
flags_of = _fields("flags")
range_and_total_vm_of = _values(lib.PM_START, lib.PM_END, lib.PM_TOTAL_VM)
removed_bytes_of = _values(lib.PM_REMOVED_BYTES)
mmap_of = _values(
    lib.PM_START, lib.PM_END, lib.PM_MMAP_OFFSET, lib.PM_MMAP_INODE, lib.PM_MMAP_IDENTITY
)
sliced_mmap_of = itemgetter(
    *map(list(_HEADER).index, ("kind", "flags", "text", "time_ns")),
    *(len(_HEADER) + index for index in (lib.PM_START, lib.PM_END, lib.PM_MMAP_OFFSET)),
)
parent_of = _values(lib.PM_PARENT_PID, lib.PM_PARENT_TID)
seen_of = _values(lib.PM_SEEN_ADDRESS, lib.PM_SEEN_STACK_POINTER)
overflow_of = _values(lib.PM_OVERFLOW_UNTIL_NS)
clock_of = _values(lib.PM_CLOCK_WALL_NS, lib.PM_CLOCK_BOOT_NS)
function_of = _values(
    lib.PM_FUNCTION_NUMBER,
    lib.PM_FUNCTION_NAME_SIZE,
    lib.PM_FUNCTION_NAME_WIDTH,
    lib.PM_FUNCTION_FILE_WIDTH,
)
moved_of = _values(lib.PM_MOVED_FROM, lib.PM_MOVED_LENGTH, lib.PM_MOVED_TO, lib.PM_MOVED_NEW_LENGTH)
forked_of = _values(lib.PM_FORKED_PID, lib.PM_FORKED_BRK)
exec_done_of = _values(lib.PM_EXEC_DONE_HEAP, lib.PM_EXEC_DONE_STACK)
attaching_of = _values(lib.PM_ATTACHING_NAMESPACE)
observed_of = _values(lib.PM_OBSERVED_PID, lib.PM_OBSERVED_CGROUP)
observed_ids_of = _values(
    lib.PM_OBSERVED_REAL_IDS, lib.PM_OBSERVED_EFFECTIVE_IDS, lib.PM_OBSERVED_SAVED_IDS
)
crashed_of = _values(
    lib.PM_CRASHED_NS, lib.PM_CRASHED_SIGNAL, lib.PM_CRASHED_ADDRESS, lib.PM_CRASHED_PC
)
