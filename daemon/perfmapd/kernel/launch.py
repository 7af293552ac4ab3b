"""Starts a command, and holds it before its first instruction."""

import errno
import os
import pwd
import shutil
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from perfmapd.errors import PerfmapdError


class LaunchError(PerfmapdError):
    """The command cannot be run. It has the exit status that a shell would give."""

    def __init__(self, name: str, code: int) -> None:
        self.exit_status = 127 if code == errno.ENOENT else 126
        cure = (
            "Check the name, your PATH, and a script's #! line."
            if code == errno.ENOENT
            else "Check that it is a program, and that the user may run it."
        )
        super().__init__(f"cannot run {name}: {os.strerror(code)}.\n{cure}")


def _find_user(name: str) -> pwd.struct_passwd:
    try:
        user = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, OverflowError):
        raise PerfmapdError(f"there is no user {name}.\n`getent passwd` lists them.") from None
    if os.geteuid() not in (0, user.pw_uid):
        raise PerfmapdError(f"only root can run a command as {name}.\nRun with sudo.")
    return user


def _original_environment() -> dict[bytes, bytes]:
    """Returns the caller's environment, without the LC_CTYPE that Python may have added."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return dict(os.environb)
    pairs = (entry.partition(b"=") for entry in entries)
    return {name: value for name, _, value in pairs if name in os.environb}


class Launch:
    """A command that has been forked, and waits for `release` before its exec.

    Make it before any thread. `mask` is the signal mask that the command gets.
    """

    def __init__(self, argv: Iterable[str], user_name: str | None, mask: Iterable[int]) -> None:
        self._argv = list(argv)
        self._status: int | None = None
        user = _find_user(user_name) if user_name else None
        if not shutil.which(self._argv[0], os.F_OK) and not os.path.isdir(self._argv[0]):
            raise LaunchError(self._argv[0], errno.ENOENT)
        wait, self._go = os.pipe()
        self._failure, fail = os.pipe()
        # With SIGCHLD ignored, the command's status would be thrown away.
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.pid = os.fork()
        if not self.pid:
            signal.signal(signal.SIGCHLD, on_child)
            self._be_child(wait, fail, user, mask)
        os.close(wait)
        os.close(fail)
        self.fd = os.pidfd_open(self.pid)  # readable once it has ended

    def _be_child(
        self, wait: int, fail: int, user: pwd.struct_passwd | None, mask: Iterable[int]
    ) -> NoReturn:
        try:
            os.close(self._go)
            environment = _original_environment()
            if os.read(wait, 1):
                if user and user.pw_uid != os.geteuid():
                    os.initgroups(user.pw_name, user.pw_gid)
                    os.setgid(user.pw_gid)
                    os.setuid(user.pw_uid)
                    name, home = os.fsencode(user.pw_name), os.fsencode(user.pw_dir)
                    environment |= {b"USER": name, b"LOGNAME": name, b"HOME": home}
                # Undo what Python did to these.
                if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                    signal.signal(signal.SIGINT, signal.SIG_DFL)
                signal.signal(signal.SIGPIPE, signal.SIG_DFL)
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                self._exec(environment)
        except OSError as error:
            os.write(fail, bytes([error.errno or errno.EINVAL]))
        finally:
            os._exit(127)

    def _exec(self, environment: dict[bytes, bytes]) -> None:
        try:
            os.execvpe(self._argv[0], self._argv, environment)
        except OSError as error:
            path = shutil.which(self._argv[0])
            if error.errno != errno.ENOEXEC or not path or b"\0" in Path(path).read_bytes()[:256]:
                raise
            # A script with no #! line, which shells and execvp give to sh.
            os.execve("/bin/sh", ["sh", path, *self._argv[1:]], environment)

    def release(self) -> None:
        """Lets the command run, and returns once its exec has succeeded."""
        with suppress(BrokenPipeError):
            os.write(self._go, b"!")
        failure = os.read(self._failure, 1)
        self.abandon()
        if failure:
            raise LaunchError(self._argv[0], failure[0])

    def abandon(self) -> None:
        """Has the command exit without running, unless it has been released."""
        if self._go >= 0:
            os.close(self._go)
            os.close(self._failure)
            self._go = -1

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            signal.pidfd_send_signal(self.fd, number)

    def shares_our_terminal_signals(self) -> bool:
        try:
            return os.getpgid(self.pid) == os.getpgrp()
        except ProcessLookupError:
            return True

    def wait(self) -> int:
        """Returns the exit code, or minus the number of the signal that ended it."""
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status
