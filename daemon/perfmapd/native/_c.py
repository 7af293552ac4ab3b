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


def viewed(view_of: Any, owner: Any, view: int, start: int = 0) -> bytes:
    """A copy of the array that a *_view function shows."""
    size = ffi.new("size_t *")
    at = view_of(owner, view, size)
    return bytes(ffi.buffer(at, size[0])[start:]) if size[0] else b""
