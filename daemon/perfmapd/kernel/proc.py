"""Reads about processes in /proc. One that has gone raises ProcessLookupError."""

import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import psutil

from perfmapd.errors import is_out_of_descriptors
from perfmapd.model import commands
from perfmapd.model.events import Credentials, Identity
from perfmapd.native import syscalls
from perfmapd.workers.polling import readable

_PF_EXITING, _PF_FORKNOEXEC = 4, 0x40
_MAX_ENTRIES = 256  # of a directory that an untrusted process fills
TICK_NS = 1_000_000_000 // os.sysconf("SC_CLK_TCK")
_NAMESPACES = ("pid", "mnt", "user", "ipc")
_SIZES = re.compile(rb"^(?:Vm|Rss).*", re.MULTILINE)
_COMPARISONS = 8  # since a space may change between two readings
_STATUS = re.compile(rb"^(Tgid|NStgid|Uid|Gid|CapPrm|Umask):\t(.*)$", re.MULTILINE)


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that are needed."""

    comm: str
    parent_pid: int
    is_exiting: bool
    started_ns: int  # CLOCK_MONOTONIC, to the tick
    heap: int  # where it starts. Like the next, 0 if it is hidden from us
    stack_top: int
    is_forked: bool  # and has not called exec since
    state: str  # its letter


def _read(path: str, size: int = -1) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(size)
    except FileNotFoundError:
        raise ProcessLookupError from None


def parse_stat(text: bytes, suspended_ns: int) -> Stat:
    # A name may hold anything, brackets and newlines too.
    head, _, tail = text.rpartition(b") ")
    fields = tail.split()
    if len(fields) < 45:
        raise ProcessLookupError
    comm = head.partition(b"(")[2].decode(errors="backslashreplace")
    started_ns = int(fields[19]) * TICK_NS - suspended_ns
    is_exiting, is_forked = (bool(int(fields[6]) & flag) for flag in (_PF_EXITING, _PF_FORKNOEXEC))
    heap, stack_top = int(fields[44]), int(fields[25])
    return Stat(
        comm, int(fields[1]), is_exiting, started_ns, heap, stack_top, is_forked, fields[0].decode()
    )


def stat(pid: int, tid: int) -> Stat:
    suspended_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - time.monotonic_ns()
    return parse_stat(_read(f"/proc/{pid}/task/{tid}/stat"), suspended_ns)


def parent_of(pid: int) -> int | None:
    """Returns a process's parent, or None if the process has gone or is hidden."""
    with suppress(ProcessLookupError, PermissionError, IndexError):
        # This is read for every process at once, so the other fields are not parsed.
        return int(_read(f"/proc/{pid}/stat").rpartition(b") ")[2].split(maxsplit=2)[1])
    return None


def all_pids() -> list[int]:
    return psutil.pids()


def descendants(pid: int) -> list[int]:
    """Lists a process's descendants. psutil would list none if any process at all were hidden."""
    children = defaultdict(list)
    for other in all_pids():
        children[parent_of(other)].append(other)
    found = children.pop(pid, [])
    for parent in found:  # which grows meanwhile
        found += children.pop(parent, [])
    return found


def thread_ids(pid: int) -> list[int]:
    """Lists a process's threads. One that has gone or is hidden has none."""
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def is_hidden(pid: int) -> bool:
    """Tells whether a process is running, though /proc does not show it.

    Mounted with hidepid, /proc shows a user only the processes that they could ptrace.
    """
    if thread_ids(pid):
        return False
    try:
        fd = os.pidfd_open(pid)
    except (OSError, OverflowError) as error:
        if is_out_of_descriptors(error):
            raise
        return False
    has_exited = bool(readable([fd]))
    os.close(fd)
    return not has_exited


def live_threads(pid: int) -> dict[int, str]:
    """Returns names by tid, but not of exiting threads, whose end may have been reported."""
    threads = {}
    for tid in thread_ids(pid):
        with suppress(ProcessLookupError):
            if not (found := stat(pid, tid)).is_exiting:
                threads[tid] = found.comm
    if not threads:
        raise PermissionError if is_hidden(pid) else ProcessLookupError
    return threads


def maps(pid: int, tids: list[int]) -> tuple[bytes, Stat]:
    """Reads the maps through any thread that has them: a leader that has exited shows none."""
    for tid in tids:
        with suppress(ProcessLookupError):
            text = _read(f"/proc/{pid}/task/{tid}/maps")
            # A thread that left half way through would have cut the text short.
            if not (found := stat(pid, tid)).is_exiting:
                return text, found
    raise ProcessLookupError


def shares_space(pid: int, other_pid: int) -> bool | None:
    """Tells whether it shares its space with a possible ancestor. None if there is no telling."""
    with suppress(OSError):
        return syscalls.have_one_space(pid, other_pid)
    # Before Linux 5.12 a kernel may lack kcmp, and a container may forbid it. Only one space gives
    # the same sizes twice: a copy has yet to fault its files in.
    with suppress(OSError):
        if not stat(pid, pid).is_forked:
            return False
        for _ in range(_COMPARISONS):
            ours, theirs = (_SIZES.findall(_read(f"/proc/{p}/status")) for p in (pid, other_pid))
            if ours and ours == theirs:
                return True
    return None


def _status(task: int | str) -> dict[bytes, bytes]:
    return dict(_STATUS.findall(_read(f"/proc/{task}/status")))


def leader_of(tid: int) -> int:
    return int(_status(tid)[b"Tgid"])


def identity(pid: int) -> Identity:
    status = _status(pid)
    uids, gids = (tuple(map(int, status[key].split()[:3])) for key in (b"Uid", b"Gid"))
    cgroup = re.search(rb"^0::(.*)$", _read(f"/proc/{pid}/cgroup"), re.MULTILINE)
    namespaces = {}
    is_dumpable = False
    with suppress(OSError):
        # The files of a process that is not dumpable are root's. Of root's own that tells nothing.
        is_dumpable = os.stat(f"/proc/{pid}/status").st_uid == uids[1] != 0
        for name in _NAMESPACES:
            namespaces[name] = os.stat(f"/proc/{pid}/ns/{name}").st_ino
    path = cgroup[1].decode(errors="backslashreplace") if cgroup else None
    credentials = Credentials(uids, gids, bool(int(status[b"CapPrm"], 16)), is_dumpable)
    return Identity(credentials, path, namespaces)


def command_line(pid: int) -> bytes:
    """Returns its words, or nothing for a kernel thread or in the middle of an exec."""
    words = _read(f"/proc/{pid}/cmdline", commands.LONGEST)
    return words + commands.CUT if len(words) == commands.LONGEST else words


def own_view(pid: int, tid: int) -> tuple[int, set[int], int]:
    """Returns its pid as it sees it, its uids, and how far ahead its CLOCK_MONOTONIC is."""
    status = _status(f"{pid}/task/{tid}")
    if b"Umask" not in status:  # it has let go of its root, and of its namespaces
        raise ProcessLookupError
    offset_ns = 0
    with suppress(ProcessLookupError, ValueError):
        seconds, ns = _read(f"/proc/{pid}/timens_offsets").split()[1:3]
        offset_ns = int(seconds) * 1_000_000_000 + int(ns)
    number = int(status.get(b"NStgid", status[b"Tgid"]).split()[-1])
    return number, set(map(int, status[b"Uid"].split())), offset_ns


def descriptors(pid: int, tid: int) -> list[str]:
    try:
        with os.scandir(f"/proc/{pid}/task/{tid}/fd") as entries:
            return [entry.path for entry in islice(entries, _MAX_ENTRIES)]
    except OSError:
        return []


def writes_from_start(pid: int, tid: int, file: os.stat_result) -> bool:
    """Tells whether it has the file open for writing, and not for appending."""
    for path in descriptors(pid, tid):
        with suppress(OSError, ValueError, IndexError):
            if os.path.samestat(os.stat(path), file):
                flags = int(_read(path.replace("/fd/", "/fdinfo/")).split()[3], 8)
                return bool(flags & os.O_ACCMODE) and not flags & os.O_APPEND
    return False


def files_at_hand(pid: int, tid: int) -> list[bytes]:
    """Returns its open files and arguments, then its own and its program's folder with a slash."""
    paths = []
    for path in descriptors(pid, tid):
        with suppress(OSError):
            paths.append(os.readlink(os.fsencode(path)))
    with suppress(OSError):
        home, program = (os.readlink(b"/proc/%d/%s" % (tid, link)) for link in (b"cwd", b"exe"))
        words = _read(f"/proc/{tid}/cmdline").split(b"\0")[1:_MAX_ENTRIES]
        paths += (os.path.join(home, word) for word in words if word)
        paths += (program, home + b"/", os.path.dirname(program) + b"/")
    return paths


def is_alive(pid: int, started_before_ns: int | None = None) -> bool:
    """Tells whether any thread of the process has yet to begin exiting."""
    for tid in thread_ids(pid):
        with suppress(ProcessLookupError, PermissionError):
            if not stat(pid, tid).is_exiting:
                return started_before_ns is None or stat(pid, pid).started_ns < started_before_ns
    return False
