"""Secures a file's debug files along with it, while its container is still there.

It has a thread of its own, since they may be large, and on a slow disk.
"""

import os
import queue
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import partial

from perfmapd.kernel.files.roots import Root
from perfmapd.model.mapping import undeleted
from perfmapd.store.binary_store import (
    DEBUG,
    SHARED_DEBUG,
    BinaryStore,
    ChangedError,
    OverQuotaError,
    binary_path,
    check_copy,
    is_debug_file_damaged,
    owner_of,
)
from perfmapd.symbols import debug_files
from perfmapd.symbols.debug_files import Wanted
from perfmapd.symbols.elf_headers import Headers

_MAX_BUILDS = 20_000
_MAX_WAITING = 256
_LIKELY = re.compile(rb"\.(so|debug|elf|bin)\b")


class DebugSearch:
    """Any thread may ask."""

    def __init__(self, binary_store: BinaryStore, folders: Iterable[os.PathLike[str]]) -> None:
        self.uncaptured = 0
        self.with_frames: set[str] = set()  # the files whose debug files have .debug_frame
        self.on_frames: Callable[[], None] = lambda: None  # for when there is one more
        self._binary_store, self._folders = binary_store, list(map(os.fsencode, folders))
        self._jobs: queue.Queue[Callable[[], None]] = queue.Queue(_MAX_WAITING)
        # By owner and build id: the files with section headers that have been secured.
        self._builds: OrderedDict[tuple[int, bytes], str] = OrderedDict()

    def start(self) -> None:
        threading.Thread(target=self._run, name="debug", daemon=True).start()

    def request(
        self, file: str, path: bytes, root: Root | None, leads: Iterable[bytes] = ()
    ) -> None:
        """Takes the root. For an image, `leads` are files that it may be of, or their folders/."""
        self._jobs.put(partial(self._capture, file, undeleted(path), root, leads))

    def wait(self, seconds: float) -> bool:
        self._jobs.put((done := threading.Event()).set)
        return done.wait(max(seconds, 0))

    def _run(self) -> None:
        while True:
            self._jobs.get()()

    def _capture(self, file: str, path: bytes, root: Root | None, leads: Iterable[bytes]) -> None:
        with root or nullcontext(), suppress(OSError, ValueError):
            with binary_path(self._binary_store.directory, file).open("rb") as own:
                headers = Headers.of_file(own.fileno())
                wanted = debug_files.debug_file(headers, path, self._folders)
                shared = debug_files.shared_file(headers, path, self._folders)
                if headers.build_id and headers.sections:
                    self._builds[owner_of(file), headers.build_id] = file
                    if len(self._builds) > _MAX_BUILDS:
                        self._builds.popitem(last=False)
                elif wanted and root:
                    wanted.paths.extend(_follow(leads, root))
            if wanted and (found := self._keep(file, DEBUG, wanted, root)):
                with binary_path(self._binary_store.directory, file, DEBUG).open("rb") as debug:
                    headers = Headers.of_file(debug.fileno())
                    shared = debug_files.shared_file(headers, found, self._folders)
            if shared:
                self._keep(file, SHARED_DEBUG, shared, root)
            self._note_frames(file)

    def _note_frames(self, file: str) -> None:
        with binary_path(self._binary_store.directory, file, DEBUG).open("rb") as debug:
            if file not in self.with_frames and Headers.of_file(debug.fileno()).has(
                b".debug_frame"
            ):
                self.with_frames.add(file)
                self.on_frames()

    def _keep(self, file: str, suffix: str, wanted: Wanted, root: Root | None) -> bytes | None:
        """Returns where it was found."""
        if binary_path(self._binary_store.directory, file, suffix).exists():
            return None
        for path, fd in self._candidates(file, wanted, root):
            try:
                if wanted.is_met_by(fd):
                    self._binary_store.add_beside(file, suffix, fd)
                    return path
            except (OverQuotaError, ChangedError, OSError):
                self.uncaptured += 1
                break
            finally:
                os.close(fd)
        return None

    def _candidates(
        self, file: str, wanted: Wanted, root: Root | None
    ) -> Iterator[tuple[bytes, int]]:
        # Everyone who maps the file will get these names, so no third user may supply them.
        owners = {owner_of(file), os.geteuid()}
        with Root() as own_root:
            for place in filter(None, (root, own_root)):
                for path in wanted.paths:
                    if (fd := place.open(path, owners)) is not None:
                        yield path, fd
        builds = (self._builds.get((uid, wanted.build_id or b""), file) for uid in owners)
        for build in set(builds) - {file}:
            for suffix in (DEBUG, ""):
                if (kept := binary_path(self._binary_store.directory, build, suffix)).exists():
                    fd = os.open(kept, os.O_RDONLY)
                    if self._is_damaged(build, suffix, fd):  # a new copy would pass for sound
                        os.close(fd)
                    else:
                        yield b"/", fd

    def _is_damaged(self, file: str, suffix: str, fd: int) -> bool:
        if suffix:
            return is_debug_file_damaged(self._binary_store.directory, file, suffix, fd)
        return check_copy(file, fd)()


def _follow(leads: Iterable[bytes], root: Root) -> Iterator[bytes]:
    for lead in leads:
        if lead.endswith(b"/"):
            yield from (lead + name for name in root.names_in(lead) if _LIKELY.search(name))
        else:
            yield lead
