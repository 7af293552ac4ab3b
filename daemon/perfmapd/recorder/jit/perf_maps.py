"""Finds each program's perf map, and decides which of its lines are that program's."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

import structlog

from perfmapd.kernel import proc
from perfmapd.kernel.files.roots import ANYONE, Root, UntrustedFileError, reopen
from perfmapd.model.mapping import FOREVER
from perfmapd.model.recent import Recent
from perfmapd.model.symbols.jit_symbols import PERF_MAP, REWRITTEN_MAP, WAKE_NS, make_jit_symbol
from perfmapd.native.perf_map_watcher import FILE_CLOCK_LAG_NS, PerfMapWatcher, SizeObservation
from perfmapd.recorder.jit.code_checks import CodeChecks
from perfmapd.recorder.jit.map_file import Bookmark, Lines, MapFile, Place
from perfmapd.recorder.jit.programs import Program, Programs
from perfmapd.recorder.jit.stillness import Stillness
from perfmapd.times import SECOND
from perfmapd.workers.pacing import Backoff

LARGEST = 1 << 30
_UNCLAIMED_NS = SECOND  # for a file's writer to turn out to be of interest
_MAX_LEFTOVERS = 4096
_NAME = re.compile(r"perf-([1-9]\d{0,8})\.map")

log = structlog.get_logger()


class PerfMaps:
    """The perf maps that are being followed. For the JIT watch's thread."""

    def __init__(
        self,
        programs: Programs,
        checks: CodeChecks,
        stillness: Stillness,
        watcher: PerfMapWatcher,
        is_recorded: Callable[[int], bool],
    ) -> None:
        self._programs, self._watcher, self._is_recorded = programs, watcher, is_recorded
        self._checks, self._stillness = checks, stillness
        self._files: dict[int, MapFile] = {}  # by the watcher's descriptor
        # Where each one's perf map would be now, after any other places in which it has one.
        self._places: dict[Program, list[Place]] = {}
        self._searches: dict[Program, Backoff] = {}
        # For each that shares its code: the perf map of another that it has open, if any.
        self._inherited: dict[Program, Place | None] = {}
        self._unclaimed: dict[MapFile, int] = {}  # since when
        self._refused: set[MapFile] = set()
        # By device and inode: how much of a file is the work of those who have gone.
        self._leftovers: Recent[tuple[int, int], Bookmark] = Recent(_MAX_LEFTOVERS)
        self._folders: set[int] = set()
        self._own_folder = -1
        with suppress(OSError), Root() as root:
            self._own_folder = watcher.add_folder(root.find(b"/tmp"))

    @property
    def is_watching(self) -> bool:
        return bool(self._files)

    @property
    def is_behind(self) -> bool:
        return any(
            file.observations and file not in self._unclaimed for file in self._files.values()
        )

    def is_following(self, program: Program) -> bool:
        """Says whether more of its lines may be read, though it may have ended."""
        return program in self._places

    def note_leftovers(self) -> None:
        """Notes the perf maps of ended processes, since a reused pid may append to one."""
        with suppress(OSError), Root() as root:
            names = map(_NAME.fullmatch, os.listdir(f"/proc/self/fd/{self._own_folder}"))
            for found in islice(filter(None, names), _MAX_LEFTOVERS):
                path = b"/tmp/" + found[0].encode()
                if not proc.thread_ids(int(found[1])) and (fd := root.open(path, ANYONE)):
                    self._note_leftover(fd, Bookmark.at(fd, os.fstat(fd).st_size))
                    os.close(fd)

    def _note_leftover(self, fd: int, bookmark: Bookmark) -> None:
        """Remembers how much of a file was written by processes that have gone."""
        found = os.fstat(fd)
        self._leftovers.put((found.st_dev, found.st_ino), bookmark)

    def seek(self, program: Program, at_once: bool = False) -> None:
        """Searches for a program's perf map, ever more seldom, since its /tmp may change."""
        if program.has_ended:
            return
        is_due = self._searches.setdefault(program, Backoff(SECOND)).take() or at_once
        if not is_due or (program in self._places and not program.refresh()):
            return
        known = self._places.get(program) or self._places.get(program.parent or program)
        folder = known[-1][0] if known else self._own_folder
        with suppress(OSError), Root(f"/proc/{program.pid}/task/{program.tid}/root") as root:
            self._folders.add(folder := self._watcher.add_folder(root.find(b"/tmp")))
        if (place := (folder, program.number)) not in self._places.get(program, ())[-1:]:
            filled = {file.place for file in self._files.values()} - {place}
            self._places[program] = [*filled.intersection(self._places.get(program, ())), place]
        if program.shared and program not in self._inherited:
            self._inherit(program, folder)
        try:
            self._watcher.add_map(folder, program.number)
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and folder >= 0 and at_once:
                self._programs.refuse(
                    f"cannot watch pid {program.pid}'s perf map: {error.strerror}"
                )
            elif at_once:
                log.debug(
                    f"pid {program.pid} has JIT code, and no /tmp/perf-{program.number}.map yet"
                )

    def _inherit(self, program: Program, folder: int) -> None:
        """Follows a forebear's map, to which a daemon's workers write when it has long gone."""
        self._inherited[program] = self._inherited.get(program.parent or program)
        if self._inherited[program]:
            return
        for path in proc.descriptors(program.pid, program.tid):
            with suppress(OSError):
                found = _NAME.fullmatch(os.readlink(path).removeprefix("/tmp/"))
                if found and (number := int(found[1])) != program.number:
                    self._watcher.add_map(folder, number)
                    self._inherited[program] = folder, number
                    return

    def take_observations(self) -> bool:
        for observation in (observations := self._watcher.take()):
            if file := self._files.get(observation.fd):
                if file not in self._refused:
                    file.observations.append(observation)
            else:
                self._files[observation.fd] = MapFile(observation)
        return bool(observations)

    def claim(self) -> None:
        """Begins following each recorded process that has written a perf map."""
        taken = {places[-1] for program, places in self._places.items() if not program.has_ended}
        taken.update(filter(None, self._inherited.values()))
        for file in self._files.values():
            folder, pid = file.place
            is_free = file.observations and folder == self._own_folder and file.place not in taken
            if is_free and (self._programs.was_born(pid) or self._is_recorded(pid)):
                self._programs.find_or_begin(pid, pid, file.observations[-1].seen_ns)

    def read_on(self) -> None:
        writers: dict[Place, list[Program]] = {}
        for program, places in self._places.items():
            for place in places:
                writers.setdefault(place, []).append(program)
        for program, inherited in self._inherited.items():
            if inherited:
                writers.setdefault(inherited, []).append(program)
        newest = {file.place: file for file in self._files.values()}
        for file in list(self._files.values()):
            if own := writers.get(place := file.place):
                self._unclaimed.pop(file, None)
                self._read(file, own)
                # One that is only deleted may still be written to.
                if file is not newest[place] and not file.observations:
                    newest[place].is_rewritten = True
                    self._drop(file)
            else:
                now_ns = time.monotonic_ns()
                if now_ns > self._unclaimed.setdefault(file, now_ns) + _UNCLAIMED_NS:
                    self._drop(file)
        self._let_go()

    def _read(self, file: MapFile, writers: list[Program]) -> None:
        if not file.observations:
            return
        try:
            if file.fd is None:
                file.fd = self._open(file, writers)
            if file.observations[-1].size > LARGEST:
                since_ns = file.observations[0].since_ns
                for program in writers:
                    self._programs.give_up(program, since_ns, "its perf map is over 1 GiB")
            if all(program.is_full for program in writers):
                file.observations.clear()
                return
            for batch in file.read_on(file.fd):
                self._add_symbols(file, batch, writers)
        except (UntrustedFileError, OSError) as error:
            problem = error.strerror if isinstance(error, OSError) else error
            self._programs.refuse(f"/tmp/perf-{file.first.number}.map is not read: {problem}")
            file.observations.clear()
            self._refused.add(file)
        for program in writers:
            self._programs.set_unread(
                program, file.observations[0].since_ns if file.observations else FOREVER
            )

    def _open(self, file: MapFile, writers: list[Program]) -> int:
        for program in writers:
            program.refresh()
        fd = reopen(file.first.fd, {uid for program in writers for uid in program.uids})
        found = os.fstat(fd)
        leftover = self._leftovers.pop((found.st_dev, found.st_ino), None)
        if leftover and not file.first.since_ns and len(self._heirs(file, writers)) < len(writers):
            # It is known to be all that the others wrote, so the rest is our program's.
            if leftover.offset <= file.first.size and leftover.holds_in(fd):
                file.bookmark = leftover
            file.first = file.first._replace(born_ns=FOREVER)
        return fd

    def _heirs(self, file: MapFile, writers: list[Program]) -> list[Program]:
        """Returns the writers that have the file from an ancestor, and not under their own pid."""
        return [program for program in writers if self._inherited.get(program) == file.place]

    def _add_symbols(self, file: MapFile, batch: Lines, writers: list[Program]) -> None:
        counts = self._programs.counts
        counts.skipped += batch.damaged
        heirs = self._heirs(file, writers)
        owners = [program for program in writers if program not in heirs]
        authors = [program for program in owners if _wrote(program, file.first, batch)]
        if heirs and not authors and all(program.has_ended for program in owners):
            # Which of them wrote a line is not known, and does not matter if it is of shared code.
            authors = [max(heirs, key=lambda heir: heir.symbol_table.until_ns)]
            shared = [line for line in batch.lines if authors[0].shared.holds(line[0])]
            counts.skipped += len(batch.lines) - len(shared)
            batch = batch._replace(lines=shared)
        if len(authors) != 1:  # two pid namespaces may share a /tmp
            counts.skipped += sum(name is not None for _, _, name in batch.lines)
            return
        since_ns = batch.since_ns or authors[0].symbol_table.since_ns
        seen_ns = max(batch.seen_ns, since_ns)
        source = REWRITTEN_MAP if file.is_rewritten else PERF_MAP
        lines = [
            make_jit_symbol((start, size, since_ns, seen_ns, source, name, None))
            for start, size, name in batch.lines
        ]
        self._programs.add_functions(authors[0], lines)
        self._checks.on_lines(authors[0], lines)
        self._stillness.on_lines(authors[0], lines)

    def _let_go(self) -> None:
        """Drops the files of programs that have ended, once all that they wrote has been read."""
        ended = [program for program in self._places if program.has_ended]
        for program in ended:
            places = self._places[program]
            files = [file for file in self._files.values() if file.place in places]
            inherited = (f for f in self._files.values() if f.place == self._inherited.get(program))
            if any(file.observations for file in (*files, *inherited)):
                continue
            for file in files:
                self._add_symbols(file, file.take_torn(program.symbol_table.until_ns), [program])
                self._refused.discard(file)  # the next writer may own it
            del self._places[program]
            self._inherited.pop(program, None)
            self._stillness.drop(program)
            self._searches.pop(program, None)
        if ended or self._unclaimed:
            used = {folder for places in self._places.values() for folder, _ in places}
            used.add(self._own_folder)
            for folder in self._folders - used:
                for file in [file for file in self._files.values() if file.first.folder == folder]:
                    self._drop(file)
                self._watcher.drop(folder)
            self._folders &= used

    def _drop(self, file: MapFile) -> None:
        if file.fd is not None and not file.observations:
            self._note_leftover(file.fd, file.bookmark)
        file.close()
        self._watcher.drop(file.first.fd)
        del self._files[file.first.fd]
        self._unclaimed.pop(file, None)
        self._refused.discard(file)


def _wrote(program: Program, first: SizeObservation, batch: Lines) -> bool:
    """Tells whether this program wrote the batch.

    An earlier holder of the pid, or the program before an exec, may have written to the file.
    """
    symbol_table, birth = program.symbol_table, program.birth
    if batch.seen_ns < symbol_table.since_ns:
        return False
    if (batch.since_ns if program.has_exited else batch.seen_ns) > symbol_table.until_ns:
        return False
    if batch.since_ns:
        is_exec = birth is not None and birth.parent_pid is None
        return not is_exec or batch.since_ns + WAKE_NS // 2 >= symbol_table.since_ns
    # It was there when we came. Then it must be younger than the program, or be rewritten by it.
    lag_ns = 0 if birth and birth.follows_jit else FILE_CLOCK_LAG_NS
    if first.born_ns + lag_ns >= symbol_table.since_ns:
        return True
    return proc.writes_from_start(program.pid, program.tid, os.fstat(first.fd))
