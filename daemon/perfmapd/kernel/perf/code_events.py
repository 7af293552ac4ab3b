"""Listens on every CPU for kernel code that comes and goes: BPF, trampolines and modules."""

import os
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from perfmapd.kernel import system
from perfmapd.kernel.cpus import CpuWatch
from perfmapd.model.symbols.kernel_symbols import (
    KSYMBOL_RECORD,
    SymbolEvent,
    symbol_event,
    trailer_at,
)
from perfmapd.native.kernel_code import QuietRings
from perfmapd.native.syscalls import Attributes, Role, open_event, redirect_event

DESCRIPTORS_A_CPU = 3
_RING_BYTES = max(64 << 10, system.PAGE_SIZE)
_SAMPLE = 9
_TRACEFS = "/sys/kernel/tracing", "/sys/kernel/debug/tracing"
# Where each tracepoint has the word that locates the module's name.
_NAME_AT = {"module_load": 12, "module_free": 8}
_RAW_AT = 44  # after the header, id, ip, pid, tid, time and size


class ModuleEvent(NamedTuple):
    """A module's code is in place, or is about to be freed."""

    time_ns: int
    name: str
    is_load: bool


def _module_tracepoints() -> dict[int, str]:
    """Gives the names of both module tracepoints by their ids, or nothing without tracefs."""
    for folder in _TRACEFS:
        with suppress(OSError, ValueError):
            return {int(Path(folder, "events/module", n, "id").read_text()): n for n in _NAME_AT}
    return {}


class CodeEvents:
    """The events and their rings, for one thread at a time. Raises OSError without privileges."""

    def __init__(self) -> None:
        self._rings, self._tracepoints = QuietRings(), _module_tracepoints()
        self._fds: dict[int, list[int]] = {}  # by CPU
        self._cpus = CpuWatch(cpus := system.online_cpus())
        try:
            for cpu in cpus:
                self._open(cpu)
        except OSError:
            self.close()
            raise
        self.taken_ns = time.monotonic_ns()  # all that came before has been taken

    def _open(self, cpu: int) -> None:
        for fd in self._fds.pop(cpu, ()):
            os.close(fd)
        fds = self._fds[cpu] = [open_event(Attributes(Role.KERNEL_SYMBOLS), -1, cpu)]
        self._rings.add(fds[0], _RING_BYTES)
        for id in self._tracepoints:
            fds.append(open_event(Attributes(Role.TRACEPOINT, config=(id, 0, 0)), -1, cpu))
            redirect_event(fds[-1], fds[0])

    def close(self) -> None:
        while self._fds:
            for fd in self._fds.popitem()[1]:
                os.close(fd)

    def cover_new_cpus(self) -> int | None:
        """Listens on those that have come online. Returns since when any was not heard."""
        since_ns, arrivals = self._cpus.checked_ns, self._cpus.arrivals()
        with suppress(OSError):  # it has gone again, or they are tried next time
            for cpu in arrivals:
                self._open(cpu)
            self._cpus.accept()
        return since_ns if arrivals else None

    def take(self) -> list[SymbolEvent | ModuleEvent] | None:
        """Returns what has happened, in order, or None if some of it was lost."""
        self.taken_ns = time.monotonic_ns()
        records, has_lost = self._rings.take()
        return None if has_lost else sorted(self._decode(records), key=lambda event: event.time_ns)

    def _decode(self, records: bytes) -> Iterator[SymbolEvent | ModuleEvent]:
        at = 0
        while at < len(records):
            kind, size = struct.unpack_from("=I2xH", records, at)
            record, at = records[at : at + size], at + size
            if kind == KSYMBOL_RECORD:
                body = record[8:]
                (time_ns,) = struct.unpack_from("=8xQ", body, trailer_at(body))
                yield symbol_event(body, "=", time_ns)
            elif kind == _SAMPLE:
                (time_ns,), raw = struct.unpack_from("=Q", record, 32), record[_RAW_AT:]
                tracepoint = self._tracepoints[struct.unpack_from("=H", raw)[0]]
                (name_at,) = struct.unpack_from("=H", raw, _NAME_AT[tracepoint])
                name = raw[name_at:].partition(b"\0")[0].decode(errors="replace")
                yield ModuleEvent(time_ns, name, tracepoint == "module_load")
