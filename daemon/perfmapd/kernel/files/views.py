"""Finds out which processes see the same files at the same paths, even after they have ended."""

import os
from collections import OrderedDict
from contextlib import suppress
from typing import NamedTuple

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
        self._parents: OrderedDict[int, int] = OrderedDict()

    def note_fork(self, pid: int, parent_pid: int) -> None:
        self._parents.pop(pid, None)
        self._parents[pid] = parent_pid
        if len(self._parents) > _MAX_CHILDREN:
            self._parents.popitem(last=False)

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
