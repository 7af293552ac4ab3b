"""The extension module, and its convention for failure."""

import os
from typing import Any

from perfmapd._ffi import ffi, lib

__all__ = ["checked", "ffi", "lib", "owned"]


def checked(result: int) -> int:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


def owned(pointer: Any, free: Any) -> Any:
    """Tie a new C object's life to that of the Python object returned."""
    if pointer == ffi.NULL:
        raise MemoryError
    return ffi.gc(pointer, free)
