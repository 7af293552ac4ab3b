"""Who is at the other end of a connection, and how much of the recorder they may have."""

import grp
import os
import pwd
import socket
import struct
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from perfmapd.errors import UsageError
from perfmapd.query.context import Viewer
from perfmapd.service.varlink import RefusedError

MAX_CONNECTIONS = 64  # for those who see everything, and as many again for all the rest
MAX_FOR_A_USER = 16
_CALL_SECONDS, _BURST_SECONDS = 0.02, 2.0
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_SO_PEERGROUPS = 59


def group_id(name: str | None) -> int | None:
    if name is None:
        return None
    with suppress(KeyError):
        return grp.getgrnam(name).gr_gid
    if name.isascii() and name.isdecimal():
        return int(name)
    raise UsageError(
        f"there is no group {name}, which is given as access_group.\n"
        f"Make it with `groupadd --system {name}`, or name another."
    )


class Peer(NamedTuple):
    """A client's credentials, as they were when it connected."""

    uid: int
    gid: int
    groups: tuple[int, ...]

    @classmethod
    def of(cls, connection: socket.socket) -> "Peer":
        found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        _, uid, gid = _CREDENTIALS.unpack(found)
        groups: tuple[int, ...] = ()
        try:
            listed = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)
            groups = tuple(memoryview(listed).cast("I"))
        except OSError:  # Python's getsockopt has room for only 256 groups
            with suppress(KeyError, OSError):
                groups = tuple(os.getgrouplist(pwd.getpwuid(uid).pw_name, gid))
        return cls(uid, gid, groups)

    def viewer(self, access_group: int | None) -> Viewer:
        if self.uid == 0 or access_group in (self.gid, *self.groups):
            return Viewer(None, sees_physical=True)
        # The recorder's own user can read the recording anyway.
        return Viewer(None if self.uid == os.geteuid() else (self.uid, self.gid))


class Quotas:
    """Shares out connections and time. Those who see everything are one user, None."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connections: Counter[int | None] = Counter()
        self._busy_until: dict[int, float] = {}

    def admit(self, uid: int | None) -> None:
        """Counts a new connection, or raises RefusedError."""
        with self._lock:
            own = self._connections[uid]
            others = self._connections.total() - self._connections[None]
            if uid is not None and own >= MAX_FOR_A_USER:
                whose = f"a user may have {MAX_FOR_A_USER}"
            elif (own if uid is None else others) >= MAX_CONNECTIONS:
                whose = f"there may be {MAX_CONNECTIONS}"
            else:
                self._connections[uid] += 1
                return
        raise RefusedError("connections", f"{whose} connections at once.\nClose some, or wait.")

    def release(self, uid: int | None) -> None:
        with self._lock:
            self._connections -= Counter([uid])
            now = time.monotonic()
            self._busy_until = {u: until for u, until in self._busy_until.items() if until > now}

    def spend(self, uid: int | None, seconds: float = _CALL_SECONDS) -> float:
        """Charges an ordinary user for time, and returns how long they must now wait."""
        if uid is None:
            return 0.0
        with self._lock:
            now = time.monotonic()
            until = self._busy_until[uid] = max(self._busy_until.get(uid, 0), now) + seconds
        return max(until - now - _BURST_SECONDS, 0)
