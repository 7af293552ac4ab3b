"""Reads and writes blocks of samples."""

import struct
from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from perfmapd.native._c import checked, ffi, lib, owned

# The last of an unwound sample's callers says how its stack ends.
ENDS_AT_ENTRY: int = 2**64 + lib.PM_ENDS_AT_ENTRY
ENDS_DEEPER: int = 2**64 + lib.PM_ENDS_DEEPER
ENDS_UNCOPIED: int = 2**64 + lib.PM_ENDS_UNCOPIED
ENDS_UNKNOWN: int = 2**64 + lib.PM_ENDS_UNKNOWN
ENDS_FALLBACK: int = 2**64 + lib.PM_ENDS_FALLBACK
# In the place of an ip. The record's period is CPU time that no sample of its thread stands for.
UNSAMPLED_IP: int = 2**64 + lib.PM_UNSAMPLED
# Likewise: no stack was taken of this wait or, in a query, of these bytes that were mapped.
NO_STACK_IP: int = 2**64 + lib.PM_NO_STACK
# In the event of a record of a wait. records.h explains them.
WAIT: int = lib.PM_WAIT
WAIT_STATE: int = lib.PM_WAIT_STATE
WAIT_ESTIMATED: int = lib.PM_WAIT_ESTIMATED
WAIT_BEGAN_EARLIER: int = lib.PM_WAIT_BEGAN_EARLIER
WAIT_GOES_ON: int = lib.PM_WAIT_GOES_ON
WAIT_INTERRUPTED: int = lib.PM_WAIT_INTERRUPTED

# struct pm_data_sample: time, address, physical, ip, period; pid, tid; event, page bits, in the
# kernel; and latency. There are millions, so they stay plain tuples.
DataSample = tuple[int, int, int, int, int, int, int, int, int, bool, int]
_DATA_SAMPLE = struct.Struct("=5Q2IHB?I")
_DATA_SAMPLES_A_READ = 4096


class DataAccess(NamedTuple):
    """What a data sample adds. All but the address are 0 where they are not known."""

    address: int
    physical: int
    page_bits: int
    is_major: bool
    latency: int
    data_source: int


class Sample(NamedTuple):
    """One stored sample. Its callers are innermost first, with markers among them."""

    time_ns: int
    pid: int
    tid: int
    cpu: int
    event: int
    period: int
    in_kernel: bool
    ip: int
    callers: tuple[int, ...]
    access: DataAccess | None = None


def _sample_from(c: Any) -> Sample:
    callers = tuple(ffi.unpack(c.callers, c.depth)) if c.depth else ()
    access = None
    if c.is_data:
        access = DataAccess(
            c.address, c.physical, c.page_bits, c.is_major, c.latency, c.data_source
        )
    return Sample(
        c.time_ns, c.pid, c.tid, c.cpu, c.event, c.period, c.in_kernel, c.ip, callers, access
    )


class SampleBlock:
    """A block of samples, which can be read once. Raises ValueError if it is malformed."""

    def __init__(self, plain: bytearray) -> None:
        samples = lib.pm_samples_open(ffi.from_buffer("uint8_t[]", plain), len(plain))
        if samples == ffi.NULL:
            raise ValueError("malformed block of samples")
        self.c = owned(samples, lib.pm_samples_free)

    def __iter__(self) -> Iterator[Sample]:
        sample = ffi.new("struct pm_sample *")
        while lib.pm_samples_next(self.c, sample):
            yield _sample_from(sample)

    def keep_to(self, since_ns: int, until_ns: int, scale: float = 1, cuts: bool = True) -> None:
        """Leaves out wakers, and what is outside a window. A wait is cut, or goes by its end."""
        lib.pm_samples_keep_to(self.c, since_ns, until_ns, scale, cuts)

    def wakers(self, times: Container[int] | None) -> Iterator[Sample]:
        """Yields the wakers from these very times, or from any."""
        sample = ffi.new("struct pm_sample *")
        while lib.pm_samples_next_waker(self.c, sample):
            if times is None or sample.time_ns in times:
                yield _sample_from(sample)

    def long_waits(self, least_ns: int) -> Iterator[Sample]:
        """Yields the waits that lasted so long, and the pieces of any."""
        sample = ffi.new("struct pm_sample *")
        while lib.pm_samples_next_long(self.c, least_ns, sample):
            yield _sample_from(sample)

    def active_threads(self) -> Iterator[tuple[int, int, int]]:
        """Yields the pid, the tid and a time of each thread that did more than sleep on."""
        sample = ffi.new("struct pm_sample *")
        while lib.pm_samples_next_active(self.c, sample):
            yield sample.pid, sample.tid, sample.time_ns

    def of_process(self, pid: int, times: Sequence[int]) -> Iterator[Sample]:
        """Yields a process's samples from these very times, which are sorted."""
        sample = ffi.new("struct pm_sample *")
        while times and lib.pm_samples_next_of(self.c, pid, times[0], times[-1], sample):
            if times[bisect_left(times, time_ns := sample.time_ns)] == time_ns:
                yield _sample_from(sample)

    def first_time(self, pid: int, since_ns: int, until_ns: int) -> int | None:
        """Gives the time of a process's first sample between two."""
        sample = ffi.new("struct pm_sample *")
        is_found = lib.pm_samples_next_of(self.c, pid, since_ns, until_ns, sample)
        return int(sample.time_ns) if is_found else None

    def threads(self) -> set[tuple[int, int]]:
        """Returns the pid and tid of each thread that it has samples of."""
        sample, threads = ffi.new("struct pm_sample *"), set()
        while lib.pm_samples_next(self.c, sample):
            threads.add((sample.pid, sample.tid))
        return threads

    def data_samples(self) -> list[DataSample]:
        """Returns its data samples, in time order."""
        to = ffi.new("struct pm_data_sample[]", _DATA_SAMPLES_A_READ)
        found: list[DataSample] = []
        while count := lib.pm_samples_read_data(self.c, to, _DATA_SAMPLES_A_READ):
            found += _DATA_SAMPLE.iter_unpack(ffi.buffer(to, count * _DATA_SAMPLE.size)[:])
        found.sort()
        return found


class SampleStore:
    """Fills an empty file of samples."""

    def __init__(self, fd: int) -> None:
        self._c = owned(lib.pm_sample_store_new(fd), lib.pm_sample_store_free)

    def add(
        self,
        sample: tuple[int, int, int, int, int, int, bool, int],
        callers: bytes,
        access: DataAccess | None = None,
    ) -> None:
        """Adds a sample, given as the fields of a Sample up to its callers, which come packed."""
        data = [access._asdict()] if access else ffi.NULL
        checked(lib.pm_sample_store_add(self._c, *sample, callers, len(callers) >> 3, data))

    def copy(self, block: SampleBlock, pids: Iterable[int]) -> None:
        """Adds those of a block's samples that are of these processes."""
        wanted = sorted(pids)
        checked(lib.pm_sample_store_copy(self._c, block.c, wanted, len(wanted)))

    def flush(self) -> None:
        checked(lib.pm_sample_store_flush(self._c))
