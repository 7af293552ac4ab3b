"""The unmap probe, as the recorder holds it. native/bpf/ has its source and its loader."""

import os
import socket
import subprocess
from collections.abc import Callable
from importlib.resources import files

from perfmapd.errors import PerfmapdError
from perfmapd.kernel import system
from perfmapd.model.machine import Hook
from perfmapd.native import syscalls
from perfmapd.native.syscalls import Role

SYSTEM_PYTHON = "/usr/bin/python3"
_TIMEOUT_SECONDS = 60
_IS_SAMPLED, _AWAITS_EXEC = 1, 2  # the states of a target, in native/bpf/unmaps.c

OutputOpener = Callable[[int | None, Role], dict[int, int]]


class ProbeError(PerfmapdError):
    """Says in a phrase why there is no probe, and what would bring it."""

    def __init__(self, cause: str, cure: str = "") -> None:
        super().__init__(f"{cause}. {cure}" if cure else cause)
        self.cause, self.cure = cause, cure


class Probe:
    """Attached for as long as its descriptors are open."""

    def __init__(self, hook: Hook, fds: list[int], follows_pids: bool) -> None:
        self.hook, self._fds = hook, fds
        # A BPF program that lets through only the samples of the processes that are followed.
        self.filter_fd = fds[5] if follows_pids else None
        self._reports, self._wakeup_events, self._cgroup_migrations, self._targets, self._missed = (
            fds[:5]
        )

    @property
    def description(self) -> str:
        if self.hook is Hook.LOCK:
            return "the probe reports each change under the mmap lock"
        return (
            "the probe reports at each system call's exit, since it cannot hook the mmap lock "
            "before Linux 5.15. Where threads race for an address, the map is marked inexact"
        )

    @property
    def has_wakeup_event(self) -> bool:
        """Only the lock's hook hears of every change."""
        return self.hook is Hook.LOCK

    def send_to(self, open_outputs: OutputOpener, cgroup_fd: int | None) -> None:
        tables = [(self._reports, cgroup_fd, Role.PROBE)]
        if self.has_wakeup_event:
            tables.append((self._wakeup_events, cgroup_fd, Role.WAKEUP))
        if self.has_wakeup_event and cgroup_fd is not None:  # a move may be made from anywhere
            tables.append((self._cgroup_migrations, None, Role.WAKEUP))
        for table, within_fd, role in tables:
            for cpu, fd in open_outputs(within_fd, role).items():
                syscalls.bpf_set(table, cpu, fd)

    def follow(self, pid: int, from_exec: bool = False) -> None:
        """Takes in a process and its future descendants. `from_exec` holds back its samples."""
        syscalls.bpf_set(self._targets, pid, _AWAITS_EXEC if from_exec else _IS_SAMPLED)

    def missed(self) -> int:
        """How many processes and calls found the probe's tables full."""
        return syscalls.bpf_get(self._missed, 0)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())


class ProbeLoader:
    """Compiles in the background, since that is the slowest part of starting."""

    def __init__(self, follows_pids: bool) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._follows_pids = follows_pids
        self._problem = ProbeError("it needs root, or CAP_BPF and CAP_PERFMON")
        if not all(map(system.has_capability, (system.CAP_BPF, system.CAP_PERFMON))):
            return
        try:
            self._start("pids" if follows_pids else "all")
        except FileNotFoundError:
            self._problem = ProbeError(
                f"there is no {SYSTEM_PYTHON} for bcc", "`apt install python3-bpfcc`"
            )
        except OSError as error:
            self._problem = ProbeError(
                f"bcc could not be started ({error.strerror})", "See `ulimit -a`"
            )

    def _start(self, mode: str) -> None:
        loader = str(files("perfmapd._bpf") / "load.py")
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._child = subprocess.Popen(
                [SYSTEM_PYTHON, "-IB", loader, str(theirs.fileno()), mode],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",  # the compiler looks for headers here
                start_new_session=True,
            )

    def result(self) -> Probe:
        if not self._child:
            raise self._problem
        self._channel.settimeout(_TIMEOUT_SECONDS)
        try:
            message, fds, flags, _ = socket.recv_fds(self._channel, 4096, 16)
        except TimeoutError:
            raise ProbeError(f"bcc did not finish in {_TIMEOUT_SECONDS} s") from None
        finally:
            self.cancel()
        for fd in fds:
            os.set_inheritable(fd, False)
        if message not in map(str.encode, Hook):
            if not message:
                raise ProbeError("bcc crashed", "Reinstall python3-bpfcc")
            cause, _, cure = message.decode(errors="replace").partition("\0")
            raise ProbeError(cause, cure)
        if flags & socket.MSG_CTRUNC:
            raise ProbeError("there are too few file descriptors", "Raise `ulimit -n`")
        return Probe(Hook(message.decode()), fds, self._follows_pids)

    def cancel(self) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()
            self._channel.close()
            self._child = None
