"""A segment's summary: its format, the settings of its run, its times and its totals."""

import errno
import json
import os
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from perfmapd.errors import PerfmapdError
from perfmapd.model.events import ClockSync
from perfmapd.model.machine import Hook, Machine
from perfmapd.model.mapping import FOREVER, Backing, Mapping
from perfmapd.model.units import EventUnit, perf_event_units
from perfmapd.store import layout
from perfmapd.store.totals import Totals

_SPARE_BYTES = 2560
_MAX_LOSSES = 8
_MOST_REMEMBERED = 4096  # six weeks of segments


class LaterFormatError(PerfmapdError):
    """A segment was written by a later release, in a format that this one cannot read."""

    def __init__(self, format: int) -> None:
        super().__init__(
            f"the recording has a segment of format {format}, and this release knows those up to "
            f"{layout.FORMAT}.\nUpgrade perfmapd, or name another directory with --state-dir."
        )
        self.format = format


class TargetKind(StrEnum):
    """What a run records. The values are stored."""

    MACHINE = "machine"
    CGROUP = "cgroup"
    PIDS = "pids"
    COMMAND = "command"
    IMPORT = "import"  # a perf.data


class Setup(NamedTuple):
    """How one run of the recorder was set up."""

    host: str
    boot_id: str
    architecture: str
    kernel: str
    target_kind: TargetKind
    target: str  # a description for people. That of a command has its arguments.
    cgroup: str | None
    events: list[str]  # a sample's event is an index into this
    event_units: dict[str, EventUnit]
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
    fixed: Sequence[tuple[int, int, int, str]] = ()  # Machine.fixed: start, end, permissions, path
    python_problem: str | None = None  # why Python's frames are not read, and the cure
    reports_crashes: bool = False
    has_map_stacks: bool = False
    wait_source: str | None = None  # bpf or switches
    debug_dirs: Sequence[str] = ()

    @property
    def machine(self) -> Machine:
        """What a tracker must know of the run."""
        return Machine(
            hook=Hook(self.unmap_hook) if self.unmap_hook else None,
            has_task_events=self.target_kind in (TargetKind.PIDS, TargetKind.COMMAND),
            fixed=tuple(
                Mapping(start, end, 0, perms, Backing(0, 0, path.encode()), 0, 0)
                for start, end, perms, path in self.fixed
            ),
        )


def fixed_fields(fixed: Iterable[Mapping]) -> Sequence[tuple[int, int, int, str]]:
    return tuple((m.start, m.end, m.perms, m.backing.path.decode()) for m in fixed)


class Ending(StrEnum):
    """Why a segment ends. The values are stored."""

    CONTINUED = "continued"  # in the next
    STOPPED = "stopped"
    PAUSED = "paused"  # nothing more could be stored
    CRASHED = "crashed"


class Crowding(NamedTuple):
    """A process that has nearly as many mappings as the kernel allows."""

    pid: int
    comm: str | None
    mappings: int
    limit: int
    owner: Sequence[int] | None  # the uid and gid that may see it, besides root


class Loss(NamedTuple):
    """What was counted as lost between two times."""

    since_ns: int
    until_ns: int
    counts: dict[str, int]  # by cause


def with_loss(losses: Sequence[Loss], new: Loss) -> Sequence[Loss]:
    """Adds a loss. If that makes too many, the two that lie nearest together become one."""
    found = [*losses, new]
    if len(found) > _MAX_LOSSES:
        at = min(range(_MAX_LOSSES), key=lambda at: found[at + 1].until_ns - found[at].since_ns)
        one, other = found[at : at + 2]
        counts = dict(Counter(one.counts) + Counter(other.counts))
        found[at : at + 2] = [Loss(one.since_ns, other.until_ns, counts)]
    return tuple(found)


class Summary(NamedTuple):
    """All that is known of a segment without opening its samples or its index."""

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
    is_whole_job: bool = False  # the run ended because its command or processes did
    # What retention can drop before the samples, and what it has.
    history_bytes: Sequence[tuple[int, int]] = ()  # about, by uid, of the users who have most
    thinned_uids: Sequence[int] = ()
    is_journal_expired: bool = False
    crowded: Sequence[Crowding] = ()  # as of `tracked_ns`
    wait_threshold_ns: int = 0  # the highest, from which waits were recorded whole
    losses: Sequence[Loss] = ()  # of this segment
    format: int = layout.FORMAT  # of all the segment's files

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
        """Reads a summary of any format up to the present one, and ignores unknown keys.

        Raises ValueError if it is malformed, and LaterFormatError.
        """
        try:
            found = json.loads(text)
            format = found.setdefault("format", 1)  # format 1 has no such key
            if format > layout.FORMAT:
                raise LaterFormatError(format)
            if format == 1:
                _complete_format_1(found)
            found["setup"] = _decode_setup(found["setup"])
            found["totals"] = Totals(**_only(Totals._fields, found["totals"]))
            found["clock_syncs"] = [ClockSync(*fields) for fields in found["eras"]]
            found["history_bytes"] = tuple(map(tuple, found.get("history_bytes", ())))
            found["thinned_uids"] = tuple(found.get("thinned_uids", ()))
            found["crowded"] = tuple(map(Crowding._make, found.get("crowded", ())))
            found["losses"] = tuple(map(Loss._make, found.get("losses", ())))
            found["ending"] = found["ending"] and Ending(found["ending"])
            return cls(**_only(cls._fields, found))
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError("its summary is malformed") from error


def _only(keys: Sequence[str], found: dict[str, Any]) -> dict[str, Any]:
    return {key: found[key] for key in keys if key in found}


def _decode_setup(found: dict[str, Any]) -> Setup:
    found["target_kind"] = TargetKind(found["target_kind"])
    found["event_units"] = {event: EventUnit(unit) for event, unit in found["event_units"].items()}
    found["fixed"] = tuple(map(tuple, found.get("fixed", ())))
    found["debug_dirs"] = tuple(found.get("debug_dirs", ()))
    return Setup(**_only(Setup._fields, found))


# How the description of each kind of target begins in format 1, which stores nothing else of it.
_FORMAT_1_TARGETS = {
    "the whole machine": TargetKind.MACHINE,
    "the cgroup ": TargetKind.CGROUP,
    "pid ": TargetKind.PIDS,
    "what perf recorded in ": TargetKind.IMPORT,
}


def _complete_format_1(found: dict[str, Any]) -> None:
    """Adds to a summary of format 1 the keys that format 2 requires."""
    setup = found["setup"]
    target = setup["target"]
    kinds = (kind for start, kind in _FORMAT_1_TARGETS.items() if target.startswith(start))
    kind = setup.setdefault("target_kind", next(kinds, TargetKind.COMMAND))
    setup.setdefault("event_units", perf_event_units(setup["events"]))
    has_stopped = found["ending"] == Ending.STOPPED
    found.setdefault("is_whole_job", has_stopped and kind == TargetKind.COMMAND)


def write_summary(folder: Path, summary: Summary) -> None:
    """Rewrites the file in place, with room to spare, so a loss can be counted on a full disk."""
    text = summary.encode().encode()
    fd = os.open(folder / layout.SUMMARY, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        lines = b"%s\n%08x\n" % (text, zlib.crc32(text))
        padded = lines.ljust(os.fstat(fd).st_size or len(lines) + _SPARE_BYTES)
        if os.write(fd, padded) < len(padded):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    finally:
        os.close(fd)


_decode_once = lru_cache(_MOST_REMEMBERED)(Summary.decode)


def read_summary(folder: Path, remembers: bool = False) -> Summary | None:
    """Returns None if the file is missing, damaged or half written. Raises LaterFormatError.

    A process that opens a long recording again and again `remembers` what it has decoded.
    """
    with suppress(FileNotFoundError, ValueError):
        text, crc, _ = (folder / layout.SUMMARY).read_bytes().split(b"\n", 2)
        if int(crc, 16) == zlib.crc32(text):
            return (_decode_once if remembers else Summary.decode)(text)
    return None
