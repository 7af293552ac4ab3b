"""Loads the main extension module, and turns its failures into exceptions."""

import os
from typing import Any

from perfmapd._ffi import ffi, lib

__all__ = ["checked", "ffi", "lib", "owned", "viewed"]


def checked(result: int) -> int:
    """Returns a C function's result, or raises OSError if it is a negative errno."""
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


def owned(pointer: Any, free: Any) -> Any:
    """Ties a new C object's life to that of the Python object returned."""
    if pointer == ffi.NULL:
        raise MemoryError
    return ffi.gc(pointer, free)


def viewed(view_of: Any, owner: Any, view: int, start: int = 0) -> bytes:
    """Copies the array that a *_view function shows."""
    size = ffi.new("size_t *")
    at = view_of(owner, view, size)
    return bytes(ffi.buffer(at, size[0])[start:]) if size[0] else b""
