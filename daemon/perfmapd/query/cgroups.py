"""What a cgroup's path says of the systemd unit and the container that a process is in."""

import re
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import PurePosixPath

_MOUNTS = ("/sys/fs/cgroup/unified", "/sys/fs/cgroup")
_UNIT = re.compile(r".+\.(service|scope|socket|mount|swap|slice)")
# Docker, containerd, CRI-O and Podman, with either cgroup driver; then LXC, and systemd-nspawn.
# conmon watches a container from outside it.
_CONTAINER = re.compile(
    r"(?!.*conmon)(?:.*[-:])?([0-9a-f]{64})(?:\.scope)?"
    r"|lxc\.payload\.(.+)|systemd-nspawn@(.+)\.service"
)


def from_root(cgroup: str) -> PurePosixPath:
    """Gives a cgroup's path as /proc/PID/cgroup would.

    The recording may be another machine's, so no mount is consulted.
    """
    path = PurePosixPath("/", cgroup)
    for mount in _MOUNTS:
        if path.is_relative_to(mount):
            return "/" / path.relative_to(mount)
    return path


@lru_cache(maxsize=4096)
def _units(cgroup: str) -> tuple[str, ...]:
    # systemd puts an underscore before a name that could be taken for a controller's file.
    return tuple(part.removeprefix("_") for part in cgroup.split("/") if _UNIT.fullmatch(part))


@lru_cache(maxsize=4096)
def _containers(cgroup: str) -> tuple[str, ...]:
    matches = filter(None, map(_CONTAINER.fullmatch, cgroup.split("/")))
    return tuple(found[found.lastindex or 0] for found in matches)


@lru_cache(maxsize=4096)
def unit_of(cgroup: str | None) -> str | None:
    """Gives the innermost unit: a user's service, and not the user's manager."""
    return next((u for u in reversed(_units(cgroup or "")) if not u.endswith(".slice")), None)


@lru_cache(maxsize=4096)
def container_of(cgroup: str | None) -> str | None:
    return next(reversed(_containers(cgroup or "")), None)


def is_in_unit(cgroup: str, unit: str) -> bool:
    """Says whether a cgroup is in a unit.

    As for systemctl, a name with no suffix is a service's, and it may be a pattern.
    """
    pattern = unit if _UNIT.fullmatch(unit) or unit.endswith("*") else f"{unit}.service"
    return any(fnmatchcase(name, pattern) for name in _units(cgroup))


def is_in_container(cgroup: str, container: str) -> bool:
    """Says whether a cgroup is in a container.

    An id may be shortened, and a name may not. Kubernetes puts its runtime in front.
    """
    sought = container.rpartition("://")[2]
    return any(
        name == sought or (len(name) == 64 and bool(sought) and name.startswith(sought.lower()))
        for name in _containers(cgroup)
    )
