"""Keeps an image for each piece of code that the kernel generates, for as long as it lasts."""

from collections.abc import Iterable

from perfmapd.model.mapping import FOREVER
from perfmapd.model.symbols.kernel_symbols import KernelSymbol, SymbolEvent
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.store.index import symbol_key


class KernelSymbols:
    """Joins the kernel's events to a listing of what was there before them."""

    def __init__(self, images: ImageBook, since_ns: int) -> None:
        self._images = images
        self._live: dict[int, tuple[KernelSymbol, int]] = {}  # by start: each with its image
        self._since_ns = since_ns  # no event after this has been missed
        self._changed: set[int] | None = set()  # the starts of those events, until the listing

    @property
    def needs_listing(self) -> bool:
        return self._changed is not None

    def _add(self, symbol: KernelSymbol, since_ns: int, until_ns: int = FOREVER - 1) -> int:
        return self._images.add(symbol_key(symbol), since_ns, until_ns)

    def take(self, event: SymbolEvent) -> None:
        time_ns, symbol, has_gone = event
        if known := self._live.pop(symbol.start, None):
            # One whose end was not told may have gone at any time.
            is_told = has_gone or known[0] == symbol
            self._images.end(known[1], time_ns if is_told else 0)
        elif has_gone and self._changed is not None and symbol.start not in self._changed:
            self._add(symbol, self._since_ns, time_ns)
        if not has_gone:
            self._live[symbol.start] = symbol, self._add(symbol, time_ns + 1)
        if self._changed is not None:
            self._changed.add(symbol.start)

    def take_listing(self, symbols: Iterable[KernelSymbol], listed_ns: int) -> None:
        """Takes what was listed from a time on. All the events up to now must have been taken."""
        if self._changed is not None and listed_ns >= self._since_ns:
            for symbol in symbols:
                if symbol.start not in self._changed:
                    self._live[symbol.start] = symbol, self._add(symbol, self._since_ns)
            self._changed = None

    def lose(self, since_ns: int, until_ns: int) -> None:
        """Ends every name, since events between two times were missed."""
        while self._live:
            self._images.end(self._live.popitem()[1][1], since_ns)
        self._since_ns, self._changed = until_ns, set()
