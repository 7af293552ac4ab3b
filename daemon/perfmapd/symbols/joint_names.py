"""The name of code that several functions share."""

from collections.abc import Iterable

_MAX_LISTED = 16


def joint_name(names: Iterable[str]) -> str:
    """Returns a name that lists them all and says that they were folded, or else the only one."""
    listed = sorted(set(names))
    if len(listed) == 1:
        return listed[0]
    if len(listed) > _MAX_LISTED:
        listed[_MAX_LISTED:] = [f"{len(listed) - _MAX_LISTED} more"]
    return " | ".join(listed) + " (folded)"
