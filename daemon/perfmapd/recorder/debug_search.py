"""Secures a file's debug files along with it, while its container is still there."""

import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from perfmapd.kernel.roots import Root
from perfmapd.store.vault import (
    DEBUG,
    SHARED_DEBUG,
    ChangedError,
    OverQuotaError,
    VaultWriter,
    vault_path,
)
from perfmapd.symbols import debug_files
from perfmapd.symbols.debug_files import Wanted
from perfmapd.symbols.elf_headers import Headers

_MOST_BUILDS = 20_000


class DebugSearch:
    """Any thread may search."""

    def __init__(self, vault: VaultWriter, folders: Iterable[os.PathLike[str]]) -> None:
        self.unsecured = 0
        self._vault, self._folders = vault, list(map(os.fsencode, folders))
        # By owner and build id: the files with section headers that have been secured.
        self._builds: OrderedDict[tuple[int, bytes], str] = OrderedDict()

    def secure(self, file: str, path: bytes, root: Root | None, more: Iterable[bytes] = ()) -> None:
        """`more` are paths at which the file itself may be, if this is an image of it."""
        owner = int(file.partition("/")[0])
        kept = vault_path(self._vault.directory, file)
        with suppress(OSError, ValueError), kept.open("rb") as own:
            headers = Headers.of_file(own.fileno())
            if headers.build_id and headers.sections:
                self._builds[owner, headers.build_id] = file
                if len(self._builds) > _MOST_BUILDS:
                    self._builds.popitem(last=False)
            wanted = debug_files.debug_file(headers, path, self._folders)
            if wanted and not headers.sections:
                wanted.paths.extend(more)
            found = self._keep(file, DEBUG, wanted, root, not headers.sections)
            debug = vault_path(self._vault.directory, file, DEBUG)
            with (debug if found else kept).open("rb") as with_dwarf:
                headers = Headers.of_file(with_dwarf.fileno())
                wanted = debug_files.shared_file(headers, found or path, self._folders)
            self._keep(file, SHARED_DEBUG, wanted, root, False)

    def _keep(
        self, file: str, suffix: str, wanted: Wanted | None, root: Root | None, is_image: bool
    ) -> bytes | None:
        """Returns where it was found."""
        owner = int(file.partition("/")[0])
        if not wanted or vault_path(self._vault.directory, file, suffix).exists():
            return None
        for path, fd in self._candidates(wanted, owner, root, is_image):
            try:
                if wanted.is_met_by(fd):
                    self._vault.add_beside(file, suffix, fd)
                    return path
            except (OverQuotaError, ChangedError, OSError):
                self.unsecured += 1
                break
            finally:
                os.close(fd)
        return None

    def _candidates(
        self, wanted: Wanted, owner: int, root: Root | None, is_image: bool
    ) -> Iterator[tuple[bytes, int]]:
        # Everyone who maps the file will get these names, so no third user may supply them.
        owners = {owner, os.geteuid()}
        with Root() as own_root:
            for place in filter(None, (root, own_root)):
                for path in wanted.paths:
                    if (fd := place.open(path, owners)) is not None:
                        yield path, fd
        for uid in owners if is_image and wanted.build_id else ():
            if secured := self._builds.get((uid, wanted.build_id or b"")):
                for suffix in (DEBUG, ""):
                    with suppress(OSError):
                        yield (
                            b"/",
                            os.open(
                                vault_path(self._vault.directory, secured, suffix), os.O_RDONLY
                            ),
                        )
