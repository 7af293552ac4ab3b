"""Keeps an image for each piece of code that the kernel generates, for as long as it lasts."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable

from perfmapd.model.mapping import FOREVER
from perfmapd.model.symbols.kernel_symbols import KernelSymbol, SymbolEvent
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.store.index import symbol_key


class KernelSymbols:
    """Joins the kernel's events to a listing of what was there before them."""

    def __init__(self, images: ImageBook, since_ns: int) -> None:
        self._images = images
        self._live: list[tuple[KernelSymbol, int]] = []  # by address, each with its image
        self._since_ns = since_ns  # no event after this has been missed
        self._changed: set[int] | None = set()  # the starts of those events, until the listing

    @property
    def needs_listing(self) -> bool:
        return self._changed is not None

    def _add(self, symbol: KernelSymbol, since_ns: int, until_ns: int = FOREVER - 1) -> int:
        return self._images.add(symbol_key(symbol), since_ns, until_ns)

    def _end_those_under(self, symbol: KernelSymbol, time_ns: int) -> bool:
        """Ends the names that share an address with a symbol, and says whether there were any.

        One whose end was not told may have gone at any time. A perf.data of one command lists
        every BPF program at its start, but hears only of those that the command frees.
        """
        first = bisect_right(self._live, symbol.start, key=lambda own: own[0].end)
        after = bisect_left(self._live, symbol.end, first, key=lambda own: own[0].start)
        for known, image in self._live[first:after]:
            is_same = (known.start, known.name) == (symbol.start, symbol.name)
            self._images.end(image, time_ns if is_same else 0)
        del self._live[first:after]
        return after > first

    def _begin(self, symbol: KernelSymbol, since_ns: int) -> None:
        insort(self._live, (symbol, self._add(symbol, since_ns)))

    def take(self, event: SymbolEvent) -> None:
        time_ns, symbol, has_gone = event
        was_known = self._end_those_under(symbol, time_ns)
        if not has_gone:
            self._begin(symbol, time_ns + 1)
        if self._changed is not None:
            if has_gone and not was_known and symbol.start not in self._changed:
                self._add(symbol, self._since_ns, time_ns)
            self._changed.add(symbol.start)

    def take_listing(self, symbols: Iterable[KernelSymbol], listed_ns: int) -> None:
        """Takes what was listed from a time on. All the events up to now must have been taken."""
        if self._changed is not None and listed_ns >= self._since_ns:
            for symbol in symbols:
                if symbol.start not in self._changed:
                    self._begin(symbol, self._since_ns)
            self._changed = None

    def lose(self, since_ns: int, until_ns: int) -> None:
        """Ends every name, since events between two times were missed."""
        while self._live:
            self._images.end(self._live.pop()[1], since_ns)
        self._since_ns, self._changed = until_ns, set()
