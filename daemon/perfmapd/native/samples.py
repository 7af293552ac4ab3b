"""Reads blocks of samples, one sample at a time or tallied."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from perfmapd.native._c import checked, ffi, lib, owned

# Among a sample's callers: what follows is where user code entered the kernel, and its callers.
USER_MARKER = 2**64 - 512
LOWEST_MARKER = 2**64 - 4095
EVERY_PID = 0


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


def _sample_from(c: Any) -> Sample:
    callers = tuple(ffi.unpack(c.callers, c.depth)) if c.depth else ()
    return Sample(c.time_ns, c.pid, c.tid, c.cpu, c.event, c.period, c.in_kernel, c.ip, callers)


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


def tally(
    blocks: Iterable[SampleBlock],
    cuts: Iterable[tuple[int, int]],
    by_stack: bool,
    since_ns: int,
    until_ns: int,
) -> Iterator[tuple[Sample, int]]:
    """Group samples alike in thread, event and perhaps stack, with no (pid, time) cut between.

    Gives each group's first sample, with the sum of the periods, and the number of samples.
    """
    ordered = ffi.new("struct pm_cut[]", sorted(cuts))
    groups = owned(
        lib.pm_tally_new(ordered, len(ordered), by_stack, since_ns, until_ns), lib.pm_tally_free
    )
    for block in blocks:
        checked(lib.pm_tally_add(groups, block._samples))
    group, index = ffi.new("struct pm_group *"), 0
    while lib.pm_tally_group(groups, index, group):
        yield _sample_from(group.first), group.count
        index += 1
