"""Finds out which processes see the same files at the same paths, even after they have ended."""

import os
from contextlib import suppress
from typing import NamedTuple

from perfmapd.model.recent import Recent

_MAX_CHILDREN, _MAX_GENERATIONS = 8192, 8


class View(NamedTuple):
    """What decides which file a path leads to."""

    mount_namespace: int
    root: tuple[int, int]  # device and inode


class ViewHolder(NamedTuple):
    """A live task, and its view."""

    task: int
    view: View


class Views:
    """Remembers recent forks, to find a live relative of a process that has ended."""

    def __init__(self) -> None:
        self._parents: Recent[int, int] = Recent(_MAX_CHILDREN)

    def note_fork(self, pid: int, parent_pid: int) -> None:
        self._parents.put(pid, parent_pid)

    def viewer_for(self, pid: int, tid: int) -> ViewHolder | None:
        """Returns the task itself or, if it has ended, its nearest live ancestor."""
        tasks = [tid, pid]
        while (parent := self._parents.get(tasks[-1])) and len(tasks) < _MAX_GENERATIONS:
            tasks.append(parent)
        for task in dict.fromkeys(tasks):
            with suppress(OSError):
                root, namespace = os.stat(f"/proc/{task}/root"), os.stat(f"/proc/{task}/ns/mnt")
                return ViewHolder(task, View(namespace.st_ino, (root.st_dev, root.st_ino)))
        return None
