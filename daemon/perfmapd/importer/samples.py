"""Puts a perf.data's samples in time order, and stores them."""

import pickle
import tempfile
from array import array
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import IO

from perfmapd.importer.attrs import Attr, RawSample, UserStack
from perfmapd.model.frames import KERNEL_MARKER, USER_MARKER, is_kernel_address, is_marker
from perfmapd.model.mapping import FOREVER
from perfmapd.native.samples import DataAccess, SampleStore
from perfmapd.numbered import Numbered

_KERNEL, _USER = 1, 2  # the modes that are the host's
_MAX_WAITING, _MAX_WAITING_BYTES = 300_000, 256 << 20

_Fields = tuple[int, int, int, int, int, int, bool, int]
_Waiting = tuple[int, _Fields, bytes, UserStack | None, DataAccess | None]
# Gives a sample's user callers by its pid, its time, whether it is in the kernel, and its stack.
Unwind = Callable[[int, int, bool, UserStack], bytes]
_time = itemgetter(0)


@lru_cache(maxsize=1 << 14)
def callers_of(chain: bytes, in_kernel: bool) -> bytes:
    """Turns perf's call chain into a sample's callers.

    A chain begins with the sample's own address. A guest's part, and what follows it, is cut.
    """
    words = array("Q", chain)
    if (
        words
        and not in_kernel
        and words[0] == USER_MARKER
        and not is_marker(max(words[1:], default=0))
    ):
        return chain[16:]
    parts = {KERNEL_MARKER: array("Q"), USER_MARKER: array("Q")}
    part = parts[KERNEL_MARKER if in_kernel else USER_MARKER]
    for address in words:
        if not is_marker(address):
            part.append(address)
        elif address in parts:
            part = parts[address]
        else:
            break
    kernel, user = parts.values()
    if not in_kernel:
        return user[1:].tobytes()
    return (kernel[1:] + (array("Q", [USER_MARKER]) + user if user else user)).tobytes()


def _kernels_part(callers: bytes) -> bytes:
    words = array("Q", callers)
    return callers[: 8 * words.index(USER_MARKER)] if USER_MARKER in words else callers


class SampleSorter:
    """Holds samples back until they can be stored in time order.

    From the first that has a copy of a stack, they wait for `unwind` in a file in `folder`.
    """

    def __init__(self, fd: int, folder: Path) -> None:
        self.count = self.data_count = 0
        self.first_ns, self.last_ns = FOREVER, 0
        self.events: Numbered[Attr] = Numbered()
        self.threads: dict[tuple[int, int], int] = {}  # by pid and tid: when it was first sampled
        self._store, self._folder = SampleStore(fd), folder
        self._waiting: list[_Waiting] = []
        self._waiting_bytes = self._complete_ns = 0
        self._spool: IO[bytes] | None = None

    def add(self, attr: Attr, mode: int, sample: RawSample, time_ns: int) -> None:
        ip, pid, tid, _, cpu, period, chain, stack, access = sample
        if mode not in (_KERNEL, _USER):  # it is put in the half where nothing will name it
            callers, in_kernel, stack = b"", not is_kernel_address(ip), None
        else:
            callers = callers_of(chain, in_kernel := mode == _KERNEL)
        if stack:
            callers = _kernels_part(callers) if in_kernel else b""
            self._waiting_bytes += len(stack[3])
            self._spool = self._spool or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        fields = (time_ns, pid, tid, cpu, self.events[attr] & 0xFFFF, period, in_kernel, ip)
        self.data_count += access is not None
        self._waiting.append((time_ns, fields, callers, stack, access))
        if len(self._waiting) > _MAX_WAITING or self._waiting_bytes > _MAX_WAITING_BYTES:
            self._waiting.sort(key=_time)
            self._store_first(len(self._waiting) // 2)

    def end_round(self) -> None:
        """Stores what is older than the round before, since perf has now emptied every ring."""
        self._waiting.sort(key=_time)
        latest_ns = self._waiting[-1][0] if self._waiting else self._complete_ns
        self._store_first(bisect_right(self._waiting, self._complete_ns, key=_time))
        self._complete_ns = latest_ns

    def finish(self) -> None:
        self._waiting.sort(key=_time)
        self._store_first(len(self._waiting))
        self._store.flush()

    @property
    def has_stacks(self) -> bool:
        return self._spool is not None

    def unwind(self, unwind: Unwind, progress: Callable[[float], None]) -> None:
        """Stores the samples that have waited for their maps to be known."""
        if not self._spool:
            return
        with self._spool as spool:
            size = spool.tell()
            spool.seek(0)
            while spool.tell() < size:
                progress(spool.tell() / size)
                for time_ns, fields, callers, stack, access in pickle.load(spool):
                    users = unwind(fields[1], time_ns, fields[6], stack) if stack else b""
                    self._store.add(fields, callers + users, access)
        self._store.flush()

    def _store_first(self, count: int) -> None:
        ready, self._waiting = self._waiting[:count], self._waiting[count:]
        if self._spool:
            pickle.dump(ready, self._spool)
            self._waiting_bytes = sum(len(stack[3]) for *_, stack, _ in self._waiting if stack)
        for time_ns, fields, callers, _, access in ready:
            if not self._spool:
                self._store.add(fields, callers, access)
            self.threads.setdefault(fields[1:3], time_ns)
        if ready:
            self.count += count
            self.first_ns = min(self.first_ns, ready[0][0])
            self.last_ns = max(self.last_ns, ready[-1][0])
