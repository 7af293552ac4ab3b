"""The names that are shown for one ELF file's code. It is used only in the worker."""

from bisect import bisect_left
from collections import defaultdict

from perfmapd.native.elf import VARIABLE, Answer, Extent, Symbol
from perfmapd.native.elf_reader import ElfSymbols
from perfmapd.symbols import folding, mangling, namesakes
from perfmapd.symbols.joint_names import joint_name

_LARGEST_FUNCTION = 1 << 30


class ElfNames:
    """Gives the name and the source lines to show for an offset in one file."""

    def __init__(self, symbols: ElfSymbols) -> None:
        self.symbols = symbols
        # These three are by the start of a symbol.
        self._functions: dict[int, list[Symbol]] = {}
        self._by_name: dict[int, dict[str, set[Symbol]]] = {}
        self._names: dict[int, str] = {}
        self._told_apart: dict[Symbol, str] = {}
        self._inlined_names: dict[bytes, str] = {}

    def _name(self, offset: int) -> str | None:
        """Returns the name of the code at a file offset or, with VARIABLE, of a variable."""
        if offset & VARIABLE:
            return mangling.bare(self.symbols.variable(offset - VARIABLE)) or None
        address = self.symbols.address(offset)
        if address is None or not (functions := self._functions_at(address)):
            return None
        if (start := functions[0].start) not in self._names:
            name = joint_name(map(self._name_of, functions))
            self._names[start] = f"{name}@plt" if functions[0].is_stub else name
        return self._names[start] or None

    def answer(self, offset: int, with_lines: bool) -> Answer:
        name = self._name(offset)
        if offset & VARIABLE or (address := self.symbols.address(offset)) is None:
            return Answer(name)
        if not name:
            return Answer(start=self.symbols.function_start(address))
        if not with_lines or len(self._functions_at(address)) > 1:  # folded code has no one place
            return Answer(name)
        places = tuple(self.symbols.places(address, self._name_of_inlined))
        return Answer(name, places, None, bool(places) and self.symbols.lacks_split_unit(address))

    def extent(self, offset: int) -> Extent | None:
        """Gives the bounds of the function at an offset, by its symbol or by the unwind table."""
        if (address := self.symbols.address(offset)) is None:
            return None
        if functions := self._functions_at(address):
            start, size = functions[0].start, functions[0].size
        elif (found := self.symbols.function_start(address)) is not None:
            start, is_beyond = found, lambda at: self.symbols.function_start(at) != found
            size = bisect_left(range(start, start + _LARGEST_FUNCTION), True, key=is_beyond)
        else:
            return None
        return Extent(offset - address + start, start, size) if address < start + size else None

    def _functions_at(self, address: int) -> list[Symbol]:
        if not (symbols := self.symbols.at(address)):
            return []
        if (start := symbols[0].start) not in self._functions:
            self._functions[start] = folding.functions_among(self.symbols, symbols)
        return self._functions[start]

    def _name_of(self, symbol: Symbol) -> str:
        if symbol not in self._told_apart:
            bare = mangling.bare(symbol.name)
            rivals = [s for s in self._namesakes(symbol.name) if s.is_stub == symbol.is_stub]
            shown = {rival for rival in rivals if rival in self._shown_at(rival.start, bare)}
            # Not all that were folded with it need be in the symbol table.
            shown |= self._shown_at(symbol.start, bare)
            if len(shown) == 1:
                return bare
            for namesake, name in namesakes.tell_apart(list(shown)).items():
                self._told_apart.setdefault(namesake, name)
        return self._told_apart[symbol]

    def _shown_at(self, start: int, bare: str) -> set[Symbol]:
        """Gives the functions there that have a name. An alias makes no name ambiguous."""
        if start not in self._by_name:  # thousands may have been folded into one
            self._by_name[start] = defaultdict(set)
            for function in self._functions_at(start):
                self._by_name[start][mangling.bare(function.name)].add(function)
        return self._by_name[start].get(bare, set())

    def _namesakes(self, name: bytes) -> list[Symbol]:
        found = self.symbols.namesakes(name)
        return [s for s in found if s.name == name or mangling.bare(s.name) == mangling.bare(name)]

    def _name_of_inlined(self, name: bytes) -> str:
        """Names an inlined function, with its parameters if the file has another overload."""
        if name not in self._inlined_names:
            rivals = self._namesakes(name) if mangling.is_mangled(name) else []
            own = mangling.signature(name)
            is_overloaded = any(not s.is_stub and mangling.signature(s.name) != own for s in rivals)
            describe = namesakes.with_parameters if is_overloaded else mangling.bare
            self._inlined_names[name] = describe(name)
        return self._inlined_names[name]
