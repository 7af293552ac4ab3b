"""Finds which of many ranges, that may overlap, hold a point."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Spans(Generic[Item]):
    """Ranges that may overlap, searchable by point. Each is filed in a grid of its size."""

    def __init__(self, spans: Iterable[tuple[int, int, Item]]) -> None:
        self._grids: dict[int, dict[int, list[tuple[int, int, int, Item]]]] = {}
        for order, (start, end, item) in enumerate(spans):
            bits = (end - start).bit_length() | 1
            grid = self._grids.setdefault(bits, defaultdict(list))
            for cell in {start >> bits, end - 1 >> bits}:
                grid[cell].append((order, start, end, item))

    def covering(self, address: int) -> list[Item]:
        """Lists the items that cover an address, in the order in which they were given."""
        near = (
            span for bits, grid in self._grids.items() for span in grid.get(address >> bits, ())
        )
        return [span[3] for span in sorted(span for span in near if span[1] <= address < span[2])]
