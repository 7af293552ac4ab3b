"""The journal: all that the tracker is told, in order. Replaying it gives the same facts."""

import json
import struct
from collections.abc import Iterator
from itertools import pairwise

from perfmapd.maps import events
from perfmapd.maps.mapping import ANONYMOUS, Backing, Mapping
from perfmapd.maps.procmaps import parse_maps
from perfmapd.native import blocks as kinds
from perfmapd.store.blocks import Block

_ENTRY = struct.Struct("<HHIIIQ5Q")


# A note is a JSON list: a tag, a pid, and the rest. The drain gives it its time.
def looking_note(pid: int, resumed: bool) -> bytes:
    return _note("looking", pid, resumed)


def snapshot_note(pid: int, maps: bytes, threads: dict[int, str]) -> bytes:
    return _note("snapshot", pid, maps.decode("latin-1"), list(threads.items()))


def identified_note(
    pid: int, parent_pid: int, started_ns: int, comm: str, identity: events.Identity
) -> bytes:
    return _note("identified", pid, parent_pid, started_ns, comm, identity)


def gone_note(pid: int, exited: bool) -> bytes:
    return _note("gone", pid, exited)


def _note(*fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def _decode_note(time_ns: int, text: bytes) -> events.Note:
    match json.loads(text):
        case ["looking", pid, resumed]:
            return events.Looking(time_ns, pid, resumed)
        case ["snapshot", pid, maps, threads]:
            mappings = parse_maps(maps.encode("latin-1"), time_ns)
            return events.Snapshot(time_ns, pid, mappings, dict(threads))
        case ["identified", pid, parent_pid, started_ns, comm, [uids, gids, *rest]]:
            identity = events.Identity(tuple(uids), tuple(gids), *rest)
            return events.Identified(time_ns, pid, parent_pid, started_ns, comm, identity)
        case ["gone", pid, exited]:
            return events.Gone(time_ns, pid, exited)
    raise ValueError("unknown note")


def _decode_other(
    kind: int, pid: int, tid: int, text: bytes, time_ns: int, values: tuple[int, ...]
) -> events.Event:
    match kind:
        case kinds.SEEN:
            return events.Seen(time_ns, pid)
        case kinds.BRK:
            return events.Brk(time_ns, pid, values[0])
        case kinds.FORK:
            return events.Fork(time_ns, pid, tid, *values[:2])
        case kinds.EXIT:
            return events.Exit(time_ns, pid, tid, values[0])
        case kinds.EXEC:
            return events.Exec(time_ns, pid, text.decode(errors="backslashreplace"))
        case kinds.COMM:
            return events.Rename(time_ns, pid, tid, text.decode(errors="backslashreplace"))
        case kinds.MREMAP:
            return events.Mremap(time_ns, pid, *values)
        case kinds.SHMDT:
            return events.Shmdt(time_ns, pid, values[0])
        case kinds.OVERFLOW:
            return events.Overflow(time_ns, values[0])
        case kinds.NOTE:
            return _decode_note(time_ns, text)
    raise ValueError(f"unknown kind of entry {kind}")


def _decode(plain: bytes) -> Iterator[events.Event]:
    (count,) = struct.unpack_from("<I", plain)
    ends = struct.unpack_from(f"<{count}I", plain, 4)
    base = 4 + 4 * count
    texts = [plain[base + start : base + end] for start, end in pairwise((0, *ends))]
    entries = _ENTRY.iter_unpack(plain[base + ends[-1] :])
    for kind, perms, pid, tid, text, time_ns, a, b, c, d, e in entries:
        if kind == kinds.MMAP:
            path, device = texts[text], e & 0xFFFFFFFF
            backing = ANONYMOUS if path == b"//anon" else Backing(device, d, path)
            # An anonymous mapping's offset is its first address, where /proc shows 0.
            mapping = Mapping(a, b, c if device else 0, perms, backing, time_ns, time_ns)
            yield events.Mmap(time_ns, pid, tid, mapping, e >> 32)
        elif kind == kinds.MUNMAP:
            yield events.Munmap(time_ns, pid, a, b)
        else:
            yield _decode_other(kind, pid, tid, texts[text], time_ns, (a, b, c, d, e))


def decode_events(plain: bytes) -> list[events.Event]:
    """Raises ValueError if the bytes are malformed."""
    try:
        return list(_decode(plain))
    except (struct.error, IndexError, TypeError, AttributeError) as error:
        raise ValueError("malformed journal block") from error


def read_events(fd: int, block: Block) -> list[events.Event]:
    """A damaged block reads as the loss that it is."""
    try:
        return decode_events(bytes(block.read(fd) or b""))
    except ValueError:
        return [events.Overflow(block.header.first_ns, block.header.last_ns)]
