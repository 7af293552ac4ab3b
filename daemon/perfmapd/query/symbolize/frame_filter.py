"""What keeping only some kinds of frame does to the rest of an answer."""

from collections.abc import Iterator

from perfmapd.model.frames import FrameKind

_UNWOUND = {FrameKind.NATIVE, FrameKind.JIT, FrameKind.JAVA}


def shows_truncation(kinds: frozenset[FrameKind], lacks_python: bool = False) -> bool:
    """Says whether a stack that was cut short should be marked so, given the kinds that are kept.

    A failure to unwind loses no Python frames, unless `lacks_python` says that those were cut too.
    """
    return not kinds.isdisjoint(_UNWOUND) or (lacks_python and FrameKind.PYTHON in kinds)


def note_on_frameless(count: int, kinds: frozenset[FrameKind]) -> Iterator[str]:
    if count:
        names = " or ".join(kind for kind in FrameKind if kind in kinds)
        yield f"samples with no {names} frame are left out: {count}"
