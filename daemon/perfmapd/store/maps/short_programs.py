"""Works out the history of a short program from its slice of the journal, with the tracker."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from perfmapd.model.changes import Change, Kind, RawChange
from perfmapd.model.events import Event, Exec, Gone, Mmap
from perfmapd.model.facts import InexactInterval
from perfmapd.model.inodes import StampedInodes
from perfmapd.model.machine import Machine
from perfmapd.model.mapping import Backing, Lifetime, Mapping
from perfmapd.native import records
from perfmapd.native.records import ENTRY
from perfmapd.store.journal import PERMS, decode_entry
from perfmapd.tracker.tracker import Tracker

_PID = 0  # in every slice
_new_tuple = tuple.__new__
_new_lifetime = partial(_new_tuple, Lifetime)


class History(NamedTuple):
    """What the index would hold of a space, had the tracker been told of its changes."""

    heap: int
    lifetimes: list[Lifetime]
    inexact_intervals: list[InexactInterval]
    changes: Callable[[], list[Change]]


def _events(entries: memoryview, backings: Sequence[Backing]) -> list[Event]:
    found: list[Event] = []
    for entry in ENTRY.iter_unpack(entries):
        kind, flags, number, time_ns, start, end, offset = records.sliced_mmap_of(entry)
        if kind == records.MMAP:
            fields = start, end, offset, flags & PERMS, backings[number], time_ns, time_ns
            found.append(_new_tuple(Mmap, (time_ns, _PID, _PID, _new_tuple(Mapping, fields), 0)))
        else:
            found.append(decode_entry(entry, []))
    return found


class Replayer:
    """Replays the slices of one segment."""

    def __init__(self, machine: Machine) -> None:
        self._tracker = Tracker(machine, StampedInodes())

    def replay(
        self, space: int, born_ns: int, pid: int, entries: memoryview, backings: Sequence[Backing]
    ) -> History:
        tracker = self._tracker
        # A slice begins with its exec, which the recorder's tracker may have put a moment later.
        tracker.apply([Exec(born_ns, _PID, ""), *_events(entries[ENTRY.size :], backings)])
        facts = tracker.take_facts()
        if tracker.is_live(_PID):  # it ended in an exec, which is not in its slice
            tracker.apply([Gone(born_ns, _PID)])
            tracker.take_facts()
        (news,) = facts.news
        return History(
            facts.spaces[0].heap,
            list(map(_new_lifetime, news.lives())),
            [interval._replace(space=space) for interval in facts.inexact_intervals],
            partial(_changes, news.changes, pid),
        )


def _changes(raw: list[RawChange], pid: int) -> list[Change]:
    return [
        Change(
            time_ns,
            kind,
            start,
            end,
            pid if kind in (Kind.EXEC, Kind.EXIT) else other,
            mapping.perms if mapping else None,
            mapping.backing.path if mapping else None,
        )
        for time_ns, kind, start, end, other, mapping in raw
    ]
