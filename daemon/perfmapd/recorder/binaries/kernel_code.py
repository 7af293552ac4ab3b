"""Captures the code that is in no file: the vDSO, the kernel and its modules."""

import time
from contextlib import suppress

import structlog

from perfmapd.kernel import system
from perfmapd.model.mapping import FOREVER
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.store.binary_store import BinaryStore, OverQuotaError
from perfmapd.store.index import VDSO_KEY, kernel_key
from perfmapd.symbols import kallsyms

_STILL = FOREVER - 1

log = structlog.get_logger()


def _key_of(table: kallsyms.Table) -> str:
    return kernel_key(table.name, table.start, table.end)


class KernelCode:
    """Keeps the images of the vDSO, the kernel and its modules. For one thread at a time."""

    def __init__(self, binary_store: BinaryStore, images: ImageBook, with_kernel: bool) -> None:
        self._binary_store, self._images, self._with_kernel = binary_store, images, with_kernel
        self._modules: dict[tuple[str, str], int | None] = {}  # each loaded one's image
        self._core_ids: dict[str, int] = {}  # by key: the images of the vDSO and the kernel
        self._refreshed_ns = 0
        self._has_vdso = self._has_warned = False

    def capture_vdso(self) -> None:
        """Captures the vDSO, which the first stacks may need. `refresh` tells of any failure."""
        with suppress(OSError, OverQuotaError):
            self._add_vdso()

    def _add_vdso(self) -> None:
        if not self._has_vdso and (vdso := system.read_vdso()):
            self._core_ids[VDSO_KEY] = self._images.add(VDSO_KEY, 0, _STILL, self._store(vdso))
        self._has_vdso = True

    def refresh(self) -> None:
        """Captures what is new. A module's names hold for as long as it is seen loaded."""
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
                self._modules = {module: id for module, id in self._modules.items() if id}
                now_ns = now_ns if self._refreshed_ns else 0
        self._refreshed_ns = now_ns

    def _refresh_tables(self, since_ns: int) -> None:
        loaded = system.loaded_modules()
        for module in self._modules.keys() - loaded:
            if id := self._modules.pop(module):
                self._images.end(id, self._refreshed_ns)
        new = {name: (name, address) for name, address in loaded - self._modules.keys()}
        if since_ns and not new:
            return
        self._modules |= dict.fromkeys(new.values())
        text = system.read_kallsyms()
        if not since_ns:
            if core := kallsyms.core_table(text):
                self._core_ids[_key_of(core)] = self._add(core, since_ns)
            else:
                log.warning("kernel code will have no names: /proc/kallsyms hides its addresses")
        for table in kallsyms.module_tables(text, set(new), system.PAGE_SIZE) if new else ():
            self._modules[new[table.name]] = self._add(table, since_ns)

    def _add(self, table: kallsyms.Table, since_ns: int) -> int:
        copy = self._binary_store.add_table(table.text)
        return self._images.add(_key_of(table), since_ns, _STILL, copy)

    def _store(self, vdso: bytes) -> str:
        return self._binary_store.add(0, len(vdso), lambda: [vdso])

    def _restore_deleted(self) -> None:
        """Captures again what is still loaded, if its copy was deleted from the binary store."""
        ids = filter(None, (*self._core_ids.values(), *self._modules.values()))
        images = filter(None, map(self._images.get, ids))
        deleted = {i.key: i.id for i in images if i.file and not self._binary_store.has(i.file)}
        if VDSO_KEY in deleted and (vdso := system.read_vdso()):
            self._images.finish_copy(deleted.pop(VDSO_KEY), self._store(vdso))
        if deleted:
            text, names = system.read_kallsyms(), {name for name, _ in self._modules}
            modules = kallsyms.module_tables(text, names, system.PAGE_SIZE)
            for table in filter(None, (kallsyms.core_table(text), *modules)):
                if id := deleted.get(_key_of(table)):
                    self._images.finish_copy(id, self._binary_store.add_table(table.text))
                    del deleted[_key_of(table)]
        for id in deleted.values():  # its bounds have changed since
            self._images.finish_copy(id, problem="its copy was deleted")
