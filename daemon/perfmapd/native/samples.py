"""Reads blocks of samples, one sample at a time or tallied."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from perfmapd.native._c import checked, ffi, lib, owned

# Among a sample's callers: what follows is where user code entered the kernel, and its callers.
USER_MARKER = 2**64 - 512
LOWEST_MARKER = 2**64 - 4095
EVERY_PID = 0

# struct pm_touch: time, address, physical, ip, period; pid, tid; event, page bits, in the kernel;
# and latency. There are millions, so they stay plain tuples.
Touch = tuple[int, int, int, int, int, int, int, int, int, bool, int]
_TOUCH = struct.Struct("=5Q2IHB?I")
_TOUCHES_A_READ = 4096


class Access(NamedTuple):
    """What a data sample adds. All but the address are 0 where they are not known."""

    address: int
    physical: int
    page_bits: int
    is_major: bool
    latency: int
    data_source: int


class Sample(NamedTuple):
    time_ns: int
    pid: int
    tid: int
    cpu: int
    event: int
    period: int
    in_kernel: bool
    ip: int
    callers: tuple[int, ...]
    access: Access | None = None


def _sample_from(c: Any) -> Sample:
    callers = tuple(ffi.unpack(c.callers, c.depth)) if c.depth else ()
    access = None
    if c.is_data:
        access = Access(c.address, c.physical, c.page_bits, c.is_major, c.latency, c.data_source)
    return Sample(
        c.time_ns, c.pid, c.tid, c.cpu, c.event, c.period, c.in_kernel, c.ip, callers, access
    )


class SampleBlock:
    """Can be read once. Raises ValueError if the bytes are malformed."""

    def __init__(self, plain: bytearray) -> None:
        samples = lib.pm_samples_open(ffi.from_buffer("uint8_t[]", plain), len(plain))
        if samples == ffi.NULL:
            raise ValueError("malformed block of samples")
        self._samples = owned(samples, lib.pm_samples_free)

    def __iter__(self) -> Iterator[Sample]:
        sample = ffi.new("struct pm_sample *")
        while lib.pm_samples_next(self._samples, sample):
            yield _sample_from(sample)

    def touches(self) -> list[Touch]:
        """Its data samples, in time order."""
        to = ffi.new("struct pm_touch[]", _TOUCHES_A_READ)
        found: list[Touch] = []
        while count := lib.pm_samples_touches(self._samples, to, _TOUCHES_A_READ):
            found += _TOUCH.iter_unpack(ffi.buffer(to, count * _TOUCH.size)[:])
        found.sort()
        return found


def tally(
    blocks: Iterable[SampleBlock],
    cuts: Iterable[tuple[int, int]],
    by_stack: bool,
    with_data: bool,
    since_ns: int,
    until_ns: int,
) -> Iterator[tuple[Sample, int]]:
    """Group samples alike in thread, event and perhaps stack, with no (pid, time) cut between.

    Gives each group's first sample, with the sum of the periods, and the number of samples.
    """
    ordered = ffi.new("struct pm_cut[]", sorted(cuts))
    groups = owned(
        lib.pm_tally_new(ordered, len(ordered), by_stack, with_data, since_ns, until_ns),
        lib.pm_tally_free,
    )
    for block in blocks:
        checked(lib.pm_tally_add(groups, block._samples))
    group, index = ffi.new("struct pm_group *"), 0
    while lib.pm_tally_group(groups, index, group):
        yield _sample_from(group.first), group.count
        index += 1
