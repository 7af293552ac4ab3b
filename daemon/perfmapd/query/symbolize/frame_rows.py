"""Turns a named stack into the frames of an answer."""

from perfmapd.model.frames import CUT_MARKER, KINDS_OF_CODE, FrameKind
from perfmapd.native.samples import (
    ENDS_AT_ENTRY,
    ENDS_DEEPER,
    ENDS_FALLBACK,
    ENDS_UNCOPIED,
    ENDS_UNKNOWN,
    NO_STACK_IP,
    Sample,
)
from perfmapd.query.access import KernelAccess
from perfmapd.query.rows.frames import FrameRow
from perfmapd.query.symbolize.frame_filter import shows_truncation
from perfmapd.query.symbolize.names import GAP
from perfmapd.query.symbolize.naming import NamedFrame

TRUNCATED: FrameRow = {"address": None, "symbol": None, "path": "[truncated]", "kind": "native"}
_ENDINGS = {
    ENDS_AT_ENTRY: (False, None),
    ENDS_DEEPER: (True, "too_deep"),
    ENDS_UNCOPIED: (True, "not_copied"),
    ENDS_UNKNOWN: (True, "no_rule"),
    ENDS_FALLBACK: (True, "frame_pointers"),
}


def shown_frames(
    stack: list[NamedFrame], access: KernelAccess, kinds: frozenset[FrameKind]
) -> list[NamedFrame]:
    """Gives the frames that are wanted and may be seen, each with its final kind."""
    frames = [(name.kind_of(kind), address, name) for kind, address, name in stack]
    if not access.is_whole:
        frames = [
            frame for index, frame in enumerate(frames) if access.shows_frame(frame[0], index == 0)
        ]
    if kinds is KINDS_OF_CODE:
        return frames
    wanted = kinds | {FrameKind.MARKER} if shows_truncation(kinds) else kinds
    frames = [frame for frame in frames if frame[0] in wanted]
    # A gap stands only between two frames.
    ends = 0, len(frames) - 1
    return [frame for index, frame in enumerate(frames) if frame[2] is not GAP or index not in ends]


def frame_rows(
    stack: list[NamedFrame], access: KernelAccess, lines: bool, runtime_lines: bool = False
) -> list[FrameRow]:
    frames: list[FrameRow] = []
    is_whole = access.is_whole  # which saves a call for each frame
    for kind, address, name in stack:
        is_named = name.kind is not None
        has_address = address if is_named else address != NO_STACK_IP
        is_shown = has_address and (is_whole or access.shows_address(address, kind))
        frame: FrameRow = {
            "address": hex(address) if is_shown else None,
            "symbol": name.symbol,
            "path": name.path,
            "kind": str(kind),
        }
        if name is GAP:
            frame = TRUNCATED
        elif name.label:
            frame["label"] = name.label
        frames.append(
            {**frame, **name.source_lines()} if lines or (runtime_lines and is_named) else frame
        )
    return frames


def stack_rows(
    sample: Sample,
    stack: list[NamedFrame],
    access: KernelAccess,
    kinds: frozenset[FrameKind],
    lines: bool,
) -> list[FrameRow]:
    """Gives the rows of a stack, leaf first. One that ends early has a last frame that says so."""
    rows = frame_rows(shown_frames(stack, access, kinds), access, lines, runtime_lines=True)
    is_truncated, _ = truncation_of(sample, kinds)
    return [*rows, TRUNCATED] if is_truncated else rows


def truncation_of(sample: Sample, kinds: frozenset[FrameKind]) -> tuple[bool | None, str | None]:
    """Says whether a stack ends early, and why."""
    ending = sample.callers[-2:]
    if not shows_truncation(kinds, CUT_MARKER in ending):
        return False, None
    return _ENDINGS.get(ending[-1] if ending else 0, (None, None))
