"""Adds up a tree of stacks. See native/query/shares.c."""

from array import array
from collections.abc import Iterable

from perfmapd.native._c import checked, ffi, lib

NO_ROW = 2**32 - 1


class NodeSums:
    """A count and a period for each node."""

    def __init__(self) -> None:
        self._sums = array("Q")

    def _reach(self, nodes: bytes) -> int:
        count: int = len(nodes) // ffi.sizeof("struct pm_node")
        self._sums.frombytes(bytes(16 * count - 8 * len(self._sums)))
        return count

    def add(self, nodes: bytes, totals: bytes, takes_thread: Iterable[bool]) -> None:
        self._reach(nodes)
        rows = ffi.from_buffer("struct pm_total[]", totals)
        with ffi.from_buffer("struct pm_sum[]", self._sums) as sums:
            lib.pm_sum_by_node(rows, len(rows), ffi.new("bool[]", list(takes_thread)), sums)

    def count_at(self, node: int) -> int:
        return self._sums[2 * node - 2]

    def shares(self, nodes: bytes, rows: Iterable[int], row_count: int) -> list[tuple[int, ...]]:
        """Returns each row's self count and period, then its totals. `rows` is by node."""
        count, found = self._reach(nodes), array("Q", bytes(32 * row_count))
        tree = ffi.from_buffer("struct pm_node[]", nodes)
        of_node = ffi.from_buffer("uint32_t[]", array("I", rows))
        with (
            ffi.from_buffer("struct pm_sum[]", self._sums) as sums,
            ffi.from_buffer("struct pm_share[]", found) as shares,
        ):
            checked(lib.pm_shares(tree, count, sums, of_node, shares, row_count))
        return [tuple(found[at : at + 4]) for at in range(0, len(found), 4)]
