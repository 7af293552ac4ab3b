"""Names a JVM's methods, and says since when each has been where it is."""

import re
import time
from contextlib import suppress
from typing import NamedTuple

from perfmapd.model.frames import FrameKind
from perfmapd.native.runtimes.java import Function
from perfmapd.runtimes.java.layout import Layout
from perfmapd.runtimes.java.memory import CorruptError, check
from perfmapd.runtimes.java.reclaiming import Reclaiming
from perfmapd.runtimes.java.streams import line_starts

_HAS_LINES = 1  # among a ConstMethod's flags
_LONGEST_LINE_TABLE = 32768
_MAX_METHODS = 50_000
_ADDRESS_SUFFIX = re.compile(r"\+0x[0-9a-f]+$")  # of a hidden class. It differs in each run
_LEGAL_NAME = re.compile(r"[^\0-\x1f.;\[]+")


class Method(NamedTuple):
    """A method, as read from the JVM."""

    function: Function
    bytecodes: range  # of addresses
    loader: int  # its ClassLoaderData, with which it is unloaded


class _Witness(NamedTuple):
    """The first method that was seen of a class loader. While that lasts, so does the loader."""

    address: int
    method: Method
    since_ns: int


class Methods:
    """One JVM's methods. One that has been freed reads as before, until another takes its place."""

    def __init__(self, layout: Layout, version: int, reclaiming: Reclaiming) -> None:
        self._layout, self._version, self._reclaiming = layout, version, reclaiming
        self._methods: dict[int, Method] = {}
        self._glimpsed: dict[int, Method] = {}
        self._witnesses: dict[int, _Witness | None] = {}  # None where loaders have come and gone

    def forget(self) -> None:
        self._methods.clear()

    def begin_look(self) -> None:
        self._glimpsed.clear()

    def glimpse(self, address: int) -> Method:
        """Gives the method at an address during this look, though it may have been freed."""
        if address not in self._glimpsed:
            self._glimpsed[address] = self._read(address)
        return self._glimpsed[address]

    def at(self, address: int) -> Method:
        """Gives a method that live code refers to. It is kept until `forget`."""
        if address not in self._methods:
            if len(self._methods) >= _MAX_METHODS:
                self._methods.clear()
            self._methods[address] = self._read(address)
        return self._methods[address]

    def since_ns(self, address: int) -> int:
        """Gives the time from which no other method can have been at an address."""
        method, uncollected_ns = self.glimpse(address), self._reclaiming.uncollected_ns
        if len(self._witnesses) >= _MAX_METHODS:
            self._witnesses.clear()
        first = _Witness(address, method, time.monotonic_ns())
        if witness := self._witnesses.setdefault(method.loader, first):
            with suppress(CorruptError):
                if self.glimpse(witness.address) == witness.method:
                    return min(witness.since_ns, uncollected_ns)
            self._witnesses[method.loader] = None
        return uncollected_ns

    def _symbol(self, address: int) -> str:
        layout = self._layout
        size = layout.read("Symbol", address)["_length"]
        text = layout.memory.read(address + layout.offset("Symbol", "_body"), size)
        try:  # Java's own UTF-8 has each half of a surrogate pair apart
            halves = text.decode(errors="surrogatepass").encode("utf-16", "surrogatepass")
            return halves.decode("utf-16", "replace")
        except UnicodeDecodeError:
            raise CorruptError from None

    def _read(self, address: int) -> Method:
        layout, memory = self._layout, self._layout.memory
        check(address % 8 == 0)
        const_address = layout.read("Method", address)["_constMethod"]
        const = layout.read("ConstMethod", const_address)
        pool = layout.read("ConstantPool", const["_constants"])
        holder = layout.read("Klass", pool["_pool_holder"])

        def constant(index: int) -> str:
            check(0 < index < pool["_length"])
            entries = const["_constants"] + layout.size("ConstantPool")
            return self._symbol(memory.word(entries + 8 * index))

        class_name, name = self._symbol(holder["_name"]), constant(const["_name_index"])
        check(_LEGAL_NAME.fullmatch(class_name) and _LEGAL_NAME.fullmatch(name))
        check(constant(const["_signature_index"]).startswith("("))
        file = ""
        # The JVM makes a few methods itself, whose tiny pools have their class's index but no file.
        if 0 < (index := pool["_source_file_name_index"]) < pool["_length"]:
            package, slash, _ = class_name.rpartition("/")
            file = package + slash + constant(index)

        start = const_address + layout.size("ConstMethod")
        bytecodes, lines = range(start, start + const["_code_size"]), []
        if const["_flags" if "_flags" in const else "_flags._flags"] & _HAS_LINES:
            size = const_address + 8 * const["_constMethod_size"] - bytecodes.stop
            table = memory.read(bytecodes.stop, min(size, _LONGEST_LINE_TABLE))
            with suppress(CorruptError):  # which costs only the lines
                lines = line_starts(table, self._version)
        whole_name = f"{_ADDRESS_SUFFIX.sub('', class_name).replace('/', '.')}.{name}"
        function = Function.of(FrameKind.JAVA, whole_name, file, lines)
        return Method(function, bytecodes, holder["_class_loader_data"])
