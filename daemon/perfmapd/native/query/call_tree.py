"""Turns blocks of samples into a tree of labelled stacks. See native/query/call_tree.c."""

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

from perfmapd.native._c import checked, ffi, lib, owned, viewed
from perfmapd.native.samples import SampleBlock

SKIP: int = lib.PM_SKIP
UNLESS_OUTERMOST: int = lib.PM_UNLESS_OUTERMOST
UNLESS_INNERMOST: int = lib.PM_UNLESS_INNERMOST
SOUGHT: int = lib.PM_SOUGHT
# The kinds of site.
USER_SITE: int = lib.PM_USER_SITE
KERNEL_SITE: int = lib.PM_KERNEL_SITE
FUNCTION_SITE: int = lib.PM_FUNCTION_SITE
MARKER_SITE: int = lib.PM_MARKER_SITE
WHOLE_STACKS = 2**32 - 1

# There are many, so they stay plain tuples.
ThreadKey = tuple[int, int, int]  # pid, tid, event
Site = tuple[int, int, int, int]  # address, pid, kind, is a caller
Total = tuple[int, int, int, int]  # thread, node, count, period
TOTAL = struct.Struct("=2I2Q")
NODE_BYTES: int = ffi.sizeof("struct pm_node")
STACKED_BYTES: int = ffi.sizeof("struct pm_stacked")
_THREAD, _SITE, _PIECE = map(struct.Struct, ("=3I", "=QI2H", "=2Q"))


def _numbers(numbers: Iterable[int]) -> Any:
    return ffi.from_buffer("uint32_t[]", array("I", numbers))


class CallTreeBuilder:
    """Builds a call tree in rounds, in which Python names each sampled address once.

    Each round calls the methods from `fill` to `label_sites`, in order, and then reads.

    The `cuts` of a key are the times, sorted, at which it may come to mean something else. Keys
    may share one list. Back come its pieces that were sampled, each with a time within it.
    """

    def __init__(self, depth: int, seeks: bool) -> None:
        self._c = owned(lib.pm_call_tree_new(depth, seeks), lib.pm_call_tree_free)

    def _view(self, view: int, start: int = 0) -> bytes:
        return viewed(lib.pm_call_tree_view, self._c, view, start)

    def fill(
        self, blocks: Iterator[SampleBlock], since_ns: int, until_ns: int, with_data: bool
    ) -> bool:
        """Takes as many blocks as make a round. False if there were no more samples."""
        lib.pm_call_tree_clear(self._c)
        for block in blocks:
            if checked(lib.pm_call_tree_add(self._c, block.c, since_ns, until_ns, with_data)):
                break
        return bool(self._view(lib.PM_THREADS))

    def threads(self) -> list[ThreadKey]:
        return list(_THREAD.iter_unpack(self._view(lib.PM_THREADS)))

    def cut_threads(self, cuts: Iterable[Sequence[int]]) -> Iterator[tuple[int, int]]:
        return self._cut(lib.pm_call_tree_cut_threads, cuts)

    def label_threads(self, labels: Iterable[int]) -> None:
        checked(lib.pm_call_tree_label_threads(self._c, _numbers(labels)))

    def sites(self) -> list[Site]:
        """Returns the sites of the samples that were not skipped. Only the user's have a pid."""
        return list(_SITE.iter_unpack(self._view(lib.PM_SITES)))

    def cut_sites(self, cuts: Iterable[Sequence[int]]) -> Iterator[tuple[int, int]]:
        return self._cut(lib.pm_call_tree_cut_sites, cuts)

    def label_sites(self, labels: Sequence[Sequence[int]]) -> None:
        """Takes the labels of the frames that each piece stands for, outermost first."""
        bounds, joined = accumulate(map(len, labels), initial=0), chain.from_iterable(labels)
        checked(lib.pm_call_tree_label_sites(self._c, _numbers(bounds), _numbers(joined)))

    def _cut(self, cut: Any, cuts: Iterable[Sequence[int]]) -> Iterator[tuple[int, int]]:
        """Gives each piece's time, and the index of its key."""
        spans, times, lists = array("I"), array("Q"), list(cuts)
        placed: dict[int, tuple[int, int]] = {}
        for own in lists:
            if id(own) not in placed:
                placed[id(own)] = len(times), len(times) + len(own)
                times.extend(own)
            spans.extend(placed[id(own)])
        c_spans = ffi.from_buffer("struct pm_span[]", spans)
        checked(cut(self._c, c_spans, ffi.from_buffer("uint64_t[]", times)))
        return _PIECE.iter_unpack(self._view(lib.PM_PIECES))

    def frameless(self) -> int:
        """Counts the samples of every round so far that were dropped for having no frame left."""
        return int(lib.pm_call_tree_frameless(self._c))

    def nodes(self, known: int = 0) -> bytes:
        """Returns the nodes of every round so far, after the `known` ones: struct pm_node."""
        return self._view(lib.PM_NODES, known * NODE_BYTES)

    def totals(self) -> bytes:
        """Returns the round's totals by thread and node: struct pm_total, which TOTAL unpacks."""
        return self._view(lib.PM_TOTALS)

    def leaves(self) -> Iterator[Total]:
        """Yields the round's totals by thread, with the leaf's label in the place of a node."""
        return TOTAL.iter_unpack(self._view(lib.PM_LEAVES))

    def samples(self) -> bytes:
        """Returns the round's samples in time order: struct pm_stacked."""
        return self._view(lib.PM_STACKED)
