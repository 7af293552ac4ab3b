"""A table that gives out numbers."""

from collections.abc import Hashable
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)


class Numbered(dict[Item, int]):
    """Numbers each item when it is first looked up."""

    def __init__(self) -> None:
        self.items_in_order: list[Item] = []

    def __missing__(self, item: Item) -> int:
        self[item] = number = len(self)
        self.items_in_order.append(item)
        return number
