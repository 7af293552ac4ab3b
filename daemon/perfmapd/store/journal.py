"""The journal: all that the tracker is told, in order. Replaying it gives the same facts."""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from typing import Any

from perfmapd.model import events
from perfmapd.model.changes import Kind
from perfmapd.model.mapping import ANONYMOUS, Backing, Mapping, backing_of
from perfmapd.model.procmaps import parse_maps
from perfmapd.native import blocks as kinds

ENTRY = struct.Struct("<HHIIIQ5Q")
# The probe's names for system calls, in native/bpf/calls.h.
_MUNMAP, _MREMAP, _BRK = 1, 2, 3
_UNMAPPED_BY = {_MUNMAP: Kind.MUNMAP, _MREMAP: Kind.MREMAP_SHRANK, _BRK: Kind.BRK_SHRANK}
_PERMS, _HUGE = 15, 16  # in an mmap's flags
_LOW = 0xFFFFFFFF
_new_tuple = tuple.__new__  # twice as fast as calling a named tuple's class


# A note is a JSON list: a tag, and the rest. The drain gives it its time.
def snapshot_begin_record(pid: int, resumed: bool) -> bytes:
    return _record("looking", pid, resumed)


def snapshot_record(
    pid: int,
    maps: bytes,
    threads: dict[int, str],
    heap: int,
    stack_top: int,
    shares_with: int | None,
    traits: dict[int, tuple[int, bool, int, bool]],
) -> bytes:
    """`traits` has the fields that follow the path, for the backing at each address."""
    text, lists = maps.decode("latin-1"), (list(traits.items()), list(threads.items()))
    return _record("snapshot", pid, text, *lists, heap, stack_top, shares_with)


def identity_record(
    pid: int,
    read_since_ns: int,
    parent_pid: int,
    started_ns: int,
    comm: str,
    identity: events.Identity,
) -> bytes:
    return _record("identified", pid, read_since_ns, parent_pid, started_ns, comm, identity)


def cgroup_record(id: int, name: str | None) -> bytes:
    return _record("cgroup", id, name)


def gone_record(pid: int, exited: bool, unseen_ns: int) -> bytes:
    return _record("gone", pid, exited, unseen_ns)


def lost_interval_record(since_ns: int) -> bytes:
    return _record("blind", since_ns)


def pfns_record(pid: int, since_ns: int, until_ns: int, frames: dict[int, int]) -> bytes:
    return _record("sighted", pid, since_ns, until_ns, list(frames.items()))


def _record(*fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def identity_from(fields: Any) -> events.Identity:
    """As JSON gives it back."""
    (uids, gids, *flags), cgroup, namespaces = fields
    return events.Identity(events.Credentials(tuple(uids), tuple(gids), *flags), cgroup, namespaces)


def _decode_procfs_record(time_ns: int, text: bytes) -> events.ProcfsRecord:
    match json.loads(text):
        case ["looking", pid, resumed]:
            return events.SnapshotBegin(time_ns, pid, resumed)
        case ["snapshot", pid, maps, traits, threads, *rest]:
            mappings = parse_maps(maps.encode("latin-1"), time_ns, dict(traits))
            return events.Snapshot(time_ns, pid, mappings, dict(threads), *rest)
        case ["identified", pid, read_since_ns, parent_pid, started_ns, comm, fields]:
            who = identity_from(fields)
            return events.Identified(time_ns, pid, read_since_ns, parent_pid, started_ns, comm, who)
        case ["cgroup", id, name]:
            return events.CgroupNamed(time_ns, id, name)
        case ["gone", pid, exited, unseen_ns]:
            return events.Gone(time_ns, pid, exited, unseen_ns)
        case ["blind", since_ns]:
            return events.LostInterval(time_ns, since_ns)
        case ["sighted", pid, since_ns, until_ns, frames]:
            return events.PfnsRead(time_ns, pid, since_ns, until_ns, list(dict(frames).items()))
    raise ValueError("unknown note")


def _decode_report(
    kind: int, flags: int, pid: int, tid: int, time_ns: int, values: tuple[int, ...]
) -> events.Event:
    a, b, c, d, total = values
    match kind:
        case kinds.MAP_FIXED_BEGIN:
            return _new_tuple(events.MapFixedBegin, (time_ns, pid, tid, a, b, flags == _BRK))
        case kinds.IMPLICIT_UNMAP:
            return _new_tuple(events.ImplicitUnmap, (time_ns, pid, tid, a, b, c, total))
        case kinds.MOVED:
            return events.Moved(
                time_ns, pid, tid, a, b, c, d, bool(flags & 1), bool(flags & 2), total
            )
        case kinds.SYSCALL_BEGIN:
            return events.SyscallBegin(time_ns, pid, tid, flags == _BRK)
        case kinds.ATTACHING:
            return events.Attaching(time_ns, pid, tid, a)
        case kinds.DUP_MMAP:
            return events.DupMmap(time_ns, pid, tid)
        case kinds.FORKED:
            return events.Forked(time_ns, pid, a, bool(flags & 1), bool(flags & 2), b, total)
        case kinds.EXEC_DONE:
            return events.ExecDone(time_ns, pid, a, b, total)
        case kinds.DETACHED:
            return events.Detached(time_ns, pid, tid, a, b, c, total)
        case kinds.ADVISED:
            return events.Advised(time_ns, pid, tid, a, b, bool(flags))
        case kinds.OBSERVED:
            uids, gids = (b & _LOW, d & _LOW, c & _LOW), (b >> 32, d >> 32, c >> 32)
            who = events.Credentials(uids, gids, bool(flags & 2), bool(flags & 1 and uids[1]))
            return events.Observed(time_ns, a, who, total, bool(flags & 4), bool(flags & 8))
        case kinds.CLOCK:
            return events.ClockSync(time_ns, a - (a >> 63 << 64), b - (b >> 63 << 64))
    raise ValueError(f"unknown kind of entry {kind}")


def _decode_other(
    kind: int, pid: int, tid: int, text: bytes, time_ns: int, values: tuple[int, ...]
) -> events.Event:
    match kind:
        case kinds.SEEN:
            return events.Seen(time_ns, pid, *values[:2])
        case kinds.FORK:
            return events.Fork(time_ns, pid, tid, *values[:2])
        case kinds.EXIT:
            return events.Exit(time_ns, pid, tid, values[0])
        case kinds.EXEC:
            return events.Exec(time_ns, pid, text.decode(errors="backslashreplace"))
        case kinds.COMM:
            return events.Rename(time_ns, pid, tid, text.decode(errors="backslashreplace"))
        case kinds.OVERFLOW:
            return events.Overflow(time_ns, values[0])
        case kinds.PROCFS:
            return _decode_procfs_record(time_ns, text)
    raise ValueError(f"unknown kind of entry {kind}")


def split_block(plain: bytes) -> tuple[list[bytes], memoryview]:
    """Its texts and its entries."""
    (count,) = struct.unpack_from("<I", plain)
    ends = struct.unpack_from(f"<{count}I", plain, 4)
    base = 4 + 4 * count
    texts = [plain[base + start : base + end] for start, end in pairwise((0, *ends))]
    return texts, memoryview(plain)[base + ends[-1] :]


@lru_cache(4096)
def backing_in(path: bytes, inode: int, generation_and_device: int, is_huge: bool) -> Backing:
    if path == b"//anon":
        return ANONYMOUS
    generation, device = divmod(generation_and_device, 1 << 32)
    return backing_of(device, inode, path, generation, is_huge)


def decode_entries(texts: list[bytes], entries: bytes | memoryview) -> Iterator[events.Event]:
    for kind, flags, pid, tid, text, time_ns, a, b, c, d, e in ENTRY.iter_unpack(entries):
        if kind == kinds.MMAP:
            backing = backing_in(texts[text], d, e, bool(flags & _HUGE))
            # An anonymous mapping's offset is its first address, where /proc shows 0.
            shown = (a, b, c if e & _LOW else 0, flags & _PERMS, backing, time_ns, time_ns)
            yield _new_tuple(events.Mmap, (time_ns, pid, tid, _new_tuple(Mapping, shown), e >> 32))
        elif kind == kinds.UNMAPPED:
            yield _new_tuple(events.Unmapped, (time_ns, pid, tid, a, b, _UNMAPPED_BY[flags], e))
        elif kind > kinds.PROCFS:
            yield _decode_report(kind, flags, pid, tid, time_ns, (a, b, c, d, e))
        else:
            yield _decode_other(kind, pid, tid, texts[text], time_ns, (a, b, c, d, e))


@contextmanager
def decoding() -> Iterator[None]:
    """Raises ValueError if the bytes are malformed."""
    try:
        yield
    except (struct.error, LookupError, TypeError, AttributeError) as error:
        raise ValueError("malformed journal block") from error


def decode_events(plain: bytes) -> list[events.Event]:
    with decoding():
        return list(decode_entries(*split_block(plain)))
