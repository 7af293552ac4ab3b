"""Fetches debug files from DEBUGINFOD_URLS, through elfutils' client and its cache."""

import os
from functools import cache
from typing import Any

from perfmapd.errors import PerfmapdError

_DECLARATIONS = """
void *debuginfod_begin(void);
int debuginfod_find_debuginfo(void *client, const char *build_id, int size, char **path);
void debuginfod_end(void *client);
"""


@cache
def _load() -> tuple[Any, Any]:
    """Loads the client when it is first needed, since it brings in curl and TLS."""
    from cffi import FFI

    (ffi := FFI()).cdef(_DECLARATIONS)
    try:
        return ffi, ffi.dlopen("libdebuginfod.so.1")
    except OSError:
        raise PerfmapdError(
            "DEBUGINFOD_URLS is set, but its client is missing. Install libdebuginfod1"
        ) from None


def fetch(build_id: bytes) -> int | None:
    """Returns a descriptor of the debug file, or None if no server is set, or none has it."""
    if not os.environ.get("DEBUGINFOD_URLS", "").strip():
        return None
    ffi, lib = _load()
    if (client := lib.debuginfod_begin()) == ffi.NULL:
        return None
    fd: int = lib.debuginfod_find_debuginfo(client, build_id, len(build_id), ffi.NULL)
    lib.debuginfod_end(client)
    return fd if fd >= 0 else None
