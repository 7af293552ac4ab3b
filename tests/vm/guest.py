"""What the tests inside a guest share."""

import os
from pathlib import Path

from harness import NOBODY, as_user, output, rows_of, wait_until
from oracle import up_to_date
from perfmapd import Client

PROGRAMS = Path("/srv/programs")
IS_ARM64 = os.uname().machine == "aarch64"
# fentry came to arm64 in Linux 6.4.
USUAL_HOOKS = "kprobes" if IS_ARM64 and os.uname().release.startswith("6.1.") else "fentry"
SHARES = {"sixty": 0.6, "thirty": 0.3, "ten": 0.1}


def with_hooks(form):
    return os.environ | {"PERFMAPD_PROBE_HOOK": form}


def ask(socket, method, *arguments, **options):
    """Asks with no new process, each of which takes seconds here."""
    with Client(socket) as client:
        return up_to_date(client, method, *arguments, **options)


def status_of(socket):
    with Client(socket) as client:
        return client.status()


def exact_map(socket, pid):
    def rows_if_exact():
        rows = ask(socket, "maps", pid)
        return all(row["exact"] for row in rows) and rows

    return wait_until(rows_if_exact)


def split_shares(weights):
    """Takes pairs of a name and a weight, and gives the shares among programs/split.c's three."""
    sums = dict.fromkeys(SHARES, 0.0)
    for name, weight in weights:
        if name in sums:
            sums[name] += float(weight)
    assert sum(sums.values()), "none of the three was named"
    return {name: weight / sum(sums.values()) for name, weight in sums.items()}


def cycle_cpu_1():
    for state in "01":
        Path("/sys/devices/system/cpu/cpu1/online").write_text(state)


def short_lives_that_nobody_sees(socket):
    """Runs processes that exit, exec and are killed, and returns the names that their user sees."""
    script = "true=/bin/true; $true; /usr/bin/env $true; dash -c 'kill -9 $$' || /bin/echo"
    output(*as_user(NOBODY, "bash", "-c", script), cwd="/")
    ask(socket, "ps")  # which waits until the recorder is not behind
    asking = as_user(NOBODY, "perfmapctl", "--socket", socket, "ps", "--json")
    return sorted(row["comm"] for row in rows_of(output(*asking, cwd="/")))
