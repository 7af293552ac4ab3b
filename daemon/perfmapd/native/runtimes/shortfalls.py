"""Why a runtime's frames may be missing."""

from enum import IntEnum

from perfmapd.native._c import lib


class Shortfall(IntEnum):
    """Why a sample lacks some or all of its runtime's frames: enum pm_shortfall."""

    NONE = lib.PM_NO_SHORTFALL
    UNKNOWN_VERSION = lib.PM_UNKNOWN_VERSION
    FREE_THREADED = lib.PM_FREE_THREADED
    MET_LATE = lib.PM_MET_LATE
    HALF_BUILT = lib.PM_HALF_BUILT
    UNREADABLE = lib.PM_UNREADABLE
    TOO_MANY_THREADS = lib.PM_TOO_MANY_THREADS
    TOO_DEEP = lib.PM_TOO_DEEP
    NO_ROOM = lib.PM_NO_ROOM
    REPLACED = lib.PM_REPLACED
    ENDED = lib.PM_ENDED
