"""Reads the fields of a profile's rows, for the exports and for `push`. It needs no numpy."""

from base64 import b64decode

from perfmapd.model.frames import KINDS_WITH_SOURCE, FrameKind
from perfmapd.query.rows.profiles import CodeRow


def packed_bytes(field: bytes | str) -> bytes:
    """Decodes a packed field, which is base64 if it has come through a socket."""
    return b64decode(field) if isinstance(field, str) else field


def binary_of(frame: CodeRow) -> str:
    if (path := frame["path"]) is None:
        return "[unknown]"
    return path.rpartition("/")[2] or "[anonymous]"


def source_of(frame: CodeRow) -> str | None:
    """Gives the source file of a frame of Python or Java, which has no binary."""
    return frame["path"] if frame["kind"] in KINDS_WITH_SOURCE else None


def name_of(frame: CodeRow) -> str:
    """Gives a frame's symbol, or else its label, or else its binary in brackets."""
    if name := frame["symbol"] or frame.get("label"):
        return name
    binary = "[unnamed JIT code]" if frame["kind"] == FrameKind.JIT else binary_of(frame)
    return binary if binary.startswith("[") else f"[{binary}]"
