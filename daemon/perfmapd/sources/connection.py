"""Answers from a running recorder, through its socket."""

import json
import socket
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, time
from pathlib import Path
from time import time_ns
from typing import Any, cast

from perfmapd import locations
from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.query.rows import Method, Row
from perfmapd.query.rows.maps import ChangeRow
from perfmapd.query.rows.status import StatusRow
from perfmapd.times import date_of_clock, parse_time

_Message = dict[str, Any]  # of varlink: a call, a reply, or the parameters of either
_TIMES = ("at", "since", "until")


class SocketSource:
    """Calls a recorder's methods."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._notes: list[str] = []
        self._idle: socket.socket | None = self._connect()

    def status(self) -> StatusRow:
        (reply,) = self._call("Status", {}, more=False)
        return cast(StatusRow, reply)

    def rows(self, method: Method[Row], parameters: dict[str, Any]) -> Iterator[Row]:
        given = {
            key: self._with_zone(value) if key in _TIMES and isinstance(value, str) else value
            for key, value in parameters.items()
            if value is not None
        }
        for reply in self._call(method, given, more=True):
            self._notes += reply["notes"]
            yield from reply["rows"]

    def watch(self, pids: list[int]) -> Iterator[ChangeRow]:
        replies = self._call("Watch", {"pids": pids}, more=True)
        next(replies)  # which is empty, and says that watching has begun
        return (row for reply in replies for row in reply["rows"])

    def refresh(self) -> None:
        """Nothing to do: each answer is of the present."""

    def notes(self) -> list[str]:
        notes, self._notes = self._notes, []
        return notes

    def another(self) -> "SocketSource":
        return SocketSource(self._path)

    def close(self) -> None:
        if self._idle:
            self._idle.close()
            self._idle = None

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
