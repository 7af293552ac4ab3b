"""Adds a tree of stacks up by rows: all of them, one function's callers or callees, or a tree."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from perfmapd.native.query.shares import NO_ROW, NodeSums

MIN_SHARE_IN_TREE = 0.001


class Share(NamedTuple):
    """The samples of one row."""

    self_count: int = 0
    self_period: int = 0
    total_count: int = 0
    total_period: int = 0


class _Branch:
    """A row at one place in a tree."""

    __slots__ = ("below", "figures")

    def __init__(self) -> None:
        self.below: dict[int, _Branch] = defaultdict(_Branch)  # by row
        self.figures = [0, 0, 0, 0]  # as in a Share

    def add(self, share: Sequence[int]) -> None:
        self.figures = [old + new for old, new in zip(self.figures, share, strict=True)]


class Calls:
    """One event's stacks, as a tree whose nodes can be added up into rows.

    `row_of` gives each frame's row, and `is_sought` says which frames are of the chosen function.
    The `rows` methods give each node's row. Nodes count from 0 here, and an outermost one has -1
    as its parent.
    """

    def __init__(self, nodes: bytes, sums: NodeSums) -> None:
        fields = array("I", nodes)
        self._nodes, self._sums = nodes, sums
        self.parents, self.labels = [up - 1 for up in fields[::2]], fields[1::2]

    def shares(self, rows: Sequence[int], row_count: int) -> list[Share]:
        """Gives the share of each row. `rows` is by node."""
        return list(map(Share._make, self._sums.shares(self._nodes, rows, row_count)))

    def rows(self, row_of: Sequence[int]) -> list[int]:
        return [row_of[label] for label in self.labels]

    def rows_of_callers(self, row_of: Sequence[int], is_sought: Sequence[bool]) -> list[int]:
        return [
            row_of[self.labels[up]] if up >= 0 and is_sought[own] else NO_ROW
            for up, own in zip(self.parents, self.labels, strict=True)
        ]

    def rows_of_callees(self, row_of: Sequence[int], is_sought: Sequence[bool]) -> list[int]:
        return [
            row_of[own] if up >= 0 and is_sought[self.labels[up]] else NO_ROW
            for up, own in zip(self.parents, self.labels, strict=True)
        ]

    def tree(
        self, row_of: Sequence[int], is_sought: Sequence[bool] | None, is_of_callers: bool
    ) -> Iterator[tuple[int, int, Share]]:
        """Yields a depth, a row and a share, each before its branches, and the heaviest first.

        The roots are the outermost frames or, if some are sought, the outermost of those.
        """
        shares = self._sums.shares(self._nodes, range(len(self.labels)), len(self.labels))
        root, whole = _Branch(), sum(self_period for _, self_period, _, _ in shares)
        places: list[_Branch | None] = []  # by node, if it is at or below a root
        for node, (up, label) in enumerate(zip(self.parents, self.labels, strict=True)):
            above = places[up] if up >= 0 else None
            if not any(shares[node]) or not (above or is_sought is None or is_sought[label]):
                places.append(None)
            elif is_of_callers:
                places.append(root)
                if not above:
                    self._add_callers(root, node, row_of, shares[node])
            else:
                places.append(branch := (above or root).below[row_of[label]])
                branch.add(shares[node])
        return _in_order(root, MIN_SHARE_IN_TREE * whole)

    def _add_callers(
        self, branch: _Branch, node: int, row_of: Sequence[int], share: Sequence[int]
    ) -> None:
        while node >= 0:
            branch = branch.below[row_of[self.labels[node]]]
            branch.add(share)
            node = self.parents[node]


def _in_order(root: _Branch, min_period: float) -> Iterator[tuple[int, int, Share]]:
    waiting = [(-1, 0, root)]
    while waiting:
        depth, row, branch = waiting.pop()
        if branch is not root:
            yield depth, row, Share._make(branch.figures)
        for row, below in sorted(branch.below.items(), key=lambda item: item[1].figures[-1]):
            if below.figures[-1] >= min_period or branch is root:
                waiting.append((depth + 1, row, below))
