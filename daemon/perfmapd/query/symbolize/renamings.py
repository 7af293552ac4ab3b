"""The times at which a sampled address may come to have another name, in one segment."""

from collections.abc import Sequence

from perfmapd.model.mapping import SMALLEST_PAGE_BITS
from perfmapd.native.query.call_tree import KERNEL_SITE, USER_SITE, Site
from perfmapd.query.processes import Processes
from perfmapd.query.symbolize.naming import Namer


class Renamings:
    """Finds those times for the sites of a call tree."""

    def __init__(self, namer: Namer, processes: Processes, tracked_ns: int) -> None:
        self._namer, self._processes, self._tracked_ns = namer, processes, tracked_ns
        self._pages: dict[tuple[int, int], list[int]] = {}  # by pid and page

    def of(self, sites: list[Site]) -> list[Sequence[int]]:
        """Lists each site's times, sorted."""
        namer, holders = self._namer, self._processes.holders
        pids = {pid for _, pid, kind, _ in sites if kind == USER_SITE}
        jit_processes = {pid: list(filter(namer.has_jit_symbols, holders(pid))) for pid in pids}
        # Most are in files that have names of their own, which is quick to learn all at once.
        for address, pid, kind, _ in sites:
            if kind == USER_SITE:
                for process in jit_processes[pid]:
                    namer.prepare(process, address)
        namer.resolve_pending()
        found: list[Sequence[int]] = []
        for address, pid, kind, _ in sites:
            if kind != USER_SITE:
                found.append(sorted(namer.kernel.changes(address)) if kind == KERNEL_SITE else ())
                continue
            times = self._of_page(pid, address)
            for process in jit_processes[pid]:
                if more := {max(ns, 0) for ns in namer.changes(process, address)}:
                    times = sorted(more.union(times))
            found.append(times)
        return found

    def _of_page(self, pid: int, address: int) -> list[int]:
        if (key := (pid, address >> SMALLEST_PAGE_BITS)) not in self._pages:
            times = {self._tracked_ns + 1}
            for process in self._processes.holders(pid):
                times.add(process.fact.seen_ns)
                for mm_binding in process.mm_bindings:
                    code = process.code(mm_binding)
                    times.update(code.changes(address))
                    if not self._namer.write_times:
                        continue
                    for life in code.holders(address):
                        if image := self._namer.image_of(life.mapping):
                            times.add(image.written_ns)
            self._pages[key] = sorted(times)
        return self._pages[key]
