"""Encodes procfs records for the journal, and decodes its blocks into events.

The journal is all that the tracker is told, in order, so replaying it gives the same facts.
"""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from typing import Any

from perfmapd.model import commands, events
from perfmapd.model.changes import Kind
from perfmapd.model.mapping import ANONYMOUS, Backing, Mapping, backing_of
from perfmapd.model.procmaps import parse_maps
from perfmapd.model.signals import Signal, Trait
from perfmapd.native import records
from perfmapd.native.records import ENTRY, Entry

_UNMAPPED_BY = {
    records.CALL_MUNMAP: Kind.MUNMAP,
    records.CALL_MREMAP: Kind.MREMAP_SHRANK,
    records.CALL_BRK: Kind.BRK_SHRANK,
    records.CALL_SHMDT: Kind.SHMDT,
    records.CALL_SHMAT: Kind.REPLACED,
    records.CALL_MMAP: Kind.REPLACED,
    records.CALL_UNTOLD: Kind.MISSING,
}
PERMS = records.MMAP_PROT | records.MMAP_SHARED
# By the width of a character.
_CODECS = {1: ("latin-1", "strict"), 2: ("utf-16-le", "surrogatepass"), 4: ("utf-32-le", "replace")}
_LOW = 0xFFFFFFFF
_new_tuple = tuple.__new__  # twice as fast as calling a named tuple's class


# A procfs record is a JSON list that begins with a tag. Recordings hold the tags, so they never
# change. The drain gives the record its time.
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
    """Encodes a reading of /proc/PID/maps.

    `traits` has the fields that follow the path, for the backing at each address.
    """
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


def command_record(pid: int, words: bytes, read_since_ns: int) -> bytes:
    return _record("command", pid, words.decode("latin-1"), read_since_ns)


def cgroup_record(id: int, name: str | None) -> bytes:
    return _record("cgroup", id, name)


def gone_record(pid: int, exited: bool, unseen_ns: int) -> bytes:
    return _record("gone", pid, exited, unseen_ns)


def lost_interval_record(since_ns: int) -> bytes:
    return _record("blind", since_ns)


def pfns_record(pid: int, since_ns: int, until_ns: int, pfns: dict[int, int]) -> bytes:
    return _record("sighted", pid, since_ns, until_ns, list(pfns.items()))


def _record(*fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def identity_from(fields: Any) -> events.Identity:
    """Rebuilds an identity from the lists that JSON made of it."""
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
        case ["command", pid, words, read_since_ns]:
            return events.Command(time_ns, pid, words.encode("latin-1"), read_since_ns)
        case ["cgroup", id, name]:
            return events.CgroupNamed(time_ns, id, name)
        case ["gone", pid, exited, unseen_ns]:
            return events.Gone(time_ns, pid, exited, unseen_ns)
        case ["blind", since_ns]:
            return events.LostInterval(time_ns, since_ns)
        case ["sighted", pid, since_ns, until_ns, pfns]:
            return events.PfnsRead(time_ns, pid, since_ns, until_ns, list(dict(pfns).items()))
    raise ValueError("unknown procfs record")


@lru_cache(256)
def _credentials(real: int, effective: int, saved: int, flags: int) -> events.Credentials:
    uids = real & _LOW, effective & _LOW, saved & _LOW
    gids = real >> 32, effective >> 32, saved >> 32
    is_capable = bool(flags & records.OBSERVED_CAPABLE)
    is_dumpable = bool(flags & records.OBSERVED_DUMPABLE and effective & _LOW)
    return events.Credentials(uids, gids, is_capable, is_dumpable)


def _decode_observed(entry: Entry, flags: int, time_ns: int) -> events.Observed:
    pid, cgroup = records.observed_of(entry)
    credentials = _credentials(*records.observed_ids_of(entry), flags)
    is_beginning = flags & records.OBSERVED_AT_BEGINNING != 0
    is_ending = flags & records.OBSERVED_AT_END != 0
    return _new_tuple(events.Observed, (time_ns, pid, credentials, cgroup, is_beginning, is_ending))


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)


def _decode_text(characters: bytes, width: int) -> str:
    """Decodes a Python string from its memory. A lone surrogate reads as in a traceback."""
    text = characters.decode(*_CODECS[width]).encode(errors="backslashreplace").decode()
    return text + "…" * (len(characters) == records.LONGEST_FUNCTION_TEXT)


def _decode_function(entry: Entry, time_ns: int, text: bytes) -> events.Function:
    number, size, name_width, file_width = records.function_of(entry)
    name, file = _decode_text(text[:size], name_width), _decode_text(text[size:], file_width)
    return events.Function(time_ns, number, name, file, records.flags_of(entry))


def _decode_signal(entry: Entry, tid: int, flags: int) -> Signal:
    time_ns, both, address, pc = records.crashed_of(entry)
    return Signal(tid, time_ns, both & _LOW, _signed(both) >> 32, address, pc, Trait(flags))


def decode_entry(entry: Entry, texts: list[bytes]) -> events.Event:
    """Decodes any kind but an mmap. The commonest come first."""
    kind, flags, pid, tid, text, time_ns = records.header_of(entry)
    if kind == records.OBSERVED:
        return _decode_observed(entry, flags, time_ns)
    start, end, total_vm = records.range_and_total_vm_of(entry)
    match kind:
        case records.UNMAPPED:
            cause = _UNMAPPED_BY.get(flags, Kind.KERNEL_UNMAPPED)
            return _new_tuple(events.Unmapped, (time_ns, pid, tid, start, end, cause, total_vm))
        case records.FORK:
            fork = events.Vfork if flags & records.FORK_SHARES_MM else events.Fork
            return _new_tuple(fork, (time_ns, pid, tid, *records.parent_of(entry)))
        case records.EXIT:
            return _new_tuple(events.Exit, (time_ns, pid, tid, records.parent_of(entry)[0]))
        case records.EXEC:
            comm = texts[text].decode(errors="backslashreplace")
            if flags & records.EXEC_SHORT:
                return events.ShortExec(time_ns, pid, comm, flags & records.EXEC_SAMPLED != 0)
            return events.Exec(time_ns, pid, comm)
        case records.COMMAND:
            words = texts[text] + commands.CUT if flags & records.COMMAND_CUT else texts[text]
            return _new_tuple(events.Command, (time_ns, pid, words, time_ns))
        case records.SEEN:
            return events.Seen(time_ns, pid, *records.seen_of(entry))
        case records.MAP_FIXED_BEGIN:
            is_brk = flags == records.CALL_BRK
            return _new_tuple(events.MapFixedBegin, (time_ns, pid, tid, start, end, is_brk))
        case records.IMPLICIT_UNMAP:
            fields = time_ns, pid, tid, start, end, records.removed_bytes_of(entry), total_vm
            return _new_tuple(events.ImplicitUnmap, fields)
        case records.MOVED:
            source, length, target, new_length = records.moved_of(entry)
            keeps_source = bool(flags & records.MOVED_KEEPS_SOURCE)
            may_be_partial = bool(flags & records.MOVED_MAY_BE_PARTIAL)
            move = source, length, target, new_length, keeps_source, may_be_partial
            return events.Moved(time_ns, pid, tid, *move, total_vm)
        case records.SYSCALL_BEGIN:
            return events.SyscallBegin(time_ns, pid, tid, flags == records.CALL_BRK)
        case records.COMM:
            return events.Rename(time_ns, pid, tid, texts[text].decode(errors="backslashreplace"))
        case records.DUP_MMAP:
            return events.DupMmap(time_ns, pid, tid)
        case records.FORKED:
            child, brk = records.forked_of(entry)
            shares_mm = bool(flags & records.FORKED_SHARES_MM)
            is_unprobed = bool(flags & records.FORKED_UNPROBED)
            return events.Forked(time_ns, pid, child, shares_mm, is_unprobed, brk, total_vm)
        case records.EXEC_DONE:
            heap, stack = records.exec_done_of(entry)
            return events.ExecDone(time_ns, pid, heap, stack, total_vm)
        case records.ATTACHING:
            return events.Attaching(time_ns, pid, tid, records.attaching_of(entry))
        case records.DETACHED:
            removed = records.removed_bytes_of(entry)
            return events.Detached(time_ns, pid, tid, start, end, removed, total_vm)
        case records.ADVISED:
            is_dontfork = bool(flags & records.ADVISED_DONTFORK)
            return events.Advised(time_ns, pid, tid, start, end, is_dontfork)
        case records.FUNCTION:
            return _decode_function(entry, time_ns, texts[text])
        case records.CRASHED:
            return events.Crashed(time_ns, pid, _decode_signal(entry, tid, flags))
        case records.PROCFS:
            return _decode_procfs_record(time_ns, texts[text])
        case records.OVERFLOW:
            return events.Overflow(time_ns, records.overflow_of(entry))
        case records.BUDGET:
            sheds_data, sheds_code = flags != records.SHED_NOTHING, flags == records.SHED_ALL
            return events.Budget(time_ns, pid, sheds_data, sheds_code)
        case records.CLOCK:
            return events.ClockSync(time_ns, *map(_signed, records.clock_of(entry)))
    raise ValueError(f"unknown kind of entry {kind}")


def split_block(plain: bytes) -> tuple[list[bytes], memoryview]:
    """Splits a journal block into its texts and its entries."""
    (count,) = struct.unpack_from("<I", plain)
    ends = struct.unpack_from(f"<{count}I", plain, 4)
    base = 4 + 4 * count
    texts = [plain[base + start : base + end] for start, end in pairwise((0, *ends))]
    return texts, memoryview(plain)[base + ends[-1] :]


def kinds_of(entries: memoryview) -> bytes:
    """Gives the kind of each entry, as a byte."""
    return entries[records.KIND_OFFSET :: ENTRY.size].tobytes()


@lru_cache(4096)
def backing_in(path: bytes, inode: int, generation_and_device: int, is_huge: bool) -> Backing:
    if path == b"//anon":
        return ANONYMOUS
    generation, device = divmod(generation_and_device, 1 << 32)
    return backing_of(device, inode, path, generation, is_huge)


def decode_entries(texts: list[bytes], entries: bytes | memoryview) -> Iterator[events.Event]:
    for entry in ENTRY.iter_unpack(entries):
        kind, flags, pid, tid, text, time_ns = records.header_of(entry)
        if kind == records.MMAP:
            start, end, offset, inode, identity = records.mmap_of(entry)
            backing = backing_in(texts[text], inode, identity, bool(flags & records.MMAP_HUGETLB))
            if not identity & _LOW:
                offset = 0  # perf gives an anonymous mapping's first address, where /proc shows 0
            fields = start, end, offset, flags & PERMS, backing, time_ns, time_ns
            mapping = _new_tuple(Mapping, fields)
            yield _new_tuple(events.Mmap, (time_ns, pid, tid, mapping, identity >> 32))
        else:
            yield decode_entry(entry, texts)


@contextmanager
def decoding() -> Iterator[None]:
    """Turns any failure to decode malformed bytes into a ValueError."""
    try:
        yield
    except (struct.error, LookupError, TypeError, AttributeError) as error:
        raise ValueError("malformed journal block") from error


def decode_events(plain: bytes) -> list[events.Event]:
    with decoding():
        return list(decode_entries(*split_block(plain)))
