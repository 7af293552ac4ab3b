"""Decides when and where to search one program's executable memory.

Memory is searched when it becomes executable, and where samples fall, ever more seldom while
nothing is found. What is writable too is given a moment to be filled.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice

from perfmapd.kernel import proc
from perfmapd.kernel.process_memory import ProcessMemory
from perfmapd.model.events import Mmap, Seen
from perfmapd.model.mapping import SHARED, WRITE, Mapping
from perfmapd.model.procmaps import parse_maps
from perfmapd.model.symbols.jit_symbols import ANON_ELF, JitSymbol
from perfmapd.recorder.jit.finder import Finder, FinderTools
from perfmapd.recorder.jit.findings import MAX_FINDINGS, Findings, FoundImage
from perfmapd.recorder.jit.programs import Program
from perfmapd.recorder.jit.stillness import Stillness
from perfmapd.symbols.copied_text import PAGE
from perfmapd.symbols.runtimes import runtime_of
from perfmapd.times import SECOND
from perfmapd.workers.pacing import Backoff, Budget

_BLOCK = 1 << 18
_FIRST_SEARCH = 4 << 20  # into a region
_SEARCH_BELOW = 16 << 20  # a sample
_FILLING_NS = 15_000_000
_MAX_WAITING = 256
_MAX_SCANS = 32  # in one visit
_MAX_BLOCKS = 16_384
_LONGEST_WAIT_NS = 60 * SECOND


class Inspector:
    """Schedules the searches of one program's memory. For the JIT watch's thread."""

    def __init__(
        self,
        tools: FinderTools,
        program: Program,
        add_symbols: Callable[[list[JitSymbol]], object],
        stillness: Stillness,
    ) -> None:
        self.own_files: set[tuple[int, int]] = set()  # that hold generated code
        self.round = 1  # rises when there is a new region, so that samples are noticed afresh
        self.needs_steady_watch = False  # it has an image that can change with no event
        self._tools, self._program, self._add_symbols = tools, program, add_symbols
        self._stillness = stillness
        self._findings = Findings()
        # A busy JIT maps code all the time, and none of it is an image.
        self._fruitless = Budget(0.003, 0.15)
        self._mappings: list[Mapping] = []
        self._rereading = Backoff(10 * SECOND)
        self._regions: set[tuple[int, int]] = set()
        self._searches: dict[int, Backoff] = {}  # by block
        self._waiting: dict[tuple[int, int], int] = {}  # by range: when it is due
        self._unscanned: set[tuple[int, int]] = set()  # regions that are due
        self._samples: dict[int, Seen] = {}

    def on_mmap(self, event: Mmap) -> None:
        start, end, _, perms, backing, *_ = event.mapping
        if backing.inode:
            self.own_files.add(backing.device_and_inode)
        if len(self._waiting) >= _MAX_WAITING:
            due_ns = min(self._waiting.values())
            low, high = min(self._waiting)[0], max(high for _, high in self._waiting)
            self._waiting = {(low, high): due_ns}
        self._waiting.setdefault((start, end), event.time_ns + _FILLING_NS * bool(perms & WRITE))
        self._rereading = Backoff(10 * SECOND)

    def on_seen(self, event: Seen) -> None:
        if len(self._samples) < _MAX_WAITING:
            self._samples.setdefault(event.address, event)

    @property
    def due_ns(self) -> int | None:
        if self._samples or self._unscanned:
            return self._fruitless.due_ns
        return max(min(self._waiting.values()), self._fruitless.due_ns) if self._waiting else None

    def visit(self, is_asked: bool) -> None:
        """Searches what is due or, if a query `is_asked`, all that has been mapped."""
        samples, self._samples = self._samples, {}
        began, self._is_fruitful = time.thread_time(), False
        try:
            if self._rereading.take() or is_asked:
                self._program.refresh()  # the thread that we go by may have gone
                text, _ = proc.maps(self._program.pid, [self._program.tid])
                self._mappings = parse_maps(text, time.monotonic_ns())
                paths = {mapping.backing.path for mapping in self._mappings}
                self._program.writes_snapshots = runtime_of(paths).writes_snapshots
            with ProcessMemory(self._program.pid, self._program.tid) as memory:
                self._memory = memory
                self._finder = Finder(
                    self._tools, self._program, memory, self._mappings, self.own_files
                )
                self._search_due(list(samples.values()), is_asked)
        except OSError:
            self._waiting.clear()
            self._unscanned.clear()
        if not self._is_fruitful:
            self._fruitless.spend(time.thread_time() - began)

    def _search_due(self, samples: list[Seen], is_asked: bool) -> None:
        finder, now_ns = self._finder, time.monotonic_ns()
        regions = finder.regions(0, 1 << 63)
        # Some come with no notice: by mremap, or by fork.
        if new := [region for region in regions if region.span not in self._regions]:
            self.round += 1
        for region in new:
            self._waiting.setdefault(region.span, now_ns + _FILLING_NS * bool(region.perms & WRITE))
        self._regions = {region.span for region in regions}
        self._unscanned &= self._regions
        hits = [(s, region) for s in samples for region in finder.regions(s.address, s.address + 1)]
        for sample, _ in hits:
            self._stillness.on_running(self._program, sample.address, self._memory)
        sampled = [region for _, region in hits]
        for span, due_ns in list(self._waiting.items()):
            is_running = any(region.start < span[1] and span[0] < region.end for region in sampled)
            if is_asked or is_running or due_ns <= now_ns:
                del self._waiting[span]
                self._unscanned.update(region.span for region in finder.regions(*span))
        # Those that are running come first.
        due = (region for region in (*sampled, *regions) if region.span in self._unscanned)
        for region in islice(due, _MAX_SCANS):
            self._unscanned.remove(region.span)
            self._scan(region)
        for sample, region in hits:
            self._follow(sample, region)
        self.needs_steady_watch = len(self._findings) > 0 and any(
            region.perms & (WRITE | SHARED) and self._findings.within(*region.span)
            for region in regions
        )

    def _scan(self, region: Mapping) -> None:
        """Searches a region. It may be new memory, so all that is found is stored again."""
        start, end = region.span
        self._finder.enter(region)
        for block in [b for b in self._searches if start - _BLOCK < b * _BLOCK < end]:
            del self._searches[block]
        stale = set(self._findings.within(start, end))
        self._findings.mark_unstored(stale)
        found = self._search(region, [(start, min(end, start + _FIRST_SEARCH))], stale)
        for key in stale - found:
            self._retract(key, region)

    def _follow(self, sample: Seen, region: Mapping) -> None:
        """Confirms the image that a sample fell in, or else searches the memory below it."""
        address = sample.address
        self._finder.enter(region)
        if stale := set(self._findings.within(address, address + 1)):
            if not all(self._findings.confirm(key, address, self._memory.read) for key in stale):
                self._searches.pop(address // _BLOCK, None)
                for key in stale - self._search(region, [], stale):
                    self._retract(key, region)
            if self._findings.within(address, address + 1):
                self._is_fruitful = True
                return
        if len(self._searches) > _MAX_BLOCKS:
            self._searches.clear()
        blocks = range(max(address - _SEARCH_BELOW, region.start) // _BLOCK, address // _BLOCK + 1)
        if not self._is_due(blocks[-1]):
            return
        spans = [
            (max(block * _BLOCK, region.start), min((block + 1) * _BLOCK, region.end))
            for block in blocks
            if block == blocks[-1] or self._is_due(block)
        ]
        self._search(region, [(region.start, region.start + PAGE), *spans], set())
        if not self._findings.within(address, address + 1):
            self._findings.note_other_code(address, sample.time_ns)

    def _is_due(self, block: int) -> bool:
        return self._searches.setdefault(block, Backoff(_LONGEST_WAIT_NS)).take()

    def _search(
        self, region: Mapping, spans: list[tuple[int, int]], stale: set[tuple[int, int]]
    ) -> set[tuple[int, int]]:
        """Searches these spans and around a region, adopts the images, and returns their keys."""
        finder, since_ns, filed = self._finder, time.monotonic_ns(), set()
        with ExitStack() as files:
            for finding in finder.copies_in(region, files):
                filed.add(self._adopt(finding, since_ns))
        if member := finder.member_of(region):
            filed.add(self._adopt(member, since_ns))
        found = set(filed)
        bases = {base for source, base in stale if source == ANON_ELF}
        for start, end in (*spans, *finder.below(region)):
            for low in range(start, end, _BLOCK):
                bases.update(finder.headers_in(low, min(low + _BLOCK, end)))
        for base in sorted(bases):
            since_ns = time.monotonic_ns()
            if (image := finder.image_at(base)) and not self._is_among(image, filed):
                found.add(self._adopt(image, since_ns))
        return found

    def _is_among(self, image: FoundImage, filed: set[tuple[int, int]]) -> bool:
        """Tells whether an image overlaps one that was read from a file, which says more."""
        return any(
            key in filed for piece in image.code for key in self._findings.within(*piece[:2])
        )

    def _adopt(self, finding: FoundImage, since_ns: int) -> tuple[int, int]:
        self._is_fruitful = True
        if len(self._findings) >= MAX_FINDINGS:
            self._findings.forget_outside(self._regions)
        if len(self._findings) < MAX_FINDINGS:
            self._add_symbols(self._findings.adopt(finding, self._memory.read, since_ns))
        else:
            self._tools.uncaptured += 1
        return finding.key

    def _retract(self, key: tuple[int, int], region: Mapping) -> None:
        if key in self._findings.within(*region.span):
            self._add_symbols(self._findings.retract(key))
