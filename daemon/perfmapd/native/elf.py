"""ELF symbol tables, and the way to become fit to read a stranger's."""

from perfmapd.native._c import checked, ffi, lib, owned


class ElfSymbols:
    """Raises ValueError unless the file is an ELF executable or library."""

    def __init__(self, fd: int) -> None:
        elf = lib.pm_elf_open(fd)
        if elf == ffi.NULL:
            raise ValueError("not an ELF executable or library")
        self._elf = owned(elf, lib.pm_elf_free)

    def __len__(self) -> int:
        return int(lib.pm_elf_symbol_count(self._elf))

    def name(self, offset: int) -> str | None:
        name = lib.pm_elf_name(self._elf, offset)
        return None if name == ffi.NULL else str(ffi.string(name), "utf-8", "backslashreplace")


def drop_privileges(uid: int, gid: int) -> None:
    checked(lib.pm_drop_privileges(uid, gid))
