"""Holds a recording to the kernel's own /proc/PID/maps: at once, and again from the directory."""

from contextlib import suppress

import psutil
import pytest

from harness import kernel_map, now, our_map, perfmapctl
from perfmapd import Client
from perfmapd.sources.directory import DirectorySource


def family(pid):
    root = psutil.Process(pid)
    members = []
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                members.append(process.pid)
    return members


def is_exact(rows):
    return bool(rows) and all(row["exact"] for row in rows)


def up_to_date(client, method, *arguments, **options):
    """Asks until the recorder is not behind."""
    while True:
        try:
            rows = list(getattr(client, method)(*arguments, **options))
        except Client.Error as error:
            if "behind" not in str(error):
                raise
        else:
            if not any("behind" in note for note in client.notes):
                return rows


def _shown(runs, address):
    return [run[2:] for run in runs if int(run[0], 16) <= address < int(run[1], 16)]


class Oracle:
    """Compares maps with /proc's.

    With `allows_inexact`, an answer may differ if it says that it is not exact.
    """

    def __init__(self, run, allows_inexact=False):
        self.run, self.allows_inexact = run, allows_inexact
        self.moments = []
        self.inexact = 0

    def _judge(self, rows, truth, pid):
        if self.allows_inexact and not is_exact(rows):
            self.inexact += 1
            return
        if (ours := our_map(rows)) != truth:
            pytest.fail(self._evidence(pid, ours, truth))
        if not is_exact(rows):
            history = perfmapctl(*self.run.where(), "history", pid).stdout
            pytest.fail("inexact, after:\n" + history.rpartition(" loss ")[0][-800:])

    def _evidence(self, pid, ours, truth):
        extra, missing = set(ours) - set(truth), set(truth) - set(ours)
        edges = {int(edge, 16) for run in extra | missing for edge in run[:2]}
        first = min(edge for edge in edges if _shown(ours, edge) != _shown(truth, edge))
        history = perfmapctl(*self.run.where(), "history", pid, hex(first)).stdout
        lines = [f"pid {pid} first differs at {first:#x}", *history.splitlines()[-8:]]
        lines += [f"only ours: {run}" for run in sorted(extra)[:8]]
        return "\n".join(lines + [f"only /proc's: {run}" for run in sorted(missing)[:8]])

    def check(self, *pids):
        """Compares these processes' maps now. They must be quiet meanwhile."""
        with Client(self.run.socket) as client:
            for pid in pids:
                self.moments.append((pid, now(), truth := kernel_map(pid)))
                self._judge(up_to_date(client, "maps", pid), truth, pid)

    def check_again(self):
        """Compares every earlier moment again from the directory, once the recorder has ended."""
        assert self.moments
        for pid, moment, truth in self.moments:
            source = DirectorySource(self.run.state)
            self._judge(list(source.rows("Maps", {"pid": pid, "at": moment})), truth, pid)
            source.close()
