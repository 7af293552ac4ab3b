"""Drops privileges. It is apart from syscalls.py so that the ELF worker starts fast."""

from perfmapd.native._c import checked, lib


def drop_privileges(uid: int, gid: int) -> None:
    """Permanently gives up every capability, and root's identity if the process has it."""
    checked(lib.pm_drop_privileges(uid, gid))
