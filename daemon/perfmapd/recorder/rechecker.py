"""Looks up the hottest pages in pagemap now and then, since a migration makes no fault."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from perfmapd.kernel.frames import frames_of
from perfmapd.native.drain import Drain
from perfmapd.recorder.surveyor import Pace
from perfmapd.store.journal import sighted_note

_LONGEST_SILENCE = 64  # rounds


class _Reading(NamedTuple):
    since_ns: int
    until_ns: int
    pages: dict[int, tuple[int, int]]  # the frame of each, and for how many rounds it has had it


class Rechecker:
    """Stores each change of frame, the last sight of the old one, and ever less of the rest."""

    def __init__(
        self, drain: Drain, note: Callable[[bytes], None], is_live: Callable[[int], bool]
    ) -> None:
        self._drain, self._note, self._is_live = drain, note, is_live
        self._pace = Pace(0.005, 0.5)
        self._latest: dict[int, _Reading] = {}  # by pid

    def check_if_due(self) -> None:
        self._pace.run(lambda: self.check(stores_all=False))

    def check(self, stores_all: bool = True) -> None:
        sampled: dict[int, dict[int, int]] = defaultdict(dict)
        for pid, page, frame in self._drain.hot_pages():
            sampled[pid][page] = frame
        self._latest = {
            pid: self._read(pid, pages, stores_all)
            for pid, pages in sampled.items()
            if self._is_live(pid)
        }

    def _read(self, pid: int, sampled: dict[int, int], stores_all: bool) -> _Reading:
        before = self._latest.get(pid) or _Reading(0, 0, {})
        since_ns, frames = time.monotonic_ns(), frames_of(pid, sorted(sampled))
        reading = _Reading(since_ns, time.monotonic_ns(), {})
        left = {page: old for page, (old, _) in before.pages.items() if frames.get(page) != old}
        news = {}
        for page, frame in frames.items():
            old, rounds = before.pages.get(page) or (sampled[page], 0)
            rounds = rounds + 1 if frame == old else 0
            reading.pages[page] = (frame, rounds)
            if stores_all or rounds in (2, 8) or rounds % _LONGEST_SILENCE == 0:
                news[page] = frame
        # A page that has merely cooled has not left its frame.
        left = {page: old for page, old in left.items() if page in sampled}
        for when, pages in ((before, left), (reading, news)):
            if pages:
                self._note(sighted_note(pid, when.since_ns, when.until_ns, pages))
        return reading
