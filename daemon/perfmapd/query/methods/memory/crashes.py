"""Answers `crashes`: each process that a fault, an abort or the OOM killer ended, and why."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, Signals

from perfmapd.model.signals import Signal, Trait
from perfmapd.query.context import Context
from perfmapd.query.instant import Instant, seen_instant
from perfmapd.query.makers.faults import FaultFinder, Finding
from perfmapd.query.makers.leak_rows import Leaks
from perfmapd.query.makers.map_stacks import (
    Maker,
    MapStacks,
    StoredStack,
    rows_of,
    why_not_recorded,
)
from perfmapd.query.makers.space_history import SpaceHistory
from perfmapd.query.processes import Process
from perfmapd.query.rows.frames import FrameRow
from perfmapd.query.rows.maps import CrashRow, LeakRow
from perfmapd.query.selection import Part, Selection
from perfmapd.times import SECOND

_MAX_STACKS = 5
# Growth before an OOM kill is that of the last minute or, if shorter, the last quarter of its life.
_GROWTH_NS, _GROWTH_DIVISOR = 60 * SECOND, 4
_ACCESSES = {Trait.READING: "read", Trait.WRITING: "write", Trait.EXECUTING: "execute"}
_ACCESS_WORDS = {"read": "a read of", "write": "a write to", "execute": "a jump to"}
# By signal: the cause where the map has nothing to add, and what happened.
_PLAIN_CAUSES: dict[int, tuple[str, str]] = {
    SIGSEGV: ("bad_address", "a fault"),
    SIGBUS: ("bus_error", "a bus error"),
    SIGILL: ("illegal_instruction", "an illegal instruction"),
    SIGFPE: ("arithmetic", "an arithmetic error"),
    SIGTRAP: ("trap", "a trap"),
    SIGSYS: ("bad_system_call", "a forbidden system call"),
}


def crashes(
    context: Context, selection: Selection, lines: bool | None = None
) -> Iterator[CrashRow]:
    counted = 0  # up to the segment before, since totals run from the start of the recording
    for part in selection.parts(context):
        summary = part.segment.summary
        if not summary.setup.reports_crashes:
            context.notes.append(why_not_recorded(summary.setup, "crashes"))
        elif summary.totals.crashes != counted:  # which saves opening most indexes
            yield from _rows(context, part, bool(lines))
        counted = summary.totals.crashes


def _rows(context: Context, part: Part, lines: bool) -> Iterator[CrashRow]:
    stacks = MapStacks(context, part.segment, lines)
    for fact, group in groupby(part.segment.crashes(), itemgetter(0)):
        *handled, fatal = (signal for _, signal in group)
        process, time_ns = Process(part.segment, fact), fatal.time_ns
        is_selected = part.takes_pid(fact.pid) and part.since_ns <= time_ns <= part.until_ns
        if is_selected and part.takes_thread(process, fatal.tid, time_ns):
            times = [signal.time_ns for signal in (*handled, fatal)]
            stored = {own.sample.time_ns: own for own in stacks.of_process(process, times)}
            is_seen = handled and part.access.allows(fact.id, handled[0].time_ns)
            is_cause = is_seen and _led_to(handled[0], fatal, stored.get(time_ns))
            signal = handled[0] if is_cause else fatal
            makers = stacks.makers(stored.values())
            row = _row(part, process, signal, fatal, makers)
            if instant := _instant(part, process, signal):
                _explain(context, row, instant, signal, lines)
            yield row


def _led_to(handled: Signal, fatal: Signal, stored: StoredStack | None) -> bool:
    """Says whether the fatal signal came from the handler of an earlier fault."""
    if fatal.traits & (Trait.HAS_ADDRESS | Trait.BY_ANOTHER):
        return False
    is_raised_again = fatal.number == handled.number and fatal.code <= 0
    pcs = (fatal.pc, *(stored.sample.callers if stored else ()))
    return is_raised_again or (handled.pc != 0 and handled.pc in pcs)


def _instant(part: Part, process: Process, signal: Signal) -> Instant | None:
    time_ns = max(signal.time_ns, part.segment.summary.started_ns + 1)
    if not (binding := process.mm_binding_at(time_ns)):
        return None
    return seen_instant(part.segment, part.access, process, binding, time_ns)


def _cause_by_signal(signal: Signal) -> tuple[str, str]:
    """Gives a cause and an explanation from the signal alone, without looking at the map."""
    name = Signals(signal.number).name
    if Trait.BY_OOM in signal.traits:
        return "out_of_memory", "the OOM killer ended it"
    if Trait.BY_ANOTHER in signal.traits:
        return "sent", f"another process sent it {name}"
    if signal.number == SIGABRT:
        return "abort", "it aborted"
    if signal.code <= 0:
        return "raised", f"it sent itself {name}"
    cause, what = _PLAIN_CAUSES[signal.number]
    if Trait.HAS_ADDRESS in signal.traits:
        return cause, f"{what} at {signal.address:#x}"
    if signal.number != SIGSEGV:
        return cause, what
    return cause, f"{what} with no address, as from a pointer that no address space could have"


def _row(
    part: Part, process: Process, signal: Signal, fatal: Signal, makers: dict[int, Maker]
) -> CrashRow:
    cause, explanation = _cause_by_signal(signal)
    is_oom, pid = Trait.BY_OOM in signal.traits, process.fact.pid
    return {
        "pid": pid,
        "comm": process.comm(pid, fatal.time_ns),
        "tid": None if is_oom else signal.tid,
        "thread": None if is_oom else process.comm(signal.tid, signal.time_ns),
        "time_ns": signal.time_ns,
        "wall_ns": part.segment.summary.wall_ns(signal.time_ns),
        "signal": Signals(signal.number).name,
        "fatal_signal": Signals(fatal.number).name,
        "cause": cause,
        "explanation": explanation,
        "address": hex(signal.address) if Trait.HAS_ADDRESS in signal.traits else None,
        "access": next((word for trait, word in _ACCESSES.items() if trait in signal.traits), None),
        "stack": rows_of(makers.get(signal.time_ns)),
        "symbol": None,
        "path": None,
        "mapped_by": None,
        "mapped_ns": None,
        "mapped_tid": None,
        "mapped_thread": None,
        "unmapped_by": None,
        "unmapped_ns": None,
        "unmapped_tid": None,
        "unmapped_thread": None,
        "protected_by": None,
        "protected_ns": None,
        "protected_tid": None,
        "protected_thread": None,
        "largest": [],
        "growing": [],
        "exact": True,
    }


def _explain(
    context: Context, row: CrashRow, instant: Instant, signal: Signal, lines: bool
) -> None:
    """Adds to a row what the map and its history have to say."""
    if not signal.traits & (Trait.BY_OOM | Trait.HAS_ADDRESS):
        return
    if not (setup := instant.segment.summary.setup).has_map_stacks:
        context.notes.append(why_not_recorded(setup))
    row["exact"] = instant.is_exact
    if Trait.BY_OOM in signal.traits:
        leaks = Leaks(context, instant, lines=lines)
        life_ns = instant.time_ns - instant.timeline.mm_binding.since_ns
        growth_ns = min(_GROWTH_NS, life_ns // _GROWTH_DIVISOR)
        row["largest"] = _largest(leaks.rows())
        row["growing"] = _largest(leaks.rows(instant.time_ns - growth_ns))
        return
    finding = FaultFinder(context, instant, signal, lines).find()
    access = (
        f"{_ACCESS_WORDS[row['access']]} {signal.address:#x}"
        if row["access"]
        else row["explanation"]
    )
    row["cause"], row["explanation"] = finding.cause or row["cause"], f"{access}, {finding.words}"
    _add_makers(row, finding, SpaceHistory(context, instant), instant.horizon_ns, lines)


def _largest(rows: list[LeakRow]) -> list[LeakRow]:
    used = sorted(rows, key=lambda row: row["reserved_bytes"] - row["bytes"])
    return [row for row in used[:_MAX_STACKS] if row["bytes"] > row["reserved_bytes"]]


def _add_makers(
    row: CrashRow, finding: Finding, space_history: SpaceHistory, horizon_ns: int, lines: bool
) -> None:
    born_ns = finding.meaning.born_ns if finding.meaning else 0
    removed_ns, protected_ns = (
        change.time_ns if change else 0 for change in (finding.removal, finding.protection)
    )
    makers = space_history.makers(filter(None, [born_ns, removed_ns, protected_ns]), lines)
    mapper, unmapper, protector = map(makers.get, (born_ns, removed_ns, protected_ns))
    if finding.meaning:
        name = finding.meaning.best_name
        row["symbol"], row["path"] = name.symbol, name.path
    row["mapped_ns"] = born_ns if mapper or born_ns > horizon_ns else None
    row["unmapped_ns"], row["protected_ns"] = removed_ns or None, protected_ns or None
    row["mapped_by"], row["mapped_tid"], row["mapped_thread"] = _fields(mapper)
    row["unmapped_by"], row["unmapped_tid"], row["unmapped_thread"] = _fields(unmapper)
    row["protected_by"], row["protected_tid"], row["protected_thread"] = _fields(protector)


def _fields(maker: Maker | None) -> tuple[list[FrameRow] | None, int | None, str | None]:
    return (maker.stack.rows, maker.tid, maker.comm) if maker else (None, None, None)
