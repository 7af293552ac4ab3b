"""Finds where memory came from, for a stream of addresses in time order."""

from collections import defaultdict

from perfmapd.model.facts import SpaceFact
from perfmapd.model.mapping import FOREVER
from perfmapd.model.memory import Extent, ExtentPlayer
from perfmapd.store.segment import Segment


class _Cursor:
    """Plays one space's changes up to a time, and leaves each child a copy as of its fork."""

    def __init__(
        self, segment: Segment, space: int, player: ExtentPlayer, children: list[SpaceFact]
    ):
        self.player, self.played_ns = player, 0
        self._changes = segment.history.changes_in_order(space, 0, FOREVER)
        self._next = next(self._changes, None)
        self._unborn = sorted(children, key=lambda child: -child.born_ns)

    def _play(self, time_ns: int) -> None:
        while self._next and self._next.time_ns <= time_ns:
            if self.player.play(self._next):
                self.played_ns = self._next.time_ns
            self._next = next(self._changes, None)

    def advance(self, time_ns: int, inheritances: dict[int, ExtentPlayer]) -> None:
        while self._unborn and self._unborn[-1].born_ns <= time_ns:
            self._play((child := self._unborn.pop()).born_ns)
            inheritances[child.id] = self.player.copy()
        self._play(time_ns)

    def serve_children(self, inheritances: dict[int, ExtentPlayer]) -> None:
        """Plays on to the last fork, so that no child needs this cursor any more."""
        if self._unborn:
            self.advance(self._unborn[0].born_ns, inheritances)


class ForwardLookup:
    """Plays each space's changes forwards, once, however many children it has."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._children: dict[int | None, list[SpaceFact]] = defaultdict(list)
        for fact in segment.history.forked_spaces():
            self._children[fact.parent].append(fact)
        self._cursors: dict[int, _Cursor] = {}
        self._inheritances: dict[int, ExtentPlayer] = {}

    def _cursor(self, space: int) -> _Cursor:
        """Makes a space's cursor, and those of any ancestors that it needs."""
        line = self._segment.history.lineage(space)
        # From the nearest ancestor that is at hand, or else from the first.
        known = (
            i for i, f in enumerate(line) if f.id in self._cursors or f.id in self._inheritances
        )
        parent: _Cursor | None = None
        for fact in reversed(line[: next(known, len(line)) + 1]):
            if parent:
                parent.advance(fact.born_ns, self._inheritances)
            if fact.id not in self._cursors:
                inherited = self._inheritances.get(fact.id)
                player = (
                    inherited.copy()
                    if inherited
                    else ExtentPlayer(self._segment.history.memory(fact.id))
                )
                children = self._children[fact.id]
                self._cursors[fact.id] = _Cursor(self._segment, fact.id, player, children)
            parent = self._cursors[fact.id]
        return self._cursors[space]

    def extent(self, space: int, address: int, time_ns: int) -> Extent | None:
        """Finds the extent of a mapped address. Returns None if a later time was asked first."""
        cursor = self._cursors.get(space) or self._cursor(space)
        cursor.advance(time_ns, self._inheritances)
        return cursor.player.find(address) if cursor.played_ns <= time_ns else None

    def forget(self, space: int) -> None:
        if cursor := self._cursors.pop(space, None):
            cursor.serve_children(self._inheritances)
