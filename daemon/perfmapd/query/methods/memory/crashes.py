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
from perfmapd.query.makers.map_stacks import Maker, MapStacks, Taken, rows_of, what_is_needed
from perfmapd.query.makers.past import Past
from perfmapd.query.processes import Process
from perfmapd.query.rows import CrashRow, FrameRow, LeakRow
from perfmapd.query.selection import Part, Selection
from perfmapd.times import SECOND

_MOST_STACKS = 5
_LAST_NS, _LAST_SHARE = 60 * SECOND, 4  # growth is of its last minute, or quarter of its life
_ACCESSES = {Trait.READING: "read", Trait.WRITING: "write", Trait.EXECUTING: "execute"}
_DEEDS = {"read": "a read of", "write": "a write to", "execute": "a jump to"}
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
    counted = 0
    for part in selection.parts(context):
        summary = part.segment.summary
        if not summary.setup.reports_crashes:
            context.notes.append(what_is_needed(summary.setup, "crashes"))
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
            taken = {own.sample.time_ns: own for own in stacks.of_process(process, times)}
            is_seen = handled and part.access.allows(fact.id, handled[0].time_ns)
            is_cause = is_seen and _led_to(handled[0], fatal, taken.get(time_ns))
            signal = handled[0] if is_cause else fatal
            makers = stacks.makers(taken.values())
            row = _row(part, process, signal, fatal, makers)
            if instant := _instant(part, process, signal):
                _explain(context, row, instant, signal, lines)
            yield row


def _led_to(handled: Signal, fatal: Signal, taken: Taken | None) -> bool:
    """Whether a crash is the doing of the handler of an earlier fault."""
    if fatal.traits & (Trait.HAS_ADDRESS | Trait.BY_ANOTHER):
        return False
    is_raised_again = fatal.number == handled.number and fatal.code <= 0
    pcs = (fatal.pc, *(taken.sample.callers if taken else ()))
    return is_raised_again or (handled.pc != 0 and handled.pc in pcs)


def _instant(part: Part, process: Process, signal: Signal) -> Instant | None:
    time_ns = max(signal.time_ns, part.segment.summary.started_ns + 1)
    if not (binding := process.mm_binding_at(time_ns)):
        return None
    return seen_instant(part.segment, part.access, process, binding, time_ns)


def _without_the_map(signal: Signal) -> tuple[str, str]:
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
    cause, explanation = _without_the_map(signal)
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
        context.notes.append(what_is_needed(setup))
    row["exact"] = instant.is_exact
    if Trait.BY_OOM in signal.traits:
        leaks, life_ns = (
            Leaks(context, instant, lines=lines),
            instant.time_ns - instant.timeline.mm_binding.since_ns,
        )
        row["largest"] = _most(leaks.rows())
        row["growing"] = _most(leaks.rows(instant.time_ns - min(_LAST_NS, life_ns // _LAST_SHARE)))
        return
    finding = FaultFinder(context, instant, signal, lines).find()
    deed = f"{_DEEDS[row['access']]} {signal.address:#x}" if row["access"] else row["explanation"]
    row["cause"], row["explanation"] = finding.cause or row["cause"], f"{deed}, {finding.words}"
    _add_makers(row, finding, Past(context, instant), instant.horizon_ns, lines)


def _most(rows: list[LeakRow]) -> list[LeakRow]:
    used = sorted(rows, key=lambda row: row["reserved_bytes"] - row["bytes"])
    return [row for row in used[:_MOST_STACKS] if row["bytes"] > row["reserved_bytes"]]


def _add_makers(row: CrashRow, finding: Finding, past: Past, horizon_ns: int, lines: bool) -> None:
    born_ns = finding.meaning.born_ns if finding.meaning else 0
    removed_ns, protected_ns = (
        change.time_ns if change else 0 for change in (finding.removal, finding.protection)
    )
    makers = past.makers(filter(None, [born_ns, removed_ns, protected_ns]), lines)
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
