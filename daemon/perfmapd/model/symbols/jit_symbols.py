"""What a process says, or its memory shows, of code that is in no mapped file."""

from functools import partial
from typing import NamedTuple

from perfmapd.model.mapping import FOREVER

# The sources. The values are stored, by the million, which rules out an enum.
PERF_MAP = 1
REWRITTEN_MAP = 2  # a perf map that was begun again
JITDUMP = 3
UNTIMED_JITDUMP = 4  # its clock is none that we know, so it is timed as a perf map is
ANON_ELF = 5
COPIED_TEXT = 6
IMPORTED_MAP, IMPORTED_DUMP = 7, 8  # nothing says when in its program's life each was made
# These three name nothing. They say what a check of code has found.
ALTERED = 9  # it had changed somewhat, or cannot be checked
OVERWRITTEN = 10  # most of it had changed
STILL = 11  # it had not changed between these times, the later of which is that of its line
CHECKS = (ALTERED, OVERWRITTEN, STILL)
IMAGES = (ANON_ELF, COPIED_TEXT)
DUMPS = (JITDUMP, UNTIMED_JITDUMP, IMPORTED_DUMP)

# A perf map line's interval opens this long before its watcher was woken. That is mostly within
# 100 microseconds of the write.
WAKE_NS = 250_000
COPYING_NS = 100_000_000  # the code of a perf map's line is copied this soon, or not at all
NEAR_NS = 250_000_000  # code is taken to have been as it was found for this long before
MIN_TELLING_SIZE = 16  # less code than this cannot show that memory is the same
LIMIT = 1 << 63  # above every address that a process can map


class JitSymbol(NamedTuple):
    """At some moment between two times, a range came to have a name or, given none, to lack one.

    Copied text's `name` is its file's path. An image's `detail` is JSON: a captured file,
    and the offset in it of `start`. A jitdump's `detail` is its source lines.
    """

    start: int
    size: int
    since_ns: int
    seen_ns: int
    source: int
    name: bytes | None
    detail: str | None = None


# From all seven fields, in about half the constructor's time.
make_jit_symbol = partial(tuple.__new__, JitSymbol)


class JitSymbolTable(NamedTuple):
    """The JIT symbols of one program: a process from a fork or exec to the next exec or exit."""

    id: int
    pid: int
    parent: int | None  # from which it was forked,
    forked_ns: int  # by this time
    since_ns: int
    until_ns: int = FOREVER
    unread_ns: int = FOREVER  # some that it made from here on are missing
    flushed_ns: int = FOREVER  # its jitdump's buffer may hold some that it made after this
    checked_ns: int = 0  # its named code was intact then, but for what CHECKS record


class Share(NamedTuple):
    """A program's executable view of shared memory. What it names there is named for all."""

    symbol_table: int
    object: int  # numbered within the run
    device: int
    inode: int
    start: int
    end: int
    offset: int
    since_ns: int
    until_ns: int = FOREVER
