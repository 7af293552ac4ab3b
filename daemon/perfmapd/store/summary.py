"""What a segment says of itself."""

import errno
import json
import os
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from operator import add, itemgetter
from pathlib import Path
from typing import NamedTuple

from perfmapd.model.events import ClockSync
from perfmapd.model.mapping import FOREVER
from perfmapd.store import layout

_SPARE_BYTES = 2048


class Totals(NamedTuple):
    """Counted from the start of the recording, so the latest segment's are the whole's."""

    samples: int = 0
    map_events: int = 0
    processes: int = 0
    skipped_samples: int = 0
    unsecured_binaries: int = 0
    unexplained_changes: int = 0
    jit_functions: int = 0
    skipped_jit_records: int = 0
    refused_jit_files: int = 0
    data_samples: int = 0  # among the samples
    complete_stacks: int = 0
    truncated_stacks: int = 0
    too_deep_stacks: int = 0  # among the truncated
    fallback_stacks: int = 0  # that were to be unwound, and were not
    unstored_samples: int = 0  # among the `unstored` that are lost, which has map events too
    lost: dict[str, int] = {}  # noqa: RUF012 - by cause; never changed in place

    def plus(self, more: "Totals") -> "Totals":
        lost = Counter(self.lost)
        lost.update(more.lost)
        return Totals._make((*map(add, self[:-1], more[:-1]), dict(lost)))


class Setup(NamedTuple):
    """How one run of the recorder was set up."""

    host: str
    boot_id: str
    architecture: str
    kernel: str
    target: str
    cgroup: str | None
    events: list[str]  # a sample's event is an index into this
    frequency: int | None
    period: int | None
    call_graph: str
    samples_kernel: bool
    unmap_source: str
    unmap_hook: str | None  # the probe's
    unmap_reason: str  # why this source
    page_size: int = 4096
    data_events: Sequence[str] = ()  # among the events
    data_method: str | None = None
    data_period: int | None = None
    has_physical: bool = False
    zones: Sequence[Sequence[int]] = ()  # a NUMA node, and physical addresses that it spans
    stack_size: int | None = None
    measures_unsampled: bool = False  # so not every record among the samples is one


class Ending(StrEnum):
    """Why a segment ends. The values are stored."""

    CONTINUED = "continued"  # in the next
    STOPPED = "stopped"
    PAUSED = "paused"  # nothing more could be stored
    CRASHED = "crashed"


class Summary(NamedTuple):
    setup: Setup
    run: int  # the number of the run's first segment. Process and space ids are the run's own.
    clock_syncs: Sequence[ClockSync]  # the first reaches back before the segment
    started_ns: int
    tracked_ns: int  # the index holds all that happened up to here
    sample_bytes: int  # the part of the samples file that `totals` has counted
    totals: Totals
    earlier_samples: int = 0  # among the totals
    ending: Ending | None = None
    ended_ns: int = FOREVER  # no sample is later
    cycle_ns: float | None = None  # the CPU time of one period of `cycles`, as measured
    is_whole_job: bool | None = None  # the run ended because its command or processes did

    def clock_sync_at(self, time_ns: int) -> ClockSync:
        return self.clock_syncs[bisect_right(self.clock_syncs, time_ns, 1, key=itemgetter(0)) - 1]

    def wall_ns(self, time_ns: int) -> int:
        return time_ns + self.clock_sync_at(time_ns).wall_offset_ns

    def encode(self) -> str:
        parts = {"setup": self.setup._asdict(), "totals": self.totals._asdict()}
        fields = self._asdict() | parts
        fields["eras"] = fields.pop("clock_syncs")
        return json.dumps(fields)

    @classmethod
    def decode(cls, text: str | bytes) -> "Summary":
        """Raises ValueError."""
        try:
            found = json.loads(text)
            found["setup"], found["totals"] = Setup(**found["setup"]), Totals(**found["totals"])
            found["clock_syncs"] = [ClockSync(*fields) for fields in found.pop("eras")]
            found["ending"] = found["ending"] and Ending(found["ending"])
            return cls(**found)
        except (TypeError, KeyError) as error:
            raise ValueError("its summary is malformed") from error


def write_summary(folder: Path, summary: Summary) -> None:
    """In place, with room to spare, so that a loss can be counted on a full disk."""
    text = summary.encode().encode()
    fd = os.open(folder / layout.SUMMARY, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        lines = b"%s\n%08x\n" % (text, zlib.crc32(text))
        padded = lines.ljust(os.fstat(fd).st_size or len(lines) + _SPARE_BYTES)
        if os.write(fd, padded) < len(padded):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    finally:
        os.close(fd)


def read_summary(folder: Path) -> Summary | None:
    """None if it is missing or damaged, or is being written this moment."""
    with suppress(FileNotFoundError, ValueError):
        text, crc, _ = (folder / layout.SUMMARY).read_bytes().split(b"\n", 2)
        if int(crc, 16) == zlib.crc32(text):
            return Summary.decode(text)
    return None
