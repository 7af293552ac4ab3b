"""Where recordings and sockets are, when nobody says."""

import os
import pwd
import re
import shlex
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from perfmapd.errors import PerfmapdError

STATE_DIR = Path("/var/lib/perfmapd")
SOCKET = Path("/run/perfmapd/perfmapd.sock")
SOCKET_NAME = SOCKET.name  # in a state directory, when a run keeps its socket there
_LONGEST_ADDRESS = 107
_RUN_NAME = re.compile(r"\d{8}T\d{6}\.\d{6}Z")


def _is_ours(path: Path) -> bool:
    """Tells whether we own the path, or its nearest ancestor if it is yet to be made."""
    for candidate in (path, *path.parents):
        with suppress(FileNotFoundError):
            is_owned = candidate.stat().st_uid == os.geteuid()
            return is_owned and os.access(candidate, os.W_OK | os.X_OK, effective_ids=True)
    return False


def _own_folder(variable: str, in_home: str, name: str) -> Path | None:
    """Finds one of XDG's folders. Under sudo HOME may be another's, and a service may have none."""
    homes = [os.environ.get("HOME", "")]
    with suppress(KeyError):
        homes.append(pwd.getpwuid(os.geteuid()).pw_dir)
    for base in (os.environ.get(variable, ""), *(f"{home}/{in_home}" for home in homes if home)):
        with suppress(OSError):
            if base.startswith("/") and _is_ours(folder := Path(base, name)):
                return folder
    return None


def cache_folder() -> Path | None:
    """Returns the folder for what can be made again, if this user has one."""
    return _own_folder("XDG_CACHE_HOME", ".cache", "perfmapd")


def cursors_folder() -> Path:
    """Returns the folder in which `push` keeps its place for each backend and recording."""
    if own := _own_folder("XDG_STATE_HOME", ".local/state", "perfmapd/push"):
        return own
    raise PerfmapdError("there is no directory of your own for the cursor.\nGive --cursor a file.")


def runs_folder() -> Path:
    """Returns the folder that holds this user's recordings of commands and processes."""
    if own := _own_folder("XDG_STATE_HOME", ".local/state", "perfmapd/runs"):
        return own
    folder = Path(f"/var/tmp/perfmapd-{os.geteuid()}")
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        if not folder.is_symlink() and _is_ours(folder):
            return folder
    raise PerfmapdError(
        "there is no directory of your own to record in.\nName one with --state-dir."
    )


def new_run() -> Path:
    """Makes a directory for a run, with a name that sorts by time."""
    return runs_folder() / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z"


def runs() -> list[Path]:
    """Lists this user's runs, oldest first."""
    try:
        return sorted(path for path in runs_folder().iterdir() if path.is_dir())
    except (OSError, PerfmapdError):
        return []


def latest_run() -> Path | None:
    return max(runs(), default=None)


def is_run(directory: Path) -> bool:
    """Tells whether a directory is named as `new_run` names one."""
    return bool(_RUN_NAME.fullmatch(directory.name))


def other_runs(directory: Path) -> list[Path]:
    """Lists the runs beside one, newest first, or none if the directory is not a run's."""
    found = runs() if is_run(directory) else []
    return [run for run in reversed(found) if run != directory] if directory in found else []


def reading_command(directory: Path) -> str:
    return f"perfmapctl --state-dir {shlex.quote(str(directory))} report"


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """Gives a name for the path that fits in a sockaddr_un."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def connect(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with socket_address(path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def is_served(path: Path) -> bool:
    try:
        connect(path).close()
    except OSError:
        return False
    return True
