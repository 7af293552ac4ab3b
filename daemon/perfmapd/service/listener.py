"""The socket's file, which appears only when recording has begun; or systemd's socket.

Anyone may connect. What they may see goes by their credentials.
"""

import os
import socket
import stat
import threading
from contextlib import suppress
from pathlib import Path

import structlog

from perfmapd import locations
from perfmapd.errors import PerfmapdError

log = structlog.get_logger()

_CURE = "Name another path with --socket."


class Listener:
    """A socket of the recorder's own. Binding changes the umask for a moment.

    It moves to `spare` if another recorder takes `path` before this one is published.
    """

    def __init__(self, path: Path, spare: Path | None = None) -> None:
        self.path, self._spare = path, spare
        self._lock, self._is_closed = threading.Lock(), False
        self._bind()

    def _bind(self) -> None:
        path, listening = self.path, socket.socket(socket.AF_UNIX)
        self._draft = path.with_name(f".perfmapd-{os.urandom(4).hex()}")
        umask = os.umask(0)  # a chmod afterwards could be led along a link
        try:
            for folder in reversed(path.parents):
                if not folder.is_dir():
                    folder.mkdir(mode=0o755, exist_ok=True)
            self._clear_the_way()
            os.fchmod(listening.fileno(), 0o666)  # bind gives the file the socket's mode
            with locations.socket_address(self._draft) as address:
                listening.bind(address)
            self._inode = self._draft.stat().st_ino
        except OSError as error:
            raise PerfmapdError(f"cannot listen at {path}: {error.strerror}.\n{_CURE}") from None
        finally:
            os.umask(umask)
        listening.listen(128)
        self.socket = listening

    def restore_if_deleted(self) -> None:
        """Listens afresh, on a new `socket`, if the file has gone and its folder has not."""
        with self._lock:
            if self._is_closed or os.path.lexists(self.path) or not self.path.parent.is_dir():
                return
            with suppress(PerfmapdError):  # another has taken the path
                deleted = self.socket
                self._bind()
                deleted.close()
                self.publish()

    def _clear_the_way(self) -> None:
        with suppress(FileNotFoundError):
            if not stat.S_ISSOCK(self.path.lstat().st_mode):
                raise PerfmapdError(f"{self.path} exists and is not a socket.\n{_CURE}")
            try:
                locations.connect(self.path).close()
            except ConnectionRefusedError:
                self.path.unlink()  # left by a recorder that was killed
            else:
                raise self._in_use()

    def _in_use(self) -> PerfmapdError:
        return PerfmapdError(
            f"another program is listening at {self.path}.\n"
            "Stop it, or name another path with --socket."
        )

    def publish(self) -> None:
        spare, self._spare = self._spare, None
        try:
            os.link(self._draft, self.path)  # unlike rename, this never takes another's place
        except FileExistsError:
            if not spare:
                raise self._in_use() from None
            log.info(f"another recorder has just taken {self.path}. The socket is {spare}")
            self._draft.unlink()
            self.socket.close()
            self.path = spare
            self._bind()
            self.publish()
        else:
            self._draft.unlink()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for path in (self.path, self._draft):
            with suppress(OSError):
                if path.lstat().st_ino == self._inode:
                    path.unlink()


class Inherited:
    """systemd's socket, which goes on listening when we have gone. Its file is systemd's care."""

    def __init__(self, listening: socket.socket) -> None:
        self.socket, self.path = listening, Path(os.fsdecode(listening.getsockname()))

    def publish(self) -> None:
        pass

    def restore_if_deleted(self) -> None:
        pass

    def close(self) -> None:
        pass
