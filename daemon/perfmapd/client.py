"""Queries a running perfmapd, or a recording, from Python."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any, Self

from perfmapd import locations
from perfmapd.errors import PerfmapdError
from perfmapd.query.rows import Method, Row
from perfmapd.query.rows.maps import (
    CRASHES,
    GROWTH,
    HISTORY,
    LEAKS,
    MAPS,
    RESOLVE,
    ChangeRow,
    CrashRow,
    GrowthRow,
    HistoryRow,
    LeakRow,
    MappingRow,
    ResolutionRow,
)
from perfmapd.query.rows.objects import OBJECTS, PAGES, SHARED, ObjectRow, PageRow, SharedRow
from perfmapd.query.rows.reports import ANNOTATE, PS, REPORT, AnnotationRow, ProcessRow, ReportRow
from perfmapd.query.rows.samples import SAMPLES, WAITS, SampleRow, WaitRow
from perfmapd.query.rows.status import StatusRow
from perfmapd.sources import Backend
from perfmapd.sources.connection import SocketSource


class Client:
    """A recorder's socket or, given a directory, a recording. It is for one thread.

    Rows are the dictionaries that `perfmapctl --json` prints, and times are its TIMEs. The filters
    are `pids`, `comm`, `cgroup`, `unit`, `container`, `event`, `since` and `until`. `samples` and
    `report` also take `frames`, the kinds of frame to keep. Every failure raises `Client.Error`.
    """

    Error = PerfmapdError

    def __init__(
        self,
        socket_path: str | os.PathLike[str] = locations.SOCKET,
        *,
        state_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        #: What there was to add to the latest answer, such as that the recorder is behind.
        self.notes: list[str] = []
        path = Path(socket_path if state_dir is None else state_dir)
        self._source = _open(path, state_dir is not None or os.path.isdir(path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._source.close()

    def status(self) -> StatusRow:
        """Says whether it is recording, with what, and what was lost."""
        with self._opened() as source:
            return source.status()

    def ps(self, **filters: Any) -> list[ProcessRow]:
        """Lists the processes seen, dead ones too."""
        return list(self._rows(PS, filters))

    def maps(self, pid: int, *, at: str | None = None) -> list[MappingRow]:
        """Gives /proc/PID/maps as it was at a time, or as it last was."""
        return list(self._rows(MAPS, {"pid": pid, "at": at}))

    def resolve(
        self,
        pid: int,
        addresses: Iterable[int | str],
        *,
        at: str | None = None,
        lines: bool = False,
    ) -> list[ResolutionRow]:
        """Says what each address meant at a time, or why it has no name."""
        in_hex = [hex(address) if isinstance(address, int) else address for address in addresses]
        parameters = {"pid": pid, "addresses": in_hex, "at": at, "lines": lines}
        return list(self._rows(RESOLVE, parameters))

    def history(
        self,
        pid: int,
        address: int | str | None = None,
        *,
        since: str | None = None,
        until: str | None = None,
    ) -> Iterator[HistoryRow]:
        """Streams every change to a process's address space, or to one address in it."""
        in_hex = hex(address) if isinstance(address, int) else address
        return self._rows(HISTORY, {"pid": pid, "address": in_hex, "since": since, "until": until})

    def leaks(
        self,
        pid: int,
        *,
        at: str | None = None,
        since: str | None = None,
        lines: bool = False,
        frames: str | Iterable[str] | None = None,
    ) -> list[LeakRow]:
        """Gives the memory that is still mapped, by the stack that mapped it, largest first."""
        view = {"lines": lines, "frames": _kinds(frames)}
        return list(self._rows(LEAKS, {"pid": pid, "at": at, "since": since, **view}))

    def growth(self, **filters: Any) -> list[GrowthRow]:
        """Ranks processes by how much they have grown, as `leaks` with no pid does."""
        return list(self._rows(GROWTH, filters))

    def crashes(self, *, lines: bool = False, **filters: Any) -> list[CrashRow]:
        """Explains each process that a fault, an abort or the OOM killer ended."""
        return list(self._rows(CRASHES, filters | {"lines": lines}))

    def watch(self, pids: Iterable[int] = ()) -> Iterator[ChangeRow]:
        """Streams changes from this call on, until the recording or all these pids have ended."""
        self._source.refresh()
        return self._source.watch(list(pids))

    def samples(
        self, *, lines: bool = False, frames: str | Iterable[str] | None = None, **filters: Any
    ) -> Iterator[SampleRow]:
        """Streams the samples with their stacks, in time order."""
        return self._rows(SAMPLES, filters | {"lines": lines, "frames": _kinds(frames)})

    def report(
        self,
        *,
        by: str = "function",
        callers: str | None = None,
        callees: str | None = None,
        frames: str | Iterable[str] | None = None,
        inline: bool = False,
        tree: bool = False,
        **filters: Any,
    ) -> list[ReportRow]:
        """Gives self and total shares, for each event."""
        view = {"by": by, "callers": callers, "callees": callees, "frames": _kinds(frames)}
        flags = {"inline": inline or None, "tree": tree or None}
        return list(self._rows(REPORT, filters | view | flags))

    def annotate(
        self, function: str, *, frames: str | Iterable[str] | None = None, **filters: Any
    ) -> list[AnnotationRow]:
        """Gives a function's source lines and instructions, with their samples."""
        view = {"function": function, "frames": _kinds(frames)}
        return list(self._rows(ANNOTATE, filters | view))

    def waits(
        self,
        *,
        top: int | None = None,
        lines: bool = False,
        frames: str | Iterable[str] | None = None,
        **filters: Any,
    ) -> list[WaitRow]:
        """Gives the longest waits, each with the thread that ended it."""
        view = {"top": top, "lines": lines, "frames": _kinds(frames)}
        return list(self._rows(WAITS, filters | view))

    def objects(self, **filters: Any) -> list[ObjectRow]:
        """Gives memory objects by their share of the data samples, as `report --by object`."""
        return list(self._rows(OBJECTS, filters))

    def shared(
        self, *, by: str = "page", top: int = 20, object_id: str | None = None, **filters: Any
    ) -> list[SharedRow]:
        """Lists the memory objects that several processes map or access."""
        return list(self._rows(SHARED, filters | {"by": by, "top": top, "object_id": object_id}))

    def pages(
        self, *, physical: int | str | None = None, object_id: str | None = None, **filters: Any
    ) -> Iterator[PageRow]:
        """Streams the sampled pages, with their physical addresses over time."""
        in_hex = hex(physical) if isinstance(physical, int) else physical
        return self._rows(PAGES, filters | {"physical": in_hex, "object_id": object_id})

    def _rows(self, method: Method[Row], parameters: dict[str, Any]) -> Iterator[Row]:
        self.notes = notes = []
        with self._opened() as source:
            yield from source.rows(method, parameters)
            notes += source.notes()

    def _opened(self) -> AbstractContextManager[Backend]:
        """Gives the source for one answer. A directory is reopened, since it may have grown."""
        if isinstance(self._source, SocketSource):
            return nullcontext(self._source)
        return closing(self._source.another())


def _kinds(frames: str | Iterable[str] | None) -> list[str] | None:
    return frames.split(",") if isinstance(frames, str) else list(frames or ()) or None


def _open(path: Path, is_directory: bool) -> Backend:
    if not is_directory:
        return SocketSource(path)
    from perfmapd.sources.directory import DirectorySource  # a live query need not load the store

    return DirectorySource(path, checks_calls=True)
