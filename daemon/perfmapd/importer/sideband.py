"""The records of a perf.data that tell of processes and mappings, as the tracker's events."""

import re
import struct
from operator import itemgetter
from typing import Any

from perfmapd.importer.description import padded, text_of
from perfmapd.importer.injected import InjectedFunction, is_injected, lost_memory
from perfmapd.model import events
from perfmapd.model.mapping import (
    EXECUTE,
    NO_DEVICE,
    READ,
    SHARED,
    SMALLEST_PAGE_BITS,
    VDSO,
    WRITE,
    Backing,
    Mapping,
    backing_of,
    device_of,
)
from perfmapd.model.symbols.kernel_symbols import KSYMBOL_RECORD, SymbolEvent, symbol_event
from perfmapd.numbered import Numbered

MMAP, COMM, EXIT, FORK, MMAP2 = 1, 3, 4, 7, 10
_KERNEL, _USER = 1, 2
_IS_DATA = _IS_EXEC = _IS_MADE_UP = 1 << 13  # in the `misc` of an MMAP, a COMM and a FORK
_HAS_BUILD_ID = 1 << 14
KERNEL_TEXT = b"[kernel.kallsyms]"
_MODULE = re.compile(rb"\[([\w-]+)\]|.*/([\w-]+)\.ko(?:\.\w+)?")
_MAP_SHARED = 1


def _is_process(pid: int) -> bool:
    return 0 < pid < 2**31


class Sideband:
    """Collects the tracker's events.

    Time 0 is that of what perf read from /proc before it began.
    """

    def __init__(self, order: str) -> None:
        self.events: list[Any] = []
        self.build_ids: dict[Backing, bytes] = {}  # where a mapping's own record has it
        self.kernel_build_id: bytes | None = None
        self.kernel_landmark: tuple[bytes, int] | None = None  # a symbol, and its address then
        self.kernel_symbols: list[SymbolEvent] = []
        self.modules: set[tuple[str, int]] = set()  # each one's name and address
        self.injected: list[InjectedFunction] = []
        self._order = order
        self._files: Numbered[tuple[bytes, bytes | None]] = Numbered()  # that came with no inode

    def add(self, kind: int, misc: int, body: bytes, time_ns: int) -> None:
        """Decodes a record, whose `body` has lost its trailer. Raises struct.error."""
        if kind in (MMAP, MMAP2):
            self._add_mapping(kind, misc, body, time_ns)
        elif kind == KSYMBOL_RECORD:
            self.kernel_symbols.append(symbol_event(body, self._order, time_ns))
        elif kind == COMM:
            pid, tid = struct.unpack_from(self._order + "II", body)
            if _is_process(pid) and misc & _IS_EXEC:
                self.events.append(events.Exec(time_ns, pid, text_of(body[8:])))
            elif _is_process(pid):
                self.events.append(events.Rename(time_ns, pid, tid, text_of(body[8:])))
        else:
            pid, parent_pid, tid, parent_tid = struct.unpack_from(self._order + "4I", body)
            parent_pid = parent_pid if _is_process(parent_pid) else 0
            if _is_process(pid) and kind == EXIT:
                self.events.append(events.Exit(time_ns, pid, tid, parent_pid))
            elif _is_process(pid) and time_ns and not misc & _IS_MADE_UP:
                self.events.append(events.Fork(time_ns, pid, tid, parent_pid, parent_tid))

    def _add_mapping(self, kind: int, misc: int, body: bytes, time_ns: int) -> None:
        pid, tid, start, size, offset = struct.unpack_from(self._order + "II3Q", body)
        path = body[32 if kind == MMAP else 64 :].partition(b"\0")[0]
        major = minor = inode = generation = prot = flags = 0
        build_id = None
        if kind == MMAP2:
            fields = struct.unpack_from(self._order + "IIQQII", body, 32)
            prot, flags = fields[4:]
            if misc & _HAS_BUILD_ID:
                build_id = padded(body[36 : 36 + body[32]]) if body[32] else None
            else:
                major, minor, inode, generation = fields[:4]
        if misc & 7 == _KERNEL and path.startswith(KERNEL_TEXT):
            self.kernel_landmark = path.removeprefix(KERNEL_TEXT), offset
            self.kernel_build_id = build_id
        elif misc & 7 == _KERNEL and (module := _MODULE.fullmatch(path)):
            self.modules.add((text_of(module[1] or module[2]).replace("-", "_"), start))
        if misc & 7 not in (0, _USER) or not _is_process(pid):
            return
        if not 0 < size < 2**63 or start + size >= 2**64 or offset + size >= 2**64:
            raise struct.error
        if is_injected(path):
            self.injected.append(InjectedFunction(time_ns, pid, start, size, offset, inode, path))
            return
        if (start | size) & (1 << SMALLEST_PAGE_BITS) - 1:
            raise struct.error
        device = device_of(major & 0xFFF, minor & 0xFFFFF)
        if not device and path.startswith(b"/") and not path.startswith(b"//"):
            device, inode = NO_DEVICE, self._files[path, build_id] + 1
        backing = backing_of(device, inode if device else 0, path, generation & 0xFFFFFFFF)
        if build_id:
            self.build_ids[backing] = build_id
        # Before Linux 3.16 nothing says how it is protected, but for whether it is code.
        perms = prot & 7 | (SHARED if flags & _MAP_SHARED else 0)
        if not misc & _IS_DATA and not prot:
            perms |= READ | EXECUTE
        elif not (prot or flags):
            perms = READ | WRITE
        mapping = Mapping(start, start + size, offset if device else 0, perms, backing, 0, 0)
        self.events.append(events.Mmap(time_ns, pid, tid, mapping))

    def in_order(self, threads: dict[tuple[int, int], int], first_ns: int) -> list[events.Event]:
        """Sorts the events, and adds those that the tracker needs and perf leaves out.

        `threads` are the sampled ones.
        """
        known = {(event.pid, getattr(event, "tid", event.pid)) for event in self.events}
        found = list(self.events)
        for (pid, tid), time_ns in threads.items():
            if not pid and not tid:
                found.append(events.Rename(0, 0, 0, "swapper"))
            elif _is_process(pid) and (pid, tid) not in known:
                found.append(events.Fork(time_ns, pid, tid, pid, pid))
        found += lost_memory(found, self.injected) if self.injected else ()
        found.sort(key=itemgetter(0))
        # Each gets a moment of its own, in the order of the file.
        earliest_ns = max(first_ns - 2 * sum(not event.time_ns for event in found) - 1, 1)
        for index, event in enumerate(found):
            time_ns = event.time_ns or earliest_ns + 2 * index
            if isinstance(event, events.Mmap):
                mapping = event.mapping._replace(born_ns=time_ns, reported_ns=time_ns)
                event = event._replace(mapping=mapping)
            found[index] = event._replace(time_ns=time_ns)
        return _with_ends_of_exec(found)


def _with_ends_of_exec(found: list[events.Event]) -> list[events.Event]:
    """Adds an ExecDone to each exec that has no vDSO.

    The tracker takes the vDSO for the end of an exec, and some kernels report none.
    """
    ordered: list[events.Event] = []
    have_vdso: set[int] = set()
    for event in reversed(found):
        if isinstance(event, events.Mmap) and event.mapping.backing == VDSO:
            have_vdso.add(event.pid)
        elif isinstance(event, events.Exec):
            if event.pid not in have_vdso:
                ordered.append(events.ExecDone(event.time_ns, event.pid, 0, 0))
            have_vdso.discard(event.pid)
        ordered.append(event)
    return ordered[::-1]
