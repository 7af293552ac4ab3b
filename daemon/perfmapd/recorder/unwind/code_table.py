"""Tells the drain's unwinder of the code that no ring shows, and numbers binaries for it."""

import json
import threading
from collections import OrderedDict
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from perfmapd.model.facts import ProcfsRequests
from perfmapd.model.file_id import FileId
from perfmapd.model.mapping import EXECUTE, VDSO, Mapping, is_anonymous
from perfmapd.model.symbols.jit_symbols import JitSymbol
from perfmapd.native.unwinder import (
    FIRST_BINARY,
    MAX_CODE,
    NO_FILE,
    UNSOUGHT,
    VDSO_INODE,
    Code,
    Unwinder,
)
from perfmapd.tracker.tracker import Tracker

_MAX_BINARIES = 20_000


class PendingImage(NamedTuple):
    """Stands for the image that a mapping will have, once its file has been captured."""

    key: str
    mapped_ns: int


# An image's id, the binary store's name for a file found in memory, or an image that is to come.
Origin = int | str | PendingImage


def _code_of(mapping: Mapping) -> Code:
    start, end, offset, _, backing, _, reported_ns = mapping
    if backing == VDSO and start >> 32:  # a 32-bit process has another than ours
        return start, end, 0, VDSO_INODE, 0, 0, UNSOUGHT, 0
    if is_anonymous(backing) or not backing.inode:
        return start, end, 0, 0, reported_ns, 0, NO_FILE, 0
    file = FileId.of(backing)
    return start, end, offset, file.inode, reported_ns, file.device, UNSOUGHT, file.path_crc


class CodeTable:
    """Feeds the unwinder's map of code. `update` is for the tracker's thread, the rest for any."""

    def __init__(self, unwinder: Unwinder) -> None:
        self.unwinder = unwinder
        self._lock = threading.Lock()
        self._numbers: OrderedDict[Origin, int] = OrderedDict()
        self._origins: dict[int, Origin] = {}
        self._unused = count(FIRST_BINARY)

    def update(self, tracker: Tracker, requests: ProcfsRequests, tracked_ns: int) -> None:
        """Gives the unwinder the mappings that came from /proc, and drops those of ended processes.

        Call it once the binary capture has been told of all the tracker's code.
        """
        for pid in {*requests.ended, *requests.snapshotted, *self.unwinder.take_unknown_pids()}:
            if not tracker.is_live(pid):
                self.unwinder.forget_code(pid, tracked_ns)
            elif (mappings := tracker.whole_map(pid)) is not None:
                code = [_code_of(mapping) for mapping in mappings if mapping.perms & EXECUTE]
                if len(code) < MAX_CODE:
                    self.unwinder.lay_code(pid, tracked_ns, code, is_whole=True)

    def add_images(self, pid: int, images: Iterable[JitSymbol]) -> None:
        """Gives it the ELF images that were found in a process's memory, or have gone from it."""
        for image in images:
            file, offset = json.loads(image.detail) if image.detail else (None, 0)
            binary = self.number(file) if file else NO_FILE
            code = (image.start, image.start + image.size, offset, 0, image.seen_ns, 0, binary, 0)
            self.unwinder.lay_code(pid, image.seen_ns, [code], is_whole=False)

    def withdraw(self, image_ids: set[int]) -> None:
        """Withdraws the rules of images whose files were written to while they were mapped."""
        with self._lock:
            for id in image_ids:
                self._origins.pop(self._numbers.pop(id, 0), None)
        self.unwinder.forget_rules()

    def number(self, origin: Origin) -> int:
        """Returns the number by which the unwinder asks for a binary's rules."""
        with self._lock:
            self._numbers[origin] = number = self._numbers.pop(origin, 0) or next(self._unused)
            self._origins[number] = origin
            if len(self._numbers) > _MAX_BINARIES:
                del self._origins[self._numbers.popitem(last=False)[1]]
            return number

    def origin(self, number: int) -> Origin | None:
        with self._lock:
            if (origin := self._origins.get(number)) is not None:
                self._numbers.move_to_end(origin)
            return origin
