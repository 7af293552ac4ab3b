"""The socket's file, which appears only when recording has begun; or systemd's socket.

Anyone may connect. What they may see goes by their credentials.
"""

import os
import socket
import stat
from contextlib import suppress
from pathlib import Path

from perfmapd import locations
from perfmapd.errors import PerfmapdError

_CURE = "Name another path with --socket."


class Listener:
    """It changes the umask for a moment, so make it before any thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.socket = socket.socket(socket.AF_UNIX)
        self._draft = path.with_name(f".perfmapd-{os.urandom(4).hex()}")
        umask = os.umask(0)  # a chmod afterwards could be led along a link
        try:
            for folder in reversed(path.parents):
                if not folder.is_dir():
                    folder.mkdir(mode=0o755, exist_ok=True)
            self._clear_the_way()
            os.fchmod(self.socket.fileno(), 0o666)  # bind gives the file the socket's mode
            with locations.socket_address(self._draft) as address:
                self.socket.bind(address)
            self._inode = self._draft.stat().st_ino
        except OSError as error:
            raise PerfmapdError(f"cannot listen at {path}: {error.strerror}.\n{_CURE}") from None
        finally:
            os.umask(umask)
        self.socket.listen(128)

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
        try:
            os.link(self._draft, self.path)  # unlike rename, this never takes another's place
        except FileExistsError:
            raise self._in_use() from None
        self._draft.unlink()

    def close(self) -> None:
        for path in (self.path, self._draft):
            with suppress(OSError):
                if path.lstat().st_ino == self._inode:
                    path.unlink()


class Inherited:
    """It is systemd's, and goes on listening when we have gone."""

    def __init__(self, listening: socket.socket) -> None:
        self.socket, self.path = listening, Path(os.fsdecode(listening.getsockname()))

    def publish(self) -> None:
        pass

    def close(self) -> None:
        pass
