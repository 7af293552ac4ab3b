"""Loads BPF programs, and holds the unmap probe. native/bpf/ has the sources and the loader."""

import json
import os
import re
import socket
import subprocess
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from perfmapd.errors import PerfmapdError
from perfmapd.kernel import system
from perfmapd.model.machine import Hook
from perfmapd.native import records, syscalls
from perfmapd.native.syscalls import Role

SYSTEM_PYTHON = "/usr/bin/python3"
_TIMEOUT_SECONDS = 60
_MAX_MESSAGE_BYTES = 1 << 16
_MAX_DESCRIPTORS = 253  # the kernel's SCM_MAX_FD
_SKIPS = re.compile(r"^recursion_misses:\s*(\d+)", re.MULTILINE)

Scope = Literal["all", "pids", "cgroup"]  # whom a program reports on
_STACK_OUTPUTS = ("small_stacks", "medium_stacks", "large_stacks")


class Outputs(Protocol):
    """Opens the events that BPF programs write to, as a Sampler does."""

    def open_probe_outputs(self, cgroup_fd: int | None, role: Role) -> dict[int, int]: ...

    def open_stack_outputs(self) -> list[dict[int, int]]: ...


class Refusal(NamedTuple):
    """A form of a program that could not be loaded."""

    form: str
    cause: str
    log: str  # the end of the verifier's


class ProbeError(PerfmapdError):
    """Says in a phrase why there is no probe, and what would bring it."""

    def __init__(self, cause: str, cure: str = "", refusals: Sequence[Refusal] = ()) -> None:
        super().__init__(f"{cause}. {cure}" if cure else cause)
        self.cause, self.cure, self.refusals = cause, cure, refusals


class BpfProgram(NamedTuple):
    """A loaded BPF program, which stays attached for as long as its descriptors are open."""

    form: str
    fds: dict[str, int]  # by the name of a map or a function, as its spec.py lists them
    refusals: Sequence[Refusal]  # of the forms that were tried first

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.popitem()[1])


def _fill(table: int, by_cpu: dict[int, int]) -> None:
    for cpu, fd in by_cpu.items():
        syscalls.bpf_set(table, cpu, fd)


def _stack_takers(fds: dict[str, int]) -> list[str]:
    """Lists a program's hooks that take stacks, each of which has a table for its reader."""
    return [name.removesuffix("_reader") for name in fds if name.endswith("_reader")]


class Probe:
    """The unmap probe, which reports the changes to maps that perf_event does not."""

    def __init__(self, program: BpfProgram) -> None:
        self._program = program
        self.hook = Hook.SYSCALLS if program.form == "syscalls" else Hook.LOCK
        self.refusals = program.refusals
        # To run at each sample. When pids are followed, it lets through only the samples of those.
        self.sample_program_fd = program.fds["sampled"]
        self._reader: BpfProgram | None = None

    @property
    def description(self) -> str:
        if self.hook is Hook.LOCK:
            means = "tracepoints" if self._program.form == "lock" else self._program.form
            return f"the probe reports each change under the mmap lock, by {means}"
        refused = " and ".join(refusal.form for refusal in self.refusals)
        why = (
            f"its {refused} hooks were refused"
            if refused
            else "it can hook the mmap lock only from Linux 5.15"
        )
        return (
            f"the probe reports at each system call's exit, since {why}. "
            "Where threads race for an address, the map is marked inexact"
        )

    @property
    def has_wakeup_event(self) -> bool:
        """Whether it can wake an idle drain. Only the lock's hook hears of every change."""
        return self.hook is Hook.LOCK

    def pass_samples_to(self, reader: BpfProgram, waits: BpfProgram | None) -> None:
        """Has a program read a runtime's frames for each stack. Call it before `send_to`."""
        fds = self._program.fds | (waits.fds if waits else {})
        syscalls.bpf_set(reader.fds["for_samples"], 0, 1)
        syscalls.bpf_set(fds["reader"], 0, reader.fds["begin"])
        for hook in _stack_takers(fds):
            syscalls.bpf_set(fds[f"{hook}_reader"], 0, reader.fds[f"{hook}:begin"])
        self._reader = reader

    def take_no_map_stacks(self) -> None:
        os.close(self._program.fds.pop("hook:changing"))

    def send_to(self, outputs: Outputs, cgroup_fd: int | None) -> None:
        """Points the probe's outputs at the rings."""
        fds = self._program.fds
        if cgroup_fd is not None:
            syscalls.bpf_set(fds["cgroup"], 0, cgroup_fd)
        tables = [(fds["reports"], cgroup_fd, Role.PROBE)]
        if self.has_wakeup_event:
            tables.append((fds["wakeups"], cgroup_fd, Role.WAKEUP))
        if self.has_wakeup_event and cgroup_fd is not None:  # a move may be made from anywhere
            tables.append((fds["cgroup_migrations"], None, Role.WAKEUP))
        if self._reader:
            tables.append((self._reader.fds["messages"], None, Role.MESSAGES))
        for table, within_fd, role in tables:
            _fill(table, outputs.open_probe_outputs(within_fd, role))
        if stack_outputs := outputs.open_stack_outputs():
            *sized, messages = stack_outputs
            for name, by_cpu in zip(_STACK_OUTPUTS, sized, strict=True):
                _fill(fds[name], by_cpu)
            reader_fds = self._reader.fds if self._reader else {}
            for name, table in reader_fds.items():
                if name.endswith(":messages"):
                    _fill(table, messages)

    def follow(self, pid: int, from_exec: bool = False) -> None:
        """Takes in a process and its future descendants. `from_exec` holds back its samples."""
        state = records.TARGET_AWAITS_EXEC if from_exec else records.TARGET_SAMPLED
        syscalls.bpf_set(self._program.fds["target_hints"], pid % records.TARGET_HINTS, 1)
        syscalls.bpf_set(self._program.fds["targets"], pid, state)

    def missed(self) -> int:
        """Counts how many processes and calls found the probe's tables full."""
        return syscalls.bpf_get(self._program.fds["missed"], 0)

    def dropped_samples(self) -> int:
        """Counts the samples that the kernel dropped since it could not run the probe for them."""
        return syscalls.bpf_get(self._program.fds["dropped"], 0)

    def stackless_calls(self) -> int:
        """Counts the calls that got no stack: they were over a budget, or their ring was full."""
        return syscalls.bpf_sum(self._program.fds["stackless"], 0)

    @property
    def may_be_skipped(self) -> bool:
        return self._program.form == "fentry"

    def skips(self) -> int:
        """Counts the calls that passed an fentry program while another was preempted in it."""
        takers = _stack_takers(self._program.fds)
        hooked = (name.removeprefix("hook:") for name in self._program.fds if "hook:" in name)
        facts = (
            Path(f"/proc/self/fdinfo/{self._program.fds[name]}").read_text()
            for name in hooked
            if name not in takers  # which lose no change
        )
        return sum(int(count) for text in facts for count in _SKIPS.findall(text))

    def close(self) -> None:
        self._program.close()


class BpfLoader:
    """Compiles and attaches BPF programs in a child, since that is the slowest part of starting.

    A program that chooses among processes is named with its scope, as in `unmaps:pids`.
    """

    def __init__(self, names: Sequence[str], cache: Path | None = None) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._left = len(names)
        self._problem = ProbeError("it needs root, or CAP_BPF and CAP_PERFMON")
        if not all(map(system.has_capability, (system.CAP_BPF, system.CAP_PERFMON))):
            return
        try:
            self._start(names, str(cache or ""))
        except FileNotFoundError:
            self._problem = ProbeError(
                f"there is no {SYSTEM_PYTHON} for bcc",
                "Run `apt install python3-bpfcc`, or `dnf install python3-bcc`",
            )
        except OSError as error:
            self._problem = ProbeError(
                f"bcc could not be started ({error.strerror})", "See `ulimit -a`"
            )

    def _start(self, names: Sequence[str], cache: str) -> None:
        loader = str(files("perfmapd._bpf") / "load.py")
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._child = subprocess.Popen(
                [SYSTEM_PYTHON, "-IB", loader, str(theirs.fileno()), cache, *names],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",  # the compiler looks for headers here
                start_new_session=True,
            )

    def next_program(self) -> BpfProgram:
        """Waits for the next program, in the order of their names. Raises ProbeError."""
        if not self._child:
            raise self._problem
        self._channel.settimeout(_TIMEOUT_SECONDS)
        self._left -= 1
        try:
            return self._receive()
        finally:
            if not self._left:
                self.cancel()

    def _receive(self) -> BpfProgram:
        try:
            data, fds, flags, _ = socket.recv_fds(
                self._channel, _MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS
            )
        except TimeoutError:
            raise ProbeError(f"bcc did not finish in {_TIMEOUT_SECONDS} s") from None
        if not data:
            raise ProbeError("bcc crashed", "Reinstall the distribution's bcc")
        if flags & socket.MSG_CTRUNC:
            for fd in fds:
                os.close(fd)
            raise ProbeError("there are too few file descriptors", "Raise `ulimit -n`")
        for fd in fds:
            os.set_inheritable(fd, False)
        message = json.loads(data)
        refusals = [Refusal(*refusal) for refusal in message["refusals"]]
        if "cause" in message:
            raise ProbeError(message["cause"], message["cure"], refusals)
        return BpfProgram(message["form"], dict(zip(message["names"], fds, strict=True)), refusals)

    def cancel(self) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()
            self._channel.close()
            self._child = None


class ProbeLoader(BpfLoader):
    """Loads the unmap probe in the background, and after it what builds on it.

    That is the program that follows waits, if it is wanted, and then any readers of frames.
    """

    def __init__(
        self,
        scope: Scope,
        cache: Path | None = None,
        readers: Sequence[str] = (),
        with_waits: bool = False,
    ) -> None:
        waits = [f"waits:{scope}"] if with_waits else []
        super().__init__([f"unmaps:{scope}", *waits, *readers], cache)

    def result(self) -> Probe:
        """Waits for the probe. Without it no reader can run, so a failure ends the loading."""
        try:
            return Probe(self.next_program())
        except ProbeError as error:
            self._problem = error
            self.cancel()
            raise
