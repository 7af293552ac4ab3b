"""What a segment says of itself."""

from collections import Counter
from collections.abc import Sequence
from operator import add
from typing import NamedTuple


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


class Summary(NamedTuple):
    setup: Setup
    run: int  # the number of the run's first segment. Process and space ids are the run's own.
    wall_offset_ns: int  # CLOCK_REALTIME less CLOCK_MONOTONIC, when the segment began
    started_ns: int
    tracked_ns: int  # the index holds all that happened up to here
    sample_bytes: int  # the part of the samples file that `totals` has counted
    totals: Totals
