"""The table of counters: each one's name, unit and meaning.

Summaries, `status` and the metrics are all made from it. recorder/counters.py supplies the values.
"""

from collections import Counter
from typing import Annotated, Any, NamedTuple


class About(NamedTuple):
    """What a counter counts."""

    unit: str
    meaning: str


class Totals(NamedTuple):
    """Counts since the recording began, so the latest segment's are those of the whole."""

    samples: Annotated[int, About("samples", "Stored")] = 0
    data_samples: Annotated[int, About("samples", "Of a data address, among the stored")] = 0
    skipped_samples: Annotated[int, About("samples", "Repeated or not asked for, so left out")] = 0
    unstored_samples: Annotated[int, About("samples", "Lost while nothing could be stored")] = 0
    map_events: Annotated[int, About("events", "Changes to address spaces that were stored")] = 0
    processes: Annotated[int, About("processes", "Seen")] = 0
    unsecured_binaries: Annotated[int, About("files", "Not captured, and so without names")] = 0
    unexplained_changes: Annotated[int, About("changes", "To a map's size, with no event")] = 0
    jit_functions: Annotated[int, About("functions", "Named by a perf map or a jitdump")] = 0
    skipped_jit_records: Annotated[int, About("records", "Of JIT code, damaged or dropped")] = 0
    refused_jit_files: Annotated[int, About("files", "Perf maps and jitdumps not read")] = 0
    complete_stacks: Annotated[int, About("stacks", "Unwound to their outermost frame")] = 0
    truncated_stacks: Annotated[int, About("stacks", "Unwound only part of the way")] = 0
    too_deep_stacks: Annotated[int, About("stacks", "Truncated by stack_size")] = 0
    fallback_stacks: Annotated[int, About("stacks", "Taken by frame pointers, not unwound")] = 0
    python_stacks: Annotated[int, About("stacks", "That have Python's frames")] = 0
    java_stacks: Annotated[int, About("stacks", "That have a JVM's frames")] = 0
    map_stacks: Annotated[int, About("stacks", "Taken of changes to address spaces")] = 0
    skipped_map_stacks: Annotated[int, About("stacks", "Of such changes, over a budget")] = 0
    waits: Annotated[int, About("waits", "Off the CPU, or pieces of those")] = 0
    crashes: Annotated[int, About("processes", "Ended by a fault, an abort or the OOM killer")] = 0
    # These are never changed in place.
    lost: dict[str, int] = {}  # noqa: RUF012 - by the causes in LOSSES
    worker_failures: dict[str, int] = {}  # noqa: RUF012 - exceptions, deaths and stalls, by worker
    lost_python_stacks: dict[str, int] = {}  # noqa: RUF012 - by the causes in PYTHON_SHORTFALLS
    lost_java_stacks: dict[str, int] = {}  # noqa: RUF012 - by the causes in JAVA_SHORTFALLS

    def plus(self, more: "Totals") -> "Totals":
        return Totals._make(map(_add, self, more))

    def counts(self) -> dict[str, int]:
        """Returns the value of each counter in COUNTERS."""
        return {name: getattr(self, name) for name in COUNTERS}

    @property
    def lost_samples(self) -> int:
        in_kernel = self.lost.get("sample_ring", 0) + self.lost.get("dropped", 0)
        return in_kernel + self.unstored_samples


def _add(one: Any, other: Any) -> Any:
    if not isinstance(one, dict):
        return one + other
    total = Counter(one)
    total.update(other)  # unlike +, this keeps the zeros
    return dict(total)


COUNTERS: dict[str, About] = {
    name: hint.__metadata__[0]
    for name, hint in Totals.__annotations__.items()
    if hasattr(hint, "__metadata__")
}

LOSSES = {
    "sample_ring": About("samples", "A ring of samples was full"),
    "dropped": About("samples", "The kernel dropped them though the ring had room"),
    "map_ring": About("events", "A ring of map events was full"),
    "over_budget": About("events", "A process changed its map faster than its budget"),
    "untracked": About("events", "The tracker was too far behind to take them"),
    "throttled": About("intervals", "The kernel throttled an event"),
    "unstored": About("records", "Samples and map events that could not be stored"),
    "malformed": About("records", "They could not be decoded"),
    "detached": About("intervals", "A process was without its events"),
    "unprobed": About("events", "The unmap probe missed them"),
    "waits": About("waits", "There was no room for them, in a ring or the table of threads"),
    "cpu_online": About("intervals", "A CPU came online, and had no events yet"),
}

# Why a sample lacks some or all of its Python frames. It is stored with its other frames.
PYTHON_SHORTFALLS = {
    "unknown_version": About("stacks", "Only 64-bit releases of CPython 3.9 to 3.14 are read"),
    "free_threaded": About("stacks", "A free-threaded build is not read"),
    "met_late": About("stacks", "The process's interpreter had yet to be found"),
    "half_built": About("stacks", "A frame was half built, or corrupt"),
    "unreadable": About("stacks", "A frame or its code was in no page that was present"),
    "too_many_threads": About("stacks", "The process has too many threads to search"),
    "too_deep": About("stacks", "Only the innermost frames were kept"),
    "no_room": About("stacks", "New names came faster than they could be kept"),
}

# Likewise of Java.
JAVA_SHORTFALLS = {
    "unknown_version": About("stacks", "Only 64-bit HotSpot 17, 21 and 25 are read"),
    "unreadable": About("stacks", "The recorder may not read the JVM's memory"),
    "met_late": About("stacks", "The JVM was still starting, or was not read in time"),
    "replaced": About("stacks", "The JVM may have freed the code or the class before it was read"),
    "ended": About("stacks", "The JVM ended before it was read"),
    "half_built": About("stacks", "A frame was half built, or the JVM's memory is corrupt"),
    "too_deep": About("stacks", "Only the innermost frames were kept"),
    "no_room": About("stacks", "New code came faster than it could be read, or its names kept"),
}
