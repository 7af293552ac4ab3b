"""Makes a recording of a perf.data, or leaves nothing behind."""

import os
import sqlite3
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from perfmapd import interrupts
from perfmapd.errors import PerfmapdError
from perfmapd.importer.attrs import CALLCHAIN, STACK_USER
from perfmapd.importer.binaries import BinaryFinder
from perfmapd.importer.container import Container, NotPerfDataError
from perfmapd.importer.description import Description
from perfmapd.importer.jit_files import JitFiles, Provenance
from perfmapd.importer.reading import RecordPass
from perfmapd.model.events import ClockSync, Event
from perfmapd.model.facts import EVERY_SPACE, Cause, InexactInterval, MmBinding, ProcessFact
from perfmapd.model.machine import Machine
from perfmapd.model.mapping import FOREVER
from perfmapd.model.units import perf_event_units
from perfmapd.store import database, layout
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.index import IndexWriter
from perfmapd.store.jit_symbol_db import JitSymbolWriter
from perfmapd.store.summary import Ending, Setup, Summary, TargetKind
from perfmapd.store.totals import Totals
from perfmapd.store.writer import SegmentWriter, StoreWriter
from perfmapd.tracker.tracker import Tracker

_EVENTS_A_COMMIT = 50_000
_PLAUSIBLE_WALL_NS = range(2**62)

Progress = Callable[[str, float | None], None]


def _setup(description: Description, name: str, events: list[str], mark: object) -> Setup:
    first = description.attrs[0] if description.attrs else None
    return Setup(
        host=description.host or "unknown",
        boot_id=f"import-{sha256(repr((description.host, mark)).encode()).hexdigest()[:16]}",
        architecture=description.architecture,
        kernel=description.release,
        target_kind=TargetKind.IMPORT,
        target=f"what perf recorded in {name}",
        cgroup=None,
        events=events,
        event_units=perf_event_units(events),
        frequency=first.frequency if first else None,
        period=first.period if first else None,
        call_graph="fp" if any(attr.fields & CALLCHAIN for attr in description.attrs) else "none",
        samples_kernel=any(attr.samples_kernel for attr in description.attrs),
        unmap_source="none",
        unmap_hook=None,
        unmap_reason="perf records no unmaps, so they are inferred from later mappings",
    )


class _Import:
    def __init__(self, name: str, file: BinaryIO, progress: Progress) -> None:
        self.notes: list[str] = []
        self._name, self._file, self._progress = name, file, progress
        self._beside = None if name == "-" else Path(name).absolute().parent
        self._container = Container(file)
        self._description = Description(self._container)
        self._processes: dict[int, ProcessFact] = {}
        self._mm_bindings: dict[tuple[int, int], MmBinding] = {}

    def run(self, store: StoreWriter, trusts_paths: bool) -> Totals:
        setup = _setup(self._description, self._name, [], None)
        segment = store.new_segment(
            Summary(setup, store.run, [ClockSync(0, 0, 0)], 0, 0, 0, Totals())
        )
        reading = RecordPass(self._container, self._description, segment.files.samples_fd)
        reading.run(self._progress)
        if not self._description.attrs:
            raise NotPerfDataError(
                "it ends before its first event.\nCopy it again, or record again."
            )
        samples = reading.samples
        times = [event[0] for event in reading.sideband.events if event[0]]
        first_ns = min([samples.first_ns, *times]) if times or samples.count else 10**9
        events = reading.sideband.in_order(samples.threads, first_ns)
        summary = self._summary(store, segment, reading, events, first_ns)
        segment.index = IndexWriter(segment.folder / layout.INDEX)
        tracker = self._replay(events, segment.index, summary)

        self._progress("Finding binaries", None)
        binary_store = BinaryStore(store.directory, FOREVER, store.syncer)
        binaries = BinaryFinder(
            self._description, reading.sideband, binary_store, self._beside, trusts_paths
        )
        binaries.capture(events, summary)
        jit = self._read_jit_files(store, events, first_ns, summary)
        totals = Totals(
            samples=samples.count,
            map_events=len(reading.sideband.events),
            processes=tracker.process_count,
            unsecured_binaries=len(binaries.missing | binaries.unidentified | binaries.overwritten),
            jit_functions=jit.functions,
            skipped_jit_records=jit.skipped,
            lost=reading.lost,
        )
        summary = summary._replace(
            totals=totals, ending=Ending.STOPPED, is_whole_job=not tracker.live_pids()
        )
        facts = tracker.take_facts()
        facts.inexact_intervals += (
            InexactInterval(EVERY_SPACE, Cause.LASTING_LOSS, *span)
            for span in reading.losses.lost_spans()
        )
        segment.index.commit(facts, binaries.images.take(), summary)
        store.close_segment(segment, summary)
        self.notes += [*self._warnings(reading, binaries), *jit.notes]
        return totals

    def _summary(
        self,
        store: StoreWriter,
        segment: SegmentWriter,
        reading: RecordPass,
        events: list[Event],
        first_ns: int,
    ) -> Summary:
        samples = reading.samples
        started_ns = min([first_ns, *(event[0] for event in events[:1])])
        # The tracker may move an event on by a nanosecond, to keep it apart from the last.
        last_ns = max([first_ns, samples.last_ns, *(e[0] for e in events[-1:])]) + len(events)
        offset_ns = self._description.wall_offset_ns
        if offset_ns is None or offset_ns + last_ns not in _PLAUSIBLE_WALL_NS:
            found = os.fstat(self._file.fileno())
            written_ns = found.st_mtime_ns if stat.S_ISREG(found.st_mode) else time.time_ns()
            offset_ns = written_ns - last_ns
        idle = (a for a in self._description.attrs if not a.name.startswith("dummy"))
        names = [attr.name for attr in dict.fromkeys([*samples.events, *idle])]
        setup = _setup(self._description, self._name, names, (first_ns, last_ns, samples.count))
        size = os.fstat(segment.files.samples_fd).st_size
        clock_syncs = [ClockSync(started_ns, offset_ns, 0)]
        return Summary(
            setup, store.run, clock_syncs, started_ns, last_ns, size, Totals(), ended_ns=last_ns
        )

    def _replay(self, events: list[Event], index: IndexWriter, summary: Summary) -> Tracker:
        tracker = Tracker(Machine())
        for at in range(0, len(events), _EVENTS_A_COMMIT):
            self._progress("Replaying mappings", at / len(events))
            tracker.apply(events[at : at + _EVENTS_A_COMMIT])
            facts = tracker.take_facts()
            self._processes |= {fact.id: fact for fact in facts.processes}
            self._mm_bindings |= {mm_binding[:2]: mm_binding for mm_binding in facts.mm_bindings}
            index.commit(facts, (), summary)
        return tracker

    def _read_jit_files(
        self, store: StoreWriter, events: list[Event], first_ns: int, summary: Summary
    ) -> JitFiles:
        known = Provenance(
            self._beside,
            self._description.host == os.uname().nodename,
            all(attr.is_monotonic for attr in self._description.attrs),
            first_ns,
            summary.tracked_ns,
            summary.clock_syncs[0].wall_offset_ns,
        )
        writer = JitSymbolWriter(store.jit_symbols_path, database.LARGEST_LOG)
        (jit := JitFiles(writer, known)).read(self._processes, self._mm_bindings.values(), events)
        writer.close()
        return jit

    def _warnings(self, reading: RecordPass, binaries: BinaryFinder) -> Iterator[str]:
        if problem := self._container.problem:
            yield f"warning: {self._name} is incomplete: {problem}. What it holds was imported"
        if count := reading.lost["malformed"]:
            yield f"warning: {count} records made no sense, and are left out"
        count = reading.lost["sample_ring"] + reading.lost["map_ring"]
        if reading.losses.lost_spans():
            yield (
                f"warning: perf lost {count} records, and some may have told of mappings. From "
                "each loss on, code that was mapped before it has no names. Record again with a "
                "larger -m or a lower -F"
            )
        elif count:
            yield f"warning: perf lost {count} records, all of them samples"
        if missing := sorted(binaries.missing):
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            yield (
                f"no file here has the build id of {', '.join(missing[:3])}{more}, so that code "
                "has no names. Unpack what `perf archive` makes in ~/.debug, and import again"
            )
        if overwritten := sorted(binaries.overwritten):
            yield (
                f"{', '.join(overwritten[:3])} was written to after it had been mapped, so the "
                "earlier code has no names. Record with --buildid-mmap"
            )
        is_listed = self._description.build_ids or reading.sideband.build_ids
        if binaries.unidentified and not is_listed and not binaries.trusts_paths:
            yield (
                "it has no build ids, so no binary is known to be the one that ran. Record with "
                "--buildid-mmap or, if none has changed since, import with --trust-paths"
            )
        if reading.sideband.unaligned:
            yield "what `perf inject --jit` added is left out. Import the original instead"
        if any(attr.fields & STACK_USER for attr in self._description.attrs):
            yield "stacks taken with `--call-graph dwarf` are not unwound, and have no user callers"


@contextmanager
def _new_store(directory: Path) -> Iterator[StoreWriter]:
    """Opens an empty store. All that is added to it is removed again unless the block succeeds."""
    with suppress(OSError):
        if layout.segment_numbers(directory):
            raise PerfmapdError(
                f"{directory} already holds a recording.\nName a new directory with --state-dir."
            )
    parts = (
        [directory / name for name in layout.NAMES] if os.path.lexists(directory) else [directory]
    )
    new_parts = [path for path in parts if not os.path.lexists(path)]
    with ExitStack() as stack:
        # Nothing is ours to remove until the store is locked.
        with interrupts.deferred():
            store = StoreWriter(directory)
            stack.callback(store.close)
            segment = layout.segment_folder(directory, store.run)
            symbols = database.files_of(store.jit_symbols_path)
            for path in (*new_parts, segment, *symbols):
                stack.enter_context(interrupts.draft(path))
        yield store


def import_file(
    name: str, directory: Path, trusts_paths: bool, progress: Progress, note: Callable[[str], None]
) -> Totals:
    """Makes a recording in `directory` from a perf.data, or from stdin if `name` is `-`."""
    try:
        with ExitStack() as stack:
            if name == "-" and sys.stdin.isatty():
                raise NotPerfDataError("stdin is a terminal.\nPipe a perf.data in, or name a file.")
            job = _Import(name, sys.stdin.buffer if name == "-" else _open(stack, name), progress)
            totals = job.run(stack.enter_context(_new_store(directory)), trusts_paths)
    except NotPerfDataError as error:
        raise PerfmapdError(f"cannot import {name}: {error}") from None
    except (OSError, sqlite3.Error) as error:
        raise PerfmapdError(
            f"cannot import {name} into {directory}: {getattr(error, 'strerror', None) or error}.\n"
            "Check that the disk has room, or name another directory with --state-dir."
        ) from None
    for text in job.notes:
        note(text)
    return totals


def _open(stack: ExitStack, name: str) -> BinaryIO:
    try:
        return stack.enter_context(open(name, "rb"))
    except IsADirectoryError:
        cure = "Name a perf.data file. If `perf record --threads` made this, record without that"
        raise NotPerfDataError(f"it is a directory.\n{cure}.") from None
    except OSError as error:
        raise NotPerfDataError(
            f"{error.strerror}.\nName a perf.data that you can read: perf keeps each to its owner."
        ) from None
