"""Queries a running perfmapd from Python."""

import json
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, time
from pathlib import Path
from time import time_ns
from typing import Any, Self, cast

from perfmapd import locations
from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.query.rows import (
    CRASHES,
    GROWTH,
    HISTORY,
    LEAKS,
    MAPS,
    OBJECTS,
    PAGES,
    PS,
    REPORT,
    RESOLVE,
    SAMPLES,
    SHARED,
    WAITS,
    ChangeRow,
    CrashRow,
    GrowthRow,
    HistoryRow,
    LeakRow,
    MappingRow,
    Method,
    ObjectRow,
    PageRow,
    ProcessRow,
    ReportRow,
    ResolutionRow,
    Row,
    SampleRow,
    SharedRow,
    StatusRow,
    WaitRow,
)
from perfmapd.times import date_of_clock, parse_time

_Message = dict[str, Any]  # of varlink: a call, a reply, or the parameters of either
_TIMES = ("at", "since", "until")


class Client:
    """A connection to a recorder's socket, for one thread.

    Rows are the dictionaries that `perfmapctl --json` prints, and times are its TIMEs. The filters
    are `pids`, `comm`, `cgroup`, `unit`, `container`, `event`, `since` and `until`. `samples` and
    `report` also take `frames`, the kinds of frame to keep. Every failure raises `Client.Error`.
    """

    Error = PerfmapdError

    def __init__(self, socket_path: str | os.PathLike[str] = locations.SOCKET) -> None:
        #: What the recorder had to add to the latest answer, such as that it is behind.
        self.notes: list[str] = []
        self._path = Path(socket_path)
        self._idle: socket.socket | None = self._connect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._idle:
            self._idle.close()
            self._idle = None

    def status(self) -> StatusRow:
        """Says whether it is recording, with what, and what was lost."""
        (reply,) = self._call("Status", {}, more=False)
        return cast(StatusRow, reply)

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
        replies = self._call("Watch", {"pids": list(pids)}, more=True)
        next(replies)
        return (row for reply in replies for row in reply["rows"])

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
        **filters: Any,
    ) -> list[ReportRow]:
        """Gives self and total shares, for each event."""
        view = {"by": by, "callers": callers, "callees": callees, "frames": _kinds(frames)}
        return list(self._rows(REPORT, filters | view | {"inline": inline or None}))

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
        given = {
            key: self._with_zone(value) if key in _TIMES and isinstance(value, str) else value
            for key, value in parameters.items()
            if value is not None
        }
        for reply in self._call(method, given, more=True):
            notes += reply["notes"]
            yield from reply["rows"]

    def _with_zone(self, text: str) -> str:
        """Rewrites a TIME so that it means the same to a recorder in another time zone.

        A time of day gets its date here, since daylight saving makes its offset depend on that.
        """
        when = parse_time(text)
        if isinstance(when, time) and not when.tzinfo:
            status = self.status()
            end_ns = max(status["tracked_wall_ns"], time_ns())  # the tracker may be behind
            when = date_of_clock(when, status["started_wall_ns"], end_ns)
        return when.isoformat() if isinstance(when, time | datetime) else text

    def _connect(self) -> socket.socket:
        try:
            return locations.connect(self._path)
        except PermissionError:
            raise PerfmapdError(
                f"cannot use {self._path}: permission denied.\n"
                "Its directory is private. Run as the user who started perfmapd, or with sudo."
            ) from None
        except OSError as error:
            raise PerfmapdError(
                f"no recorder answers at {self._path}: {error.strerror or error}.\n"
                "Start perfmapd, or read a finished recording with `perfmapctl --state-dir DIR`."
            ) from None

    def _call(self, method: str, parameters: dict[str, Any], more: bool) -> Iterator[_Message]:
        # A connection is busy until its last reply is read, and a stream may be abandoned.
        if self._idle and _is_closed(self._idle):  # the recorder does that to one that is idle
            self.close()
        connection, self._idle = self._idle or self._connect(), None
        call = {"method": f"io.perfmapd.{method}", "parameters": parameters, "more": more}
        try:
            for reply in self._exchange(connection, call):
                if not reply.get("continues") and self._idle is None:
                    self._idle = connection
                if "error" in reply:
                    raise _error_from(reply)
                yield reply["parameters"]
        finally:
            if self._idle is not connection:
                connection.close()

    def _exchange(self, connection: socket.socket, call: _Message) -> Iterator[_Message]:
        received = bytearray()
        try:
            with suppress(BrokenPipeError, ConnectionResetError):  # a refusal may be waiting
                connection.sendall(json.dumps(call).encode() + b"\0", socket.MSG_NOSIGNAL)
            while chunk := connection.recv(1 << 18):
                received += chunk
                if b"\0" in chunk:
                    *messages, received = received.split(b"\0")
                    for reply in map(json.loads, messages):
                        yield reply
                        if not reply.get("continues"):
                            return
        except (OSError, ValueError, AttributeError):
            pass
        raise PerfmapdError(
            f"the recorder at {self._path} went away before it had answered.\n"
            "If it has ended, read its recording with `perfmapctl --state-dir DIR`."
        )


def _kinds(frames: str | Iterable[str] | None) -> list[str] | None:
    return frames.split(",") if isinstance(frames, str) else list(frames or ()) or None


def _is_closed(connection: socket.socket) -> bool:
    try:
        return not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def _error_from(reply: _Message) -> PerfmapdError:
    details = reply.get("parameters") or {}
    message = details.get("message") or f"{reply['error']}: {json.dumps(details)}"
    is_usage = reply["error"].endswith((".BadRequest", ".InvalidParameter"))
    return UsageError(message) if is_usage else PerfmapdError(message)
