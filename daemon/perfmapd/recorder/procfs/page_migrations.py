"""Looks up the hottest pages in pagemap now and then, since a migration makes no fault."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from perfmapd.kernel.pagemap import read_pfns
from perfmapd.native.drain import Drain
from perfmapd.store.journal import pfns_record
from perfmapd.workers.pacing import Pace

_LONGEST_SILENCE = 64  # rounds


class _PagemapReading(NamedTuple):
    since_ns: int
    until_ns: int
    pages: dict[int, tuple[int, int]]  # each one's physical address, and for how many rounds


class PageMigrationPoller:
    """Stores each change of PFN, the last reading of the old one, and ever less of the rest."""

    def __init__(
        self, drain: Drain, add_record: Callable[[bytes], None], is_live: Callable[[int], bool]
    ) -> None:
        self._drain, self._add_record, self._is_live = drain, add_record, is_live
        self._pace = Pace(0.005, 0.5)
        self._latest: dict[int, _PagemapReading] = {}  # by pid

    def check_if_due(self) -> None:
        self._pace.run(lambda: self.check(stores_all=False))

    def check(self, stores_all: bool = True) -> None:
        sampled: dict[int, dict[int, int]] = defaultdict(dict)
        for pid, page, address in self._drain.hot_pages():
            sampled[pid][page] = address
        earlier, self._latest = self._latest, {}
        for pid, pages in sampled.items():
            if self._is_live(pid):
                before = earlier.pop(pid, None) or _PagemapReading(0, 0, {})
                self._latest[pid] = self._read(pid, pages, before, stores_all)
        for pid, last in earlier.items():
            self._store(pid, last, last.pages)

    def _read(
        self, pid: int, sampled: dict[int, int], before: _PagemapReading, stores_all: bool
    ) -> _PagemapReading:
        since_ns, physical = time.monotonic_ns(), read_pfns(pid, sorted(sampled))
        reading, news = _PagemapReading(since_ns, time.monotonic_ns(), {}), []
        for page, address in physical.items():
            old, rounds = before.pages.get(page) or (sampled[page], 0)
            rounds = rounds + 1 if address == old else 0
            reading.pages[page] = (address, rounds)
            if stores_all or rounds in (2, 8) or rounds % _LONGEST_SILENCE == 0:
                news.append(page)
        # A page that has merely cooled has not left its PFN.
        left = [
            p for p, (old, _) in before.pages.items() if p in sampled and physical.get(p) != old
        ]
        self._store(pid, before, left)
        self._store(pid, reading, news)
        return reading

    def _store(self, pid: int, reading: _PagemapReading, pages: Iterable[int]) -> None:
        if physical := {page: reading.pages[page][0] for page in pages}:
            self._add_record(pfns_record(pid, reading.since_ns, reading.until_ns, physical))
