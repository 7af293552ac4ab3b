"""Follows which programs have the same executable memory, so that any one's names serve all."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from perfmapd.model.events import Mmap
from perfmapd.model.file_id import FileId
from perfmapd.model.inodes import may_have_twins
from perfmapd.model.mapping import SHARED, SYSV_PREFIX
from perfmapd.model.ranges import Ranges
from perfmapd.model.recent import Recent
from perfmapd.model.symbols.jit_symbols import NEAR_NS, Share
from perfmapd.store.jit_symbol_db import JitSymbolWriter

_MAX_VIEWS = 1 << 16  # of one program
_MAX_OBJECTS = 4096


class _Object:
    """Shared memory, for as long as some live program has had it.

    Once none has, a file with its numbers may hold other code.
    """

    def __init__(self, number: int, file: FileId, generation: int) -> None:
        self.number, self.file, self.generation = number, file, generation


class _View(NamedTuple):
    start: int
    end: int
    base: int  # the address at which the object's first byte would be
    since_ns: int
    shown: _Object


def _cut(view: _View, start: int, end: int) -> _View:
    return view._replace(start=start, end=end)


def _namespace_of(event: Mmap) -> object:
    """Returns what else tells the object from others that have its numbers."""
    backing = event.mapping.backing
    is_sysv = backing.path.startswith(SYSV_PREFIX)
    if not (is_sysv or may_have_twins(backing)):
        return None
    with suppress(OSError):
        return os.readlink(f"/proc/{event.pid}/task/{event.tid}/ns/{'ipc' if is_sysv else 'mnt'}")
    return event.pid


class SharedObjects:
    """Numbers the shared objects. Any user can map a public file, so each has their own numbers."""

    def __init__(self) -> None:
        self._known: Recent[object, _Object] = Recent(_MAX_OBJECTS)
        self._numbers = count(1)

    def shown_by(self, event: Mmap, owner: int, live: Iterable["SharedViews"]) -> _Object:
        """Returns a mapping's object. `live` are the views of every program that is running."""
        file = FileId.of(event.mapping.backing)
        known = self._known.get(key := (file, _namespace_of(event), owner))
        if not (known and _is_of(event, known) and any(known in views.objects for views in live)):
            known = _Object(next(self._numbers), file, event.generation)
        self._known.put(key, known)
        return known


def _is_of(event: Mmap, known: _Object) -> bool:
    """Tells whether a mapping may show an object. /proc gives no generation."""
    is_reborn = event.generation and known.generation and event.generation != known.generation
    return FileId.of(event.mapping.backing) == known.file and not is_reborn


class SharedViews:
    """One program's executable mappings of shared memory."""

    def __init__(
        self, writer: JitSymbolWriter, symbol_table: int, parent: "SharedViews | None"
    ) -> None:
        self._writer, self._symbol_table = writer, symbol_table
        self._views: Ranges[_View] = parent._views.copy() if parent else Ranges()
        self.objects: set[_Object] = set(parent.objects) if parent else set()  # that it has had
        self._count = 0
        # Most children exec at once, and a query finds their views among their parent's.
        self._is_stored = not self

    def __bool__(self) -> bool:
        return any(self._views)

    def holds(self, address: int) -> bool:
        return any(self._views.within(address, address + 1))

    def on_mmap(self, event: Mmap, object_of: Callable[[Mmap], _Object]) -> None:
        start, end, offset, perms, *_ = event.mapping
        old = list(self._views.within(start, end))
        is_shared = bool(perms & SHARED)
        same = [v for v in old if is_shared and v.base == start - offset and _is_of(event, v.shown)]
        covered = sum(min(view.end, end) - max(view.start, start) for view in same)
        if not (old or is_shared) or covered == end - start:
            return
        self.store()
        new = None
        if is_shared and self._count < _MAX_VIEWS:
            shown = same[0].shown if same else object_of(event)
            self.objects.add(shown)
            new = _View(start, end, start - offset, event.time_ns, shown)
        self._views.swap(start, end, new, _cut)
        if len(same) < len(old):
            # No unmap is told of, and what has come may have been named before it could run.
            self._writer.end_shares(self._symbol_table, start, end, event.time_ns - NEAR_NS)
            rests = (
                *self._views.within(old[0].start, start),
                *self._views.within(end, old[-1].end),
            )
            for view in rests:
                if view.end <= start or end <= view.start:
                    self._put(view)
        if new:
            self._put(new)

    def store(self) -> None:
        """Stores the views that were inherited, once the program has anything to tell others."""
        if not self._is_stored:
            self._is_stored = True
            for view in self._views:
                self._put(view)

    def _put(self, view: _View) -> None:
        start, end, base, since_ns, shown = view
        device, inode, _ = shown.file
        self._count += 1
        share = Share(
            self._symbol_table, shown.number, device, inode, start, end, start - base, since_ns
        )
        self._writer.add_share(share)
