"""The terms in which the ELF worker is asked and answers. `elf_reader` does the reading."""

from typing import NamedTuple

from perfmapd.native._c import lib

Place = tuple[str | None, str | None, int | None]  # an inlined function, its file and its line
# With this bit, an offset is instead the address of a variable, as the file states it.
VARIABLE = 1 << 64
# How much `generated_rules` reads around a site.
CODE_BEFORE: int = lib.PM_CODE_BEFORE
CODE_AFTER: int = lib.PM_CODE_AFTER
LOCAL, GLOBAL, WEAK = range(3)  # a symbol's binding


class Symbol(NamedTuple):
    """A function, or a PLT entry with the name of its target."""

    name: bytes  # mangled, and perhaps with a version
    source: bytes  # the file of a static function, if that is known
    start: int
    size: int
    binding: int
    is_alias: bool  # an ifunc, which has its resolver's address, or an old version
    is_stub: bool


class Skeleton(NamedTuple):
    """A compilation unit whose inlined functions are in a .dwo file."""

    id: int
    folder: str
    file: str


class Extent(NamedTuple):
    """Where a function lies in its file, and at what address the file puts it."""

    offset: int
    address: int
    size: int


class Answer(NamedTuple):
    """What the worker knows of one offset."""

    symbol: str | None = None
    places: tuple[Place, ...] = ()  # innermost first; the last is in `symbol` itself
    start: int | None = None  # of a function with no name, as the file states it
    lacks_split_unit: bool = False  # so `places` has no inlined functions
