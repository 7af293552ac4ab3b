"""Works out the history of a short program from its slice of the journal, with the tracker."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from perfmapd.model.changes import Change, Kind, RawChange
from perfmapd.model.events import Event, Exec, Mmap
from perfmapd.model.facts import InexactInterval
from perfmapd.model.inodes import StampedInodes
from perfmapd.model.machine import Machine
from perfmapd.model.mapping import Backing, Lifetime, Mapping
from perfmapd.native import records
from perfmapd.native.records import ENTRY
from perfmapd.store.journal import PERMS, decode_entry
from perfmapd.tracker.tracker import Tracker

_new_tuple = tuple.__new__
_new_lifetime = partial(_new_tuple, Lifetime)


class History(NamedTuple):
    """What the index would hold of a space, had the tracker been told of its changes."""

    heap: int
    lifetimes: list[Lifetime]
    inexact_intervals: list[InexactInterval]
    changes: Callable[[], list[Change]]


def _events(entries: memoryview, backings: Sequence[Backing]) -> Iterator[Event]:
    for entry in ENTRY.iter_unpack(entries):
        kind, flags, pid, tid, number, time_ns = records.header_of(entry)
        if kind == records.MMAP:
            start, end, offset, _, _ = records.mmap_of(entry)
            fields = start, end, offset, flags & PERMS, backings[number], time_ns, time_ns
            yield _new_tuple(Mmap, (time_ns, pid, tid, _new_tuple(Mapping, fields), 0))
        else:
            yield decode_entry(entry, [])


class Replayer:
    """Replays the slices of one segment."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._inodes = machine, StampedInodes()

    def replay(
        self, space: int, born_ns: int, pid: int, entries: memoryview, backings: Sequence[Backing]
    ) -> History:
        tracker = Tracker(self._machine, self._inodes)
        # A slice begins with its exec, which the recorder's tracker may have put a moment later.
        tracker.apply([Exec(born_ns, 0, ""), *_events(entries[ENTRY.size :], backings)])
        facts = tracker.take_facts()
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
