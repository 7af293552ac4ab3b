"""Runs the installed commands as a user would."""

import hashlib
import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "tests/programs"
BIN = Path(sys.executable).parent
READERS = BIN.parent / "readers/node_modules"
PAGE = os.sysconf("SC_PAGESIZE")
NOBODY = 65534
SLOWNESS = int(os.environ.get("PERFMAPD_SLOWNESS", 1))  # of an emulated guest
# For tests that are not about unmaps, and need not wait for the probe to compile.
NO_PROBE = ("--unmap-source", "procfs")


def patched(*lines):
    """Returns a perfmapd that first runs these lines, with the names of patches.py."""
    prelude = f"import sys; sys.path.append('{ROOT}/tests'); from patches import *"
    main = "from perfmapd.cli.record import main; main()"
    return sys.executable, "-c", "\n".join([prelude, *lines, main])


# Five segments a second.
SHORTEN_SEGMENTS = "replace('recorder.indexer.SEGMENT_NS', 200_000_000)"
QUICK_STALLS = (
    "replace('workers.heartbeat.STALL_NS', 1_000_000_000); "
    "replace('workers.supervisor._IDLE_SECONDS', 0.2)"
)
SHORT_SEGMENTS = patched(SHORTEN_SEGMENTS)
# A segment can end only when the tracker has news. Here it has some ten times a second.
PUNCTUAL_SEGMENTS = patched(
    SHORTEN_SEGMENTS,
    "replace('recorder.recorder.Recorder._wait_ms', lambda _: 100)",
    "wrap('recorder.recorder.Recorder._wait', lambda wait, it: (wait(it), it._drain.flush())[0])",
)


def require(condition, reason):
    if not condition:
        pytest.skip(reason)


def require_root():
    require(os.geteuid() == 0, "needs root")


def require_program(name):
    require(shutil.which(name), f"needs {name}")


def prepare_runtime(case, folder):
    """Prepares a case of programs/runtimes/run in a folder, or skips if its runtime is missing."""
    prepared = run(PROGRAMS / "runtimes/run", "prepare", case, cwd=folder)
    require(prepared.returncode != 77, prepared.stdout)
    assert prepared.returncode == 0, prepared.stderr


@contextmanager
def spare_huge_pages(count):
    pool = Path("/proc/sys/vm/nr_hugepages")
    before = int(pool.read_text())
    try:
        pool.write_text(str(before + count))
        require(int(pool.read_text()) == before + count, "needs huge pages")
        yield
    finally:
        pool.write_text(str(before))


def run(*command, **options):
    options = {"capture_output": True, "text": True, "timeout": 120} | options
    return subprocess.run(list(map(str, command)), check=False, **options)


def output(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def in_own_pid_namespace(script, folder, **options):
    require_root()
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    unshare = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
    return output(*unshare, "sh", "-ec", script, cwd=folder, env=environment, **options)


def perfmapd(*arguments, **options):
    return run(BIN / "perfmapd", *arguments, **options)


def perfmapctl(*arguments, **options):
    return run(BIN / "perfmapctl", *arguments, **options)


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


def ask_directory(state, *question):
    return rows_of(output(BIN / "perfmapctl", "--state-dir", state, *question, "--json"))


def assert_refused(done, status, *phrases):
    """Checks for the status, and for a message with a cause and a cure."""
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    assert len(done.stderr.splitlines()) >= 2
    for phrase in phrases:
        assert phrase in done.stderr


def avoidable_losses(status):
    """Counts the losses that a recorder could have avoided.

    Some kernels drop a sample now and then, and throttle a counter whose period is small.
    """
    lost = status["lost_by_cause"]
    return status["lost"] - lost["dropped"] - lost["throttled"] * (status["event"] == "cycles")


def avoidable_notes(client):
    """Lists the notes that a recorder could have avoided.

    A pause of a virtual machine is [unsampled] time, whatever the recorder does.
    """
    return [note for note in client.notes if "is [unsampled]" not in note]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds * SLOWNESS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def now():
    return f"mono:{time.monotonic_ns()}"


def disk_usage(folder):
    """Counts a folder's bytes, though files come and go meanwhile."""
    return int(run("du", "--summarize", "--block-size=1", folder).stdout.split()[0])


@contextmanager
def own_cgroup(name):
    """Makes a cgroup, and afterwards kills and removes all that is in it."""
    require_root()
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [Path(fields[1]) for fields in mounts if fields[2] == "cgroup2"]
    require(roots and os.access(roots[0], os.W_OK), "needs cgroup v2")
    (path := roots[0] / name).mkdir()
    try:
        yield path
    finally:
        for folder, _, _ in os.walk(path, topdown=False):
            for pid in Path(folder, "cgroup.procs").read_text().split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            wait_until(lambda at=folder: "populated 0" in Path(at, "cgroup.events").read_text())
            os.rmdir(folder)


def inside(cgroup, *command):
    return "sh", "-c", f'echo $$ >{cgroup}/cgroup.procs; exec "$@"', "-", *command


def as_user(uid, *command, groups=()):
    membership = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return "setpriv", f"--reuid={uid}", f"--regid={uid}", membership, *command


def plugin(build, name):
    """Builds a library with one function of that name, and no frame pointers."""
    return build("plugin.c", "-shared", "-fPIC", "-fomit-frame-pointer", f"-DNAME={name}")


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Mailbox:
    """A datagram socket, as systemd has for notifications and for the journal."""

    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(re.sub("^@", "\0", str(address)))
        self.socket.settimeout(30)

    def until(self, start, containing=""):
        """Returns the messages before the one that is wanted, which becomes `last`."""
        earlier = []
        while True:
            self.last = self.socket.recv(1 << 16).decode(errors="replace")
            if self.last.startswith(start) and containing in self.last:
                return earlier
            earlier.append(self.last)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Run:
    """One perfmapd. Questions go to its socket while it lives, and then to its directory."""

    def __init__(self, folder, arguments, prefix=(BIN / "perfmapd",), state=None, **options):
        folder.mkdir(exist_ok=True)
        self.state, self.socket = state or folder / "state", folder / "socket"
        self._log = folder / "log"
        command = [*prefix, "--state-dir", self.state, "--socket", self.socket, *arguments]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(list(map(str, command)), stderr=log, **options)

    @property
    def log(self):
        return self._log.read_text()

    def begun(self):
        wait_until(lambda: self.socket.exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self

    def wait(self, status=0):
        assert self.process.wait(90 * SLOWNESS) == status, self.log
        assert "Traceback" not in self.log
        return self

    def stop(self, status=0):
        self.process.send_signal(signal.SIGTERM)
        return self.wait(status)

    def pause(self):
        """Returns once every thread has stopped. The drain runs on until the signal is taken."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        """Kills the recorder, and returns the time of that."""
        killed_ns = time.monotonic_ns()
        self.process.kill()
        self.process.wait()
        return killed_ns

    def where(self):
        is_live = self.process.poll() is None
        return ("--socket", self.socket) if is_live else ("--state-dir", self.state)

    def offline(self, *question):
        return BIN / "perfmapctl", "--state-dir", self.state, *question, "--json"

    def ask(self, *question):
        return rows_of(output(BIN / "perfmapctl", *self.where(), *question, "--json"))

    def export(self, format, path, *more):
        output(BIN / "perfmapctl", *self.where(), "export", "--format", format, "-o", path, *more)
        return path

    def status(self):
        return self.ask("status")[0]

    def has_copy_of(self, file):
        return any(self.state.glob(f"*/*/{hashlib.sha256(file.read_bytes()).hexdigest()}"))

    def stored_names(self):
        """Lists the JIT symbols' names that are on disk."""
        (path,) = self.state.glob("listings/*.db")
        with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
            rows = db.execute("SELECT name FROM announcements")
            return [name.decode(errors="replace") for (name,) in rows]

    def shares(self, *filters):
        """Gives each function's self share of the time that was sampled.

        A pause of a virtual machine adds any amount of [unsampled] time.
        """
        shares = {}
        for row in self.ask("report", *filters):
            if row["path"] != "[unsampled]":
                share = row["self_share"] / (1 - row["unsampled_share"])
                shares[row["symbol"]] = shares.get(row["symbol"], 0) + share
        return shares


def remove_perf_maps(recorder):
    for process in recorder.ask("ps"):
        for name in ("perf-{pid}.map", "jit-{pid}.dump"):
            Path("/tmp", name.format(**process)).unlink(missing_ok=True)


class Puppet:
    """Drives programs/puppet.c, directly or as a recorder's command."""

    def __init__(self, process):
        self.process = process
        self.pid = self.do("pid")

    def do(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())

    def quit(self):
        self.process.stdin.close()


PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


OBEY = (sys.executable, "-S", PROGRAMS / "jit/plays.py", "obey")


class Runtime(Puppet):
    """Evaluates Python among the names of programs/jit/plays.py."""

    def __init__(self, process):
        self.process = process
        self.pid = self.do("os.getpid()")
        self.map = Path(f"/tmp/perf-{self.pid}.map")

    def name(self, recorder, address, *more):
        return recorder.ask("resolve", self.pid, hex(address), *more)[0]


def _runs(mappings):
    """Merges a map's neighbours, so that two maps that agree page by page become equal."""
    runs = []
    for start, end, perms, offset, device, inode, path in mappings:
        shown = (perms, offset - start if device != "00:00" else 0, device, inode, path)
        if runs and runs[-1][1:] == [start, shown]:
            runs[-1][1] = end
        else:
            runs.append([start, end, shown])
    return [(hex(start), hex(end), *shown) for start, end, shown in runs]


def kernel_map(pid):
    """Reads a process's map through any thread, since a leader that has exited shows none."""
    texts = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/maps"))
    return map_in(next(filter(None, texts), ""))


def map_in(text):
    mappings = []
    for line in text.splitlines():
        span, perms, offset, device, inode, *path = line.split(None, 5)
        start, end = (int(address, 16) for address in span.split("-"))
        mappings.append((start, end, perms, int(offset, 16), device, int(inode), "".join(path)))
    return _runs(mappings)


def our_map(rows):
    fields = ("perms", "offset", "device", "inode", "path")
    return _runs((int(r["start"], 16), int(r["end"], 16), *map(r.get, fields)) for r in rows)
