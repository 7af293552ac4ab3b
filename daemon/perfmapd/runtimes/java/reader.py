"""Finds which files and processes are HotSpot, and has the JVM worker answer for them."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count

import structlog

from perfmapd.model.mapping import FOREVER
from perfmapd.native.drain import Drain, Progress
from perfmapd.native.runtimes.java import MOST_JVMS, PRESENT, PROCESS, UNKNOWN, Look, Question, Site
from perfmapd.native.runtimes.java_unwinder import JavaUnwinder, JvmTable
from perfmapd.native.runtimes.shortfalls import Shortfall
from perfmapd.native.unwinder import CodeReader
from perfmapd.runtimes.builds import Builds, exported
from perfmapd.runtimes.java.layout import SYMBOLS
from perfmapd.runtimes.java.processes import JvmProcess
from perfmapd.runtimes.protocol import MappedBinary
from perfmapd.store.totals import JAVA_SHORTFALLS, Totals
from perfmapd.symbols.elf_headers import Headers
from perfmapd.symbols.runtimes import JVM
from perfmapd.times import SECOND
from perfmapd.workers.asking import Asker, WorkerFailedError
from perfmapd.workers.pacing import Budget

_TIMEOUT_SECONDS, _IDLE_SECONDS = 5.0, 600
_SHARE, _BURST_SECONDS = 0.25, 4.0  # of the worker's time, for each user
_NO_JVM_NS = 2 * SECOND  # a program may load one later
# How long it is until a JVM is tried again.
_RESTS_NS = {Shortfall.UNKNOWN_VERSION: FOREVER, Shortfall.ENDED: FOREVER, Shortfall.MET_LATE: 0}
_MAX_ADVISED = 5
_USUAL_REST_NS = SECOND // 2

log = structlog.get_logger()


class JavaReader:
    """The `Runtime` of HotSpot."""

    def __init__(
        self, drain: Drain, table: JvmTable | None, on_failure: Callable[[str], None]
    ) -> None:
        self._table = table
        self._code, self._unwinder = CodeReader(drain), JavaUnwinder(drain)
        module = "perfmapd.runtimes.java.worker"
        self._worker = Asker(module, _TIMEOUT_SECONDS, _IDLE_SECONDS, on_failure)
        self._builds: Builds[dict[str, int]] = Builds()  # each one's symbols
        self._lock = threading.Lock()
        self._jvms: dict[int, JvmProcess] = {}  # by number
        self._numbers, self._advised = count(1), 0
        self._budgets: dict[int, Budget] = defaultdict(lambda: Budget(_SHARE, _BURST_SECONDS))

    def note_binary(self, binary: MappedBinary) -> None:
        if "libjvm" not in binary.path:
            return
        with suppress(OSError, ValueError):
            headers = Headers(binary.file.read)
            symbols = exported(headers, [name.encode() for name in SYMBOLS])
            if len(symbols) == len(SYMBOLS) and headers.is_wide:
                addresses = {name.decode(): found.address for name, found in symbols.items()}
                self._builds.add(binary, headers, addresses)
                log.debug(f"{binary.path} is HotSpot")
                self._unwinder.start()
                self._worker.prepare()

    def forget_binaries(self, is_in_use: Callable[[int], bool]) -> None:
        self._builds.keep(is_in_use)
        with self._lock:
            for number in [number for number, jvm in self._jvms.items() if jvm.has_ended()]:
                self._drop(number)

    def discover(self, pids: Iterable[int], deadline: float) -> bool:
        """Looks at each JVM before it is sampled, since no earlier sample can be in an epoch."""
        if not self._builds:
            return False
        with self._lock:
            for pid in pids:
                if time.monotonic() < deadline:
                    self._number_of(pid)
            return bool(self._jvms)

    def answer(self) -> bool:
        if not self._builds or not (questions := self._unwinder.take_questions()):
            return False
        by_jvm = defaultdict(list)
        with self._lock:
            for question in questions:
                if question.subject == PROCESS:
                    self._tell_which_jvm(question)
                else:
                    by_jvm[question.jvm].append(question)
            for number, asked in by_jvm.items():
                self._look(number, [question for question in asked if question.subject != PRESENT])
        return True

    def count(self, progress: Progress) -> Totals:
        lost = progress.java.lost(JAVA_SHORTFALLS)
        return Totals(java_stacks=progress.java.stacks, lost_java_stacks=lost)

    def close(self) -> None:
        self._worker.close()

    def names_code_of(self, pid: int) -> bool:
        return any(jvm.pid == pid and jvm.is_read for jvm in list(self._jvms.values()))

    def depth_factor(self, pid: int) -> int:
        """Gives how many times the usual amount of a process's stacks is read."""
        return self._table.depth_factor if self._table and self.names_code_of(pid) else 1

    def _drop(self, number: int) -> None:
        (jvm := self._jvms.pop(number)).close()
        if self._table and all(other.pid != jvm.pid for other in self._jvms.values()):
            self._table.remove(jvm.pid)

    def _tell_which_jvm(self, question: Question) -> None:
        number = self._number_of(question.jvm)
        until_ns = FOREVER if number else time.monotonic_ns() + _NO_JVM_NS
        site = Site(UNKNOWN, until_ns=until_ns, bytecodes=range(number, number))
        self._unwinder.tell_sites([question], site.pack())

    def _number_of(self, pid: int) -> int:
        """Gives a process's number as a JVM, or 0 if it is none. A new one is looked at first."""
        known = [number for number, jvm in self._jvms.items() if jvm.pid == pid]
        found = self._builds.among(self._code.code_of(pid))
        if known and not (found and self._jvms[known[-1]].has_ended()):
            return known[-1]
        if not found or not (number := self._free_number()):
            return 0
        symbols = {name: found.bias + address for name, address in found.build.items()}
        try:
            self._jvms[number] = JvmProcess(pid, symbols, time.monotonic_ns())
        except PermissionError:
            self._fail(number, Shortfall.UNREADABLE, [], FOREVER)
            self._advise(pid, Shortfall.UNREADABLE)
        except OSError:
            return 0
        else:
            self._look(number, [])
        return number

    def _free_number(self) -> int:
        """Gives a number that displaces no live JVM from the unwinder's table, or 0."""
        holders = {number % MOST_JVMS: number for number in self._jvms}
        for _, number in zip(range(MOST_JVMS), self._numbers, strict=False):
            if not (holder := holders.get(number % MOST_JVMS)):
                return number
            if self._jvms[holder].has_ended():
                self._drop(holder)
                return number
        return 0

    def _look(self, number: int, questions: list[Question]) -> None:
        """Has the worker read a JVM, and gives the unwinder its epoch and the answers."""
        if not (jvm := self._jvms.get(number)):
            return self._fail(number, Shortfall.ENDED, questions)
        if self._budgets[jvm.uid].seconds_to_wait():
            return self._fail(number, Shortfall.NO_ROOM, questions)
        began = time.monotonic()
        jvm.seek_sweeper(time.monotonic_ns())
        try:
            answer = self._worker.ask(jvm.uid, [number, jvm.symbols, questions], jvm.descriptors)
            if answer == Shortfall.UNKNOWN_VERSION:
                self._advise(jvm.pid, Shortfall.UNKNOWN_VERSION)
            if isinstance(answer, int):
                return self._fail(number, Shortfall(answer), questions)
            look, counters, sites, descriptions = answer
            if self._table and counters != jvm.counters:
                self._table.put(jvm.pid, counters)
                jvm.counters = counters
            look, jvm.is_read = Look(*look)._replace(uid=jvm.uid), True
            self._unwinder.tell_look(number, look, bytes.fromhex(descriptions))
            self._unwinder.tell_sites(questions, bytes.fromhex(sites))
        except (WorkerFailedError, OSError, ValueError, TypeError, IndexError, OverflowError):
            self._fail(number, Shortfall.HALF_BUILT, questions)
        finally:
            self._budgets[jvm.uid].spend(time.monotonic() - began)
        return None

    def _advise(self, pid: int, why: Shortfall) -> None:
        """Says at once what would name a JVM's code, since that cannot be done afterwards."""
        self._advised += 1
        say = log.warning if self._advised <= _MAX_ADVISED else log.debug
        meaning = JAVA_SHORTFALLS[why.name.lower()].meaning
        say(f"the JVM of pid {pid} is not read. {meaning}. {JVM.while_alive.format(pid=pid)}")

    def _fail(
        self, number: int, why: Shortfall, questions: list[Question], rest_ns: int | None = None
    ) -> None:
        """Tells the unwinder why a JVM is not read, and for how long not to ask again."""
        rest_ns = _RESTS_NS.get(why, _USUAL_REST_NS) if rest_ns is None else rest_ns
        until_ns = min(time.monotonic_ns() + rest_ns, FOREVER)
        self._unwinder.tell_look(number, Look(until_ns, shortfall=why))
        unread = Site(UNKNOWN, until_ns=until_ns, shortfall=why)
        self._unwinder.tell_sites(questions, unread.pack() * len(questions))
