"""Finds the pod of a cgroup, from the names that the kubelet gives its log files."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from perfmapd.model.recent import Recent

LOGS = Path("/var/log")
_MAX_REMEMBERED = 20_000
# The systemd driver writes a uid with underscores. A static pod's is a hash.
_POD_IN_CGROUP = re.compile(r"kubepods.*[/-]pod([0-9a-f_-]{32,36})(?:\.slice)?(?:/|:|$)")
_POD_FOLDER = re.compile(r"(?P<namespace>[^_]+)_(?P<pod>[^_]+)_(?P<id>[^_]+)")
_CONTAINER_LOG = re.compile(
    r"(?P<pod>[^_]+)_(?P<namespace>[^_]+)_(?P<container>.+)-(?P<id>[0-9a-f]{64})\.log"
)


class Pod(NamedTuple):
    """Where a process runs. What is not known is empty."""

    container: str = ""
    pod: str = ""
    pod_uid: str = ""
    namespace: str = ""


class Pods:
    """The pods that the node has, and those that it had while this process ran."""

    def __init__(self) -> None:
        self._known: Recent[str, Pod] = Recent(_MAX_REMEMBERED)  # by a container's or a pod's id

    def look(self) -> None:
        for folder, pattern in (("pods", _POD_FOLDER), ("containers", _CONTAINER_LOG)):
            with suppress(OSError):  # it is no node, or that folder is root's alone
                for found in filter(None, map(pattern.fullmatch, os.listdir(LOGS / folder))):
                    names = found.groupdict()
                    id = names.pop("id")
                    self._known.put(id, Pod(**names))

    def of(self, cgroup: str, container_id: str) -> Pod:
        found = _POD_IN_CGROUP.search(cgroup)
        uid = found[1].replace("_", "-") if found else ""
        return (self._known.get(container_id) or self._known.get(uid, Pod()))._replace(pod_uid=uid)
