"""Captures the code that is in no file: the vDSO, the kernel, its modules and what it generates."""

import threading
import time
from contextlib import suppress

import structlog

from perfmapd.kernel import system
from perfmapd.kernel.perf.code_events import CodeEvents, ModuleEvent
from perfmapd.model.mapping import FOREVER
from perfmapd.model.symbols.kernel_symbols import BPF, KernelSymbol
from perfmapd.native.kernel_code import SymbolDescriber
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.recorder.binaries.kernel_symbols import KernelSymbols
from perfmapd.store.binary_store import BinaryStore, OverQuotaError
from perfmapd.store.index import VDSO_KEY, kernel_key
from perfmapd.symbols import kallsyms
from perfmapd.times import SECOND

_STILL = FOREVER - 1  # the end of an image whose code is still loaded
_REFRESH_NS = 5 * SECOND
_STARTING_NS = SECOND // 4  # in which a module has mostly run its init code, and dropped it

log = structlog.get_logger()


def _key_of(table: kallsyms.Table) -> str:
    return kernel_key(table.name, table.start, table.end)


class KernelCode:
    """Keeps images of that code. `refresh` is slow, and for one thread. Any may call the rest."""

    def __init__(
        self, binary_store: BinaryStore, images: ImageBook, with_kernel: bool, with_bpf: bool
    ) -> None:
        self._binary_store, self._images = binary_store, images
        self._with_kernel, self._with_bpf = with_kernel, with_bpf
        self._lock = threading.RLock()
        self._events: CodeEvents | None = None
        self._symbols = KernelSymbols(images, FOREVER)
        self._modules: dict[tuple[str, str], int | None] = {}  # each loaded one's image
        self._latest: dict[str, ModuleEvent] = {}  # by name, since events were last lost
        self._core_ids: dict[str, int] = {}  # by key: the images of the vDSO and the kernel
        self._refreshed_ns = self._due_ns = 0
        self._has_news = self._has_vdso = self._has_warned = False

    def listen(self) -> None:
        """Begins to follow the kernel's own records, if we may."""
        try:
            self._events = CodeEvents() if self._with_kernel else None
        except OSError as error:
            log.debug(f"BPF programs will have no names: CPUs cannot be watched ({error.strerror})")
        if self._events:
            self._symbols = KernelSymbols(self._images, self._events.taken_ns)

    def follow(self) -> None:
        """Takes the kernel's records so far. That is quick."""
        with self._lock:
            if not self._events:
                return
            since_ns = self._events.taken_ns
            if (events := self._events.take()) is None:
                self._lose(since_ns)
            for event in events or ():
                if isinstance(event, ModuleEvent):
                    self._take_module(event)
                else:
                    self._symbols.take(event)

    def _lose(self, since_ns: int) -> None:
        log.debug("records of kernel code were missed, so BPF programs have no names for a moment")
        self._symbols.lose(since_ns, time.monotonic_ns())
        self._latest.clear()
        self._has_news, self._due_ns = True, min(self._due_ns, time.monotonic_ns() + SECOND)

    def _take_module(self, event: ModuleEvent) -> None:
        self._latest[event.name] = event
        if event.is_load:
            self._has_news, self._due_ns = True, min(self._due_ns, event.time_ns + _STARTING_NS)
            return
        for module in [module for module in self._modules if module[0] == event.name]:
            if id := self._modules.pop(module):
                self._images.end(id, event.time_ns)

    def claim_refresh(self, is_asked: bool) -> bool:
        """Says whether to `refresh` now: every few seconds, or if a query would miss news."""
        with self._lock:
            now_ns = time.monotonic_ns()
            is_due = self._has_news if is_asked else now_ns >= self._due_ns
            if is_due:
                self._has_news, self._due_ns = False, now_ns + _REFRESH_NS
            return is_due

    def capture_vdso(self) -> None:
        """Captures the vDSO, which the first stacks may need. `refresh` tells of any failure."""
        with suppress(OSError, OverQuotaError):
            self._add_vdso()

    def _add_vdso(self) -> None:
        if not self._has_vdso and (vdso := system.read_vdso()):
            self._core_ids[VDSO_KEY] = self._images.add(VDSO_KEY, 0, _STILL, self._store(vdso))
        self._has_vdso = True

    def refresh(self) -> None:
        """Captures what is new.

        Where no record tells of a module, its names hold for as long as it is seen loaded.
        """
        now_ns = time.monotonic_ns()
        try:
            self._add_vdso()
            if self._with_kernel:
                self._refresh_tables(now_ns if self._refreshed_ns else 0)
            self._restore_deleted()
        except (OSError, OverQuotaError) as error:
            if not self._has_warned:
                cause = error.strerror if isinstance(error, OSError) else error
                log.warning(f"some of the kernel's code has no names: {cause}")
            self._has_warned = True
            if isinstance(error, OSError):  # the disk may have room next time
                with self._lock:
                    self._modules = {module: id for module, id in self._modules.items() if id}
                now_ns = now_ns if self._refreshed_ns else 0
        self._refreshed_ns = now_ns

    def _refresh_tables(self, since_ns: int) -> None:
        with self._lock:
            if self._events and (unheard_ns := self._events.cover_new_cpus()):
                self._lose(unheard_ns)
            self.follow()
            began_ns, loaded = time.monotonic_ns(), system.loaded_modules()
            for module in self._modules.keys() - loaded:
                if id := self._modules.pop(module):
                    self._images.end(id, self._refreshed_ns)
            new = {name: (name, address) for name, address in loaded - self._modules.keys()}
            self._modules |= dict.fromkeys(new.values())
        needs_listing = self._events and self._symbols.needs_listing
        if since_ns and not (new or needs_listing):
            return
        text = system.read_kallsyms()
        if needs_listing:
            self._take_listing(text, began_ns)
        if not since_ns:
            if core := kallsyms.core_table(text):
                copy = self._binary_store.add_table(core.text)
                self._core_ids[_key_of(core)] = self._images.add(_key_of(core), 0, _STILL, copy)
            else:
                log.warning("kernel code will have no names: /proc/kallsyms hides its addresses")
        if new:
            for table in kallsyms.module_tables(text, set(new), system.PAGE_SIZE):
                self._add_module(new[table.name], table, since_ns)

    def _add_module(self, module: tuple[str, str], table: kallsyms.Table, since_ns: int) -> None:
        copy = self._binary_store.add_table(table.text)
        with self._lock:
            self.follow()
            if module in self._modules:  # or else it has been freed since it was listed
                load = self._latest.get(table.name)
                since_ns = load.time_ns if load else since_ns
                self._modules[module] = self._images.add(_key_of(table), since_ns, _STILL, copy)

    def _take_listing(self, text: bytes, listed_ns: int) -> None:
        symbols = list(kallsyms.generated_symbols(text, system.PAGE_SIZE))
        sized = [symbol for symbol in symbols if symbol.owner != BPF]
        if self._with_bpf and len(sized) < len(symbols):
            try:
                sized += _with_sizes([symbol for symbol in symbols if symbol.owner == BPF])
            except OSError as error:
                log.debug(f"BPF programs that were loaded earlier have no names: {error.strerror}")
        with self._lock:
            self.follow()
            self._symbols.take_listing(sized, listed_ns)

    def _store(self, vdso: bytes) -> str:
        return self._binary_store.add(0, len(vdso), lambda: [vdso])

    def _restore_deleted(self) -> None:
        """Captures again what is still loaded, if its copy was deleted from the binary store."""
        with self._lock:
            loaded = dict(self._modules)
        ids = filter(None, (*self._core_ids.values(), *loaded.values()))
        images = filter(None, map(self._images.get, ids))
        deleted = {i.key: i.id for i in images if i.file and not self._binary_store.has(i.file)}
        if VDSO_KEY in deleted and (vdso := system.read_vdso()):
            self._images.finish_copy(deleted.pop(VDSO_KEY), self._store(vdso))
        if deleted:
            text, names = system.read_kallsyms(), {name for name, _ in loaded}
            modules = kallsyms.module_tables(text, names, system.PAGE_SIZE)
            for table in filter(None, (kallsyms.core_table(text), *modules)):
                if id := deleted.get(_key_of(table)):
                    self._images.finish_copy(id, self._binary_store.add_table(table.text))
                    del deleted[_key_of(table)]
        for id in deleted.values():  # its bounds have changed since
            self._images.finish_copy(id, problem="its copy was deleted")


def _with_sizes(symbols: list[KernelSymbol]) -> list[KernelSymbol]:
    with SymbolDescriber() as describer:
        sizes = ((s, describer.size_of(s.name.encode(), s.start)) for s in symbols)
        return [symbol._replace(end=symbol.start + size) for symbol, size in sizes if size]
