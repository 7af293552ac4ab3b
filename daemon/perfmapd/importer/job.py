"""Makes a recording of a perf.data, or leaves nothing behind."""

import os
import sqlite3
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from perfmapd import interrupts
from perfmapd.errors import PerfmapdError
from perfmapd.importer.attrs import CALLCHAIN, PHYSICAL
from perfmapd.importer.binaries import BinaryFinder
from perfmapd.importer.container import Container, NotPerfDataError
from perfmapd.importer.description import Description
from perfmapd.importer.jit_files import JitFiles, Provenance
from perfmapd.importer.reading import RecordPass
from perfmapd.importer.samples import SampleSorter
from perfmapd.importer.shortfalls import shortfalls, what_has_no_name
from perfmapd.importer.unwinding import Unwinding
from perfmapd.model.events import ClockSync, Event
from perfmapd.model.facts import EVERY_SPACE, Cause, InexactInterval, MmBinding, ProcessFact
from perfmapd.model.machine import Machine
from perfmapd.model.mapping import FOREVER
from perfmapd.model.units import IMPORTED_DATA, perf_event_units
from perfmapd.query.context import Context
from perfmapd.store import database, layout
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.index import IndexWriter
from perfmapd.store.jit_symbol_db import JitSymbolWriter
from perfmapd.store.recording import Recording
from perfmapd.store.summary import Ending, Setup, Summary, TargetKind
from perfmapd.store.totals import Totals
from perfmapd.store.writer import SegmentWriter, StoreWriter
from perfmapd.symbols.elf import ElfNamer
from perfmapd.tracker.tracker import Tracker

_EVENTS_A_COMMIT = 50_000
_PLAUSIBLE_WALL_NS = range(2**62)

Progress = Callable[[str, float | None], None]


def _setup(description: Description, name: str, events: list[str], mark: object) -> Setup:
    first = description.attrs[0] if description.attrs else None
    of_data = [attr for attr in description.attrs if attr.is_of_data and attr.name in events]
    has_chains = any(attr.fields & CALLCHAIN for attr in description.attrs)
    has_copies = any(attr.copies_stacks for attr in description.attrs)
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
        call_graph="dwarf" if has_copies else "fp" if has_chains else "none",
        samples_kernel=any(attr.samples_kernel for attr in description.attrs),
        unmap_source="none",
        unmap_hook=None,
        unmap_reason="perf records no unmaps, so they are inferred from later mappings",
        data_events=list(dict.fromkeys(attr.name for attr in of_data)),
        data_method=IMPORTED_DATA if of_data else None,
        has_physical=any(attr.fields & PHYSICAL for attr in of_data),
    )


class _Import:
    def __init__(self, name: str, file: BinaryIO, progress: Progress, elf: ElfNamer) -> None:
        self._elf = elf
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
        samples = SampleSorter(segment.files.samples_fd, segment.folder)
        reading = RecordPass(self._container, self._description, samples)
        reading.run(self._progress)
        if not self._description.attrs:
            raise NotPerfDataError(
                "it ends before its first event.\nCopy it again, or record again."
            )
        times = [event.time_ns for event in reading.sideband.events if event.time_ns]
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
        jit = self._read_jit_files(store, events, reading, first_ns, summary)
        totals = Totals(
            samples=samples.count,
            data_samples=samples.data_count,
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
        if samples.has_stacks:
            summary = self._unwind(store, segment, samples, summary)
            segment.index.commit(tracker.take_facts(), (), summary)
        store.close_segment(segment, summary)
        self.notes += shortfalls(
            self._name, self._container.problem, self._description, reading, binaries
        )
        self.notes += jit.notes
        self._progress("Naming", None)
        with Recording(store.directory, holds_lock=True) as recording:
            self.notes += what_has_no_name(Context(recording, self._elf), binaries)
        return summary.totals

    def _unwind(
        self, store: StoreWriter, segment: SegmentWriter, samples: SampleSorter, summary: Summary
    ) -> Summary:
        """Stores the samples with their callers, by the index and the binaries that are there."""
        with Recording(store.directory, holds_lock=True) as recording:
            unwinding = Unwinding(Context(recording, self._elf), self._description.architecture)
            samples.unwind(unwinding.callers, partial(self._progress, "Unwinding"))
        if unwinding.unsupported:
            self.notes.append(
                f"{unwinding.unsupported} stacks have no user callers: only those of 64-bit "
                "programs on x86_64 and arm64 are unwound. Record those with --call-graph fp"
            )
        size = os.fstat(segment.files.samples_fd).st_size
        return summary._replace(sample_bytes=size, totals=summary.totals.plus(unwinding.totals))

    def _summary(
        self,
        store: StoreWriter,
        segment: SegmentWriter,
        reading: RecordPass,
        events: list[Event],
        first_ns: int,
    ) -> Summary:
        samples = reading.samples
        started_ns = min([first_ns, *(event.time_ns for event in events[:1])])
        # The tracker may move an event on by a nanosecond, to keep it apart from the last.
        last_ns = max([first_ns, samples.last_ns, *(e.time_ns for e in events[-1:])]) + len(events)
        offset_ns = self._description.wall_offset_ns
        if offset_ns is None or offset_ns + last_ns not in _PLAUSIBLE_WALL_NS:
            found = os.fstat(self._file.fileno())
            written_ns = found.st_mtime_ns if stat.S_ISREG(found.st_mode) else time.time_ns()
            offset_ns = written_ns - last_ns
        sampling = (a for a in self._description.attrs if not a.name.startswith("dummy"))
        names = [attr.name for attr in dict.fromkeys([*samples.events, *sampling])]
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
        self,
        store: StoreWriter,
        events: list[Event],
        reading: RecordPass,
        first_ns: int,
        summary: Summary,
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
        jit = JitFiles(writer, known, self._elf)
        jit.read(self._processes, self._mm_bindings.values(), events, reading.sideband.injected)
        writer.close()
        return jit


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
            file = sys.stdin.buffer if name == "-" else _open(stack, name)
            job = _Import(name, file, progress, stack.enter_context(closing(ElfNamer())))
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
