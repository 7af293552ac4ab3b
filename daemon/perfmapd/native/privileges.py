"""Confines a helper process. It is apart from syscalls.py so that helpers start fast."""

import resource
from contextlib import suppress

from perfmapd.native._c import checked, lib

_NOBODY = 65534
_LIMITS = {
    resource.RLIMIT_DATA: 2 << 30,
    resource.RLIMIT_NOFILE: 16,
    resource.RLIMIT_NPROC: 0,
    resource.RLIMIT_FSIZE: 0,
    resource.RLIMIT_CORE: 0,
}


def drop_privileges(uid: int, gid: int) -> None:
    """Permanently gives up every capability, and root's identity if the process has it."""
    checked(lib.pm_drop_privileges(uid, gid))


def confine() -> None:
    """Leaves a process that parses untrusted data no privileges, and few resources."""
    drop_privileges(_NOBODY, _NOBODY)
    for kind, limit in _LIMITS.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))
