"""Secures the code that is in no file: the vDSO, the kernel and its modules."""

import time

import structlog

from perfmapd.kernel import system
from perfmapd.model.mapping import FOREVER
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.store.binary_store import BinaryStore, OverQuotaError
from perfmapd.store.index import VDSO_KEY, kernel_key
from perfmapd.symbols import kallsyms

_STILL = FOREVER - 1

log = structlog.get_logger()


class KernelCode:
    def __init__(self, binary_store: BinaryStore, images: ImageBook, with_kernel: bool) -> None:
        self._binary_store, self._images, self._with_kernel = binary_store, images, with_kernel
        self._modules: dict[tuple[str, str], int | None] = {}  # each loaded one's image
        self._looked_ns = 0
        self._has_vdso = self._has_warned = False

    def refresh(self) -> None:
        """A module's names hold from when it is first seen until it is last seen."""
        now_ns = time.monotonic_ns()
        try:
            if not self._has_vdso and (vdso := system.read_vdso()):
                self._images.add(
                    VDSO_KEY, 0, _STILL, self._binary_store.add(0, len(vdso), lambda: [vdso])
                )
            self._has_vdso = True
            if self._with_kernel:
                self._refresh_tables(now_ns if self._looked_ns else 0)
        except (OSError, OverQuotaError) as error:
            if not self._has_warned:
                cause = error.strerror if isinstance(error, OSError) else error
                log.warning(f"some of the kernel's code has no names: {cause}")
            self._has_warned = True
            if isinstance(error, OSError):  # the disk may have room next time
                self._modules = {module: id for module, id in self._modules.items() if id}
                now_ns = now_ns if self._looked_ns else 0
        self._looked_ns = now_ns

    def _refresh_tables(self, since_ns: int) -> None:
        loaded = system.loaded_modules()
        for module in self._modules.keys() - loaded:
            if id := self._modules.pop(module):
                self._images.end(id, self._looked_ns)
        new = {name: (name, address) for name, address in loaded - self._modules.keys()}
        if since_ns and not new:
            return
        self._modules |= dict.fromkeys(new.values())
        text = system.read_kallsyms()
        if not since_ns:
            if core := kallsyms.core_table(text):
                self._add(core, since_ns)
            else:
                log.warning("kernel code will have no names: /proc/kallsyms hides its addresses")
        for table in kallsyms.module_tables(text, set(new), system.PAGE_SIZE) if new else ():
            self._modules[new[table.name]] = self._add(table, since_ns)

    def _add(self, table: kallsyms.Table, since_ns: int) -> int:
        key = kernel_key(table.name, table.start, table.end)
        return self._images.add(key, since_ns, _STILL, self._binary_store.add_table(table.text))
