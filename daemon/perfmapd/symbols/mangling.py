"""What a symbol's name says of which function it belongs to."""

import re

from perfmapd.native.elf_reader import Demangling, is_deleting_destructor
from perfmapd.symbols.demangling import demangle

# What compilers add to a part or a specialised copy of a function, or to a second name for it.
_PIECE = re.compile(
    rb"\.(cold|part|isra|constprop|specialized|__part|eh|actor|resume|destroy|cleanup"
    rb"|localalias(\.\d+)?(\.lto_priv)?)(\.\d+)?(?=\.|$)"
)
_RUST = re.compile(rb"_R[A-Z]\w+|_ZN.*17(?P<hash>h[0-9a-f]{16})E(?=\.|$)")


def unversioned(name: bytes) -> bytes:
    return name.partition(b"@")[0]


def is_mangled(name: bytes) -> bool:
    return name.startswith(b"_Z") or is_rust(name)


def is_rust(name: bytes) -> bool:
    return bool(_RUST.match(name)) and demangle(name).encode() != name


def rust_hash(name: bytes) -> str | None:
    """Returns what tells a generic's instances apart, in Rust's legacy mangling."""
    found = _RUST.match(name)
    return found["hash"].decode() if found and found["hash"] else None


def bare(name: bytes) -> str:
    """Returns the name as it is shown where it is not ambiguous."""
    return demangle(unversioned(name))


def whole(name: bytes) -> bytes:
    """Returns the symbol of the function that this one is a piece of, or else itself."""
    return _PIECE.sub(b"", unversioned(name))


def signature(name: bytes, detail: Demangling = Demangling.EVERYTHING) -> str:
    """Returns what all the symbols of one source function have in common, such as C1 and C2."""
    if not is_mangled(name):
        return demangle(whole(name))
    if is_rust(name):
        return demangle(name if rust_hash(name) else name.partition(b".")[0], detail)
    return demangle(unversioned(name).partition(b".")[0], detail)


def is_deleting(name: bytes) -> bool:
    """Says whether it is the destructor that calls the ordinary one, and then frees the object."""
    return b"D0" in name and is_deleting_destructor(unversioned(name).partition(b".")[0])
