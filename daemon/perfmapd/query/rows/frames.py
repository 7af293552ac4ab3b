"""An address with its name and its source lines, as every stack has them."""

from typing import NotRequired, TypedDict


class PlaceRow(TypedDict):
    """A function, and a place in its source."""

    symbol: str | None
    file: str | None
    line: int | None


class LineFields(TypedDict, total=False):
    """What `--lines` adds to an address. `inlined` is innermost first."""

    file: str | None
    line: int | None
    inlined: list[PlaceRow]


class NameFields(LineFields):
    """An address and its name. An ordinary user sees no address of the kernel's."""

    address: str | None
    symbol: str | None
    path: str | None


class FrameRow(NameFields):
    """A frame of a sample's stack."""

    kind: str
    label: NotRequired[str]  # of a stripped function
