"""Puts a perf.data's samples in time order, and stores them."""

from array import array
from bisect import bisect_right
from functools import lru_cache
from operator import itemgetter

from perfmapd.importer.attrs import STACK_USER, Attr, RawSample
from perfmapd.model.frames import KERNEL_MARKER, USER_MARKER, is_kernel_address, is_marker
from perfmapd.model.mapping import FOREVER
from perfmapd.native.samples import ENDS_UNKNOWN, SampleStore
from perfmapd.numbered import Numbered

_KERNEL, _USER = 1, 2  # the modes that are the host's
_NOT_UNWOUND = array("Q", [ENDS_UNKNOWN]).tobytes()
_MAX_WAITING = 300_000

_Waiting = tuple[int, tuple[int, int, int, int, int, int, bool, int], bytes]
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


class SampleSorter:
    """Holds samples back until they can be stored in time order."""

    def __init__(self, fd: int) -> None:
        self.count, self.first_ns, self.last_ns = 0, FOREVER, 0
        self.events: Numbered[Attr] = Numbered()
        self.threads: dict[tuple[int, int], int] = {}  # by pid and tid: when it was first sampled
        self._store = SampleStore(fd)
        self._waiting: list[_Waiting] = []
        self._complete_ns = 0

    def add(self, attr: Attr, mode: int, sample: RawSample, time_ns: int) -> None:
        ip, pid, tid, _, cpu, period, chain = sample
        if mode in (_KERNEL, _USER):
            callers = callers_of(chain, in_kernel := mode == _KERNEL)
            if attr.fields & STACK_USER and pid:
                callers += _NOT_UNWOUND
        else:  # a guest's or a hypervisor's: it is put in the half where nothing will name it
            callers, in_kernel = b"", not is_kernel_address(ip)
        fields = (time_ns, pid, tid, cpu, self.events[attr] & 0xFFFF, period, in_kernel, ip)
        self._waiting.append((time_ns, fields, callers))
        if len(self._waiting) > _MAX_WAITING:
            self._waiting.sort(key=_time)
            self._store_first(_MAX_WAITING // 2)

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

    def _store_first(self, count: int) -> None:
        ready, self._waiting = self._waiting[:count], self._waiting[count:]
        for time_ns, fields, callers in ready:
            self._store.add(fields, callers)
            self.threads.setdefault(fields[1:3], time_ns)
        if ready:
            self.count += count
            self.first_ns = min(self.first_ns, ready[0][0])
            self.last_ns = max(self.last_ns, ready[-1][0])
