"""Turns (address space, time, address) into a name, or into the reason that there is none."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from perfmapd.model.file_id import FileId
from perfmapd.model.frames import FrameKind, frames_of, function_and_line
from perfmapd.model.mapping import (
    ANONYMOUS,
    EXECUTE,
    SHARED,
    VDSO,
    WRITE,
    Backing,
    Lifetime,
    Mapping,
    is_anonymous,
)
from perfmapd.model.procmaps import format_path
from perfmapd.model.symbols.jit_symbols import ANON_ELF, DUMPS
from perfmapd.model.symbols.symbol_timeline import LookupResult
from perfmapd.native.samples import NO_STACK_IP, Sample
from perfmapd.query.access import KernelAccess
from perfmapd.query.context import Context
from perfmapd.query.processes import Process
from perfmapd.query.symbolize.file_names import FileNames
from perfmapd.query.symbolize.generated import GeneratedCode, RunSymbols
from perfmapd.query.symbolize.kernel_names import KernelNames
from perfmapd.query.symbolize.names import GAP, NO_STACK, NOT_CODE, Name
from perfmapd.query.timeline import Timeline
from perfmapd.store.index import NOT_ELF, VDSO_KEY, Image, image_at
from perfmapd.store.segment import Segment
from perfmapd.symbols import jitdump

NamedFrame = tuple[FrameKind, int, Name]  # with its address

# Looking up an enum's member is slow, and these are needed for each frame.
_KERNEL, _NAMED = FrameKind.KERNEL, FrameKind.NAMED
_NO_JIT_SYMBOL = "it is in no ELF image, and no perf map or jitdump had named it"
_CONTENDED = "its name was changing at about that time, or the line that gave it is ambiguous"
_OVERWRITTEN = "the file was written to while it was mapped"
_STALE = "the code there may have been replaced between that time and its naming"
_UNREAD = "its perf map or jitdump has not been read as far as that time"


def _is_mutable(mapping: Mapping) -> bool:
    return bool(mapping.perms & (WRITE | SHARED)) or mapping.backing is ANONYMOUS


class Namer:
    """Names addresses in one segment.

    What needs the ELF worker is gathered, and filled in by `resolve_pending`.
    """

    def __init__(
        self,
        context: Context,
        segment: Segment,
        with_lines: bool = False,
        with_runtime_lines: bool = False,
    ) -> None:
        self._with_runtime_lines = with_lines or with_runtime_lines
        access = KernelAccess(context.viewer)
        self.kernel = KernelNames(context.recording.directory, segment, access)
        self._context, self._segment, self._with_lines = context, segment, with_lines
        self.files = FileNames(context, with_lines, segment.summary.setup.debug_dirs)
        self._run = RunSymbols(context.recording, segment)
        self._generated: dict[int, GeneratedCode] = {}
        self._images: dict[Backing, list[Image]] = {}
        self._own_names: dict[tuple[Mapping, int], Name] = {}
        self._runtime_names: dict[int, Name] = {}  # by word
        self._jit_names: dict[tuple[object, ...], Name] = {}
        self._renaming_times: dict[int, list[int] | None] = {}  # by process
        # Each name with its candidates, of which it becomes the first with a symbol, or the last.
        self._choices: list[tuple[Name, list[Name]]] = []
        self._mangled: list[Name] = []

    def stack(self, sample: Sample, process: Process | None) -> list[NamedFrame]:
        """Names a sample's frames, leaf first."""
        time_ns = sample.time_ns
        code = self._code_of(process, time_ns)
        return [
            (kind, address, self._of_call(code, call, kind, time_ns))
            for kind, address, call in frames_of(sample.ip, sample.in_kernel, sample.callers)
        ]

    def of_code(self, process: Process, address: int, kind: FrameKind, time_ns: int) -> Name:
        return self._of_call(self._code_of(process, time_ns), address, kind, time_ns)

    def locate(
        self, process: Process | None, call: int, kind: FrameKind, time_ns: int
    ) -> tuple[Name, Mapping | None]:
        """Names an address, and gives the mapping that held it."""
        code = self._code_of(process, time_ns)
        life = code.holder(call, time_ns) if code else None
        return self._of_call(code, call, kind, time_ns), life.mapping if life else None

    def _code_of(self, process: Process | None, time_ns: int) -> Timeline | None:
        # Past what the tracker has seen, the map may be stale.
        is_tracked = time_ns <= self._segment.summary.tracked_ns
        mm_binding = process.mm_binding_at(time_ns) if process and is_tracked else None
        return process.code(mm_binding) if process and mm_binding else None

    def _of_call(self, code: Timeline | None, call: int, kind: FrameKind, time_ns: int) -> Name:
        if kind is _KERNEL:
            return self.kernel.name(call, time_ns)
        if kind is _NAMED:
            return self._runtime_names.get(call) or self._of_runtime(call)
        if code and (life := code.holder(call, time_ns)):
            return self.of_mapped(code, life, call, time_ns)
        if kind is FrameKind.MARKER:
            return GAP
        return NO_STACK if call == NO_STACK_IP else NOT_CODE

    def _of_runtime(self, word: int) -> Name:
        number, line = function_and_line(word)
        name = Name(None, reason="its function was not stored", kind=FrameKind.JIT)
        if function := self._segment.function(number):
            symbol, file, kind = function
            source = "python" if kind is FrameKind.PYTHON else "jvm"
            path = None if kind is FrameKind.JAVA and not file else file
            name = Name(path, symbol, source, kind=kind)
            if kind is FrameKind.JAVA and not symbol:
                name = Name(None, reason="it is an interpreted method that was not read", kind=kind)
            if self._with_runtime_lines and file:
                name.places = ((None, file, line or None),)
        self._runtime_names[word] = name
        return name

    def _generated_in(self, space: int) -> GeneratedCode:
        if space not in self._generated:
            self._generated[space] = GeneratedCode(self._run, space)
        return self._generated[space]

    def as_of_query(self, timeline: Timeline, life: Lifetime, now_ns: int) -> int:
        """Gives the time at which to name JIT code for `resolve`.

        That is now or, if the code has been checked since the query came, the time of that check: a
        buffered jitdump's names hold no later.
        """
        known_ns = self._generated_in(timeline.mm_binding.space).staleness.known_until_ns
        is_recent = known_ns >= max(self._context.asked_ns or now_ns, life.mapping.born_ns)
        return min(known_ns, now_ns) if is_recent else now_ns

    def has_jit_symbols(self, process: Process) -> bool:
        spaces = (mm_binding.space for mm_binding in process.mm_bindings)
        return not self._run.symbol_tables.is_empty and any(map(self._generated_in, spaces))

    def renaming_times(self, process: Process) -> list[int] | None:
        """Lists, sorted, when a process's addresses may change their names.

        It gives None for a process with JIT symbols, whose names may change at any time.
        """
        if (id := process.fact.id) not in self._renaming_times:
            times = {*process.changes(of_code=True), *self.write_times}
            self._renaming_times[id] = None if self.has_jit_symbols(process) else sorted(times)
        return self._renaming_times[id]

    def prepare(self, process: Process, address: int) -> None:
        """Queues the lookups that `changes` needs. Call `resolve_pending` between the two."""
        for mm_binding in process.mm_bindings:
            if self._generated_in(mm_binding.space):
                self._fixed_names(process.code(mm_binding), address)

    def changes(self, process: Process, address: int) -> Iterator[int]:
        """Yields every time at which a JIT symbol may rename an address."""
        for mm_binding in process.mm_bindings:
            if generated := self._generated_in(mm_binding.space):
                names = self._fixed_names(process.code(mm_binding), address)
                if names is None or not all(name.symbol for name in names):
                    yield from generated.changes(address)

    def _fixed_names(self, code: Timeline, address: int) -> list[Name] | None:
        """Lists an address's names in each file that held it, or None if it can be rewritten."""
        mappings = [life.mapping for life in code.holders(address)]
        if any(_is_mutable(mapping) for mapping in mappings):
            return None
        return [self._own_name(mapping, address) for mapping in mappings]

    def _own_name(self, mapping: Mapping, address: int) -> Name:
        """Names an address by its mapping alone, without any JIT symbol."""
        if (own := self._own_names.get((mapping, address))) is None:
            own = self._own_names[mapping, address] = self._look_up(mapping, address)
        return own

    def of_mapped(self, timeline: Timeline, life: Lifetime, address: int, time_ns: int) -> Name:
        """Names an address in a mapping, by its file, an image in memory, or a JIT symbol.

        Which of those has a symbol may not be known until `resolve_pending`.
        """
        if reason := timeline.why_distrust(life, time_ns):
            return Name(None, reason=reason)
        mapping = life.mapping
        if self.write_times and (image := self.image_of(mapping)) and image.written_ns <= time_ns:
            return Name(format_path(mapping.backing.path), reason=_OVERWRITTEN, lacks_copy=True)
        own = self._own_name(mapping, address)
        if (own.symbol and not _is_mutable(mapping)) or self._run.symbol_tables.is_empty:
            return own
        generated = self._generated_in(timeline.mm_binding.space)
        if not generated or not mapping.perms & EXECUTE:
            return own
        jit, in_memory = generated.results(life, address, time_ns)
        is_unread = generated.is_unread(time_ns)
        key = (own, address, jit, in_memory, is_unread)
        if (name := self._jit_names.get(key)) is None:
            name = self._jit_names[key] = replace(own)
            is_mutable = own.is_generated or _is_mutable(mapping)
            if is_unread or jit.is_contended or (jit.is_arriving and in_memory.jit_symbol):
                reason = _UNREAD if is_unread else _STALE if jit.is_stale else _CONTENDED
                unnamed = Name(own.path, reason=reason, is_generated=own.is_generated)
                options = [unnamed] if is_mutable else [own]
            else:
                options = [own, *self._of_image(own, address, in_memory)]
                # A JIT symbol overrides an image in memory, but not what a file holds.
                at = 0 if is_mutable and not jit.is_backdated else len(options)
                options[at:at] = self._of_function(own, address, jit)
            self._choices.append((name, options))
        return name

    def _of_function(self, own: Name, address: int, jit: LookupResult) -> Iterator[Name]:
        if function := jit.jit_symbol:
            symbol = (function.name or b"").decode(errors="backslashreplace")
            source = "jitdump" if function.source in DUMPS else "perf-map"
            name = Name(own.path, symbol, source, is_backdated=jit.is_backdated)
            name.function = function.start, function.size, function.seen_ns
            if self._with_lines and function.detail:
                name.places = ((None, *jitdump.line_at(function.detail, address - function.start)),)
            if symbol.startswith(("_Z", "_R")):
                self._mangled.append(name)
            yield name

    def _of_image(self, own: Name, address: int, result: LookupResult) -> Iterator[Name]:
        if image := result.jit_symbol:
            file, offset = json.loads(image.detail or "")
            is_anon = image.source == ANON_ELF
            path = own.path or "" if is_anon else format_path(image.name or b"")
            offset += address - image.start
            source = "anon-elf" if is_anon else "elf"
            yield self.files.name(file, offset, path, source, result.is_backdated)

    def _look_up(self, mapping: Mapping, address: int) -> Name:
        backing = mapping.backing
        name = Name(path := format_path(backing.path))
        if not mapping.perms & EXECUTE:
            name.reason = "the mapping is not executable, and no global variable is known there"
        elif backing == VDSO and not mapping.start >> 32:
            name.reason = "the vDSO of a 32-bit process is not kept"
        elif is_anonymous(backing):
            name.reason, name.is_generated = f"it is anonymous memory: {_NO_JIT_SYMBOL}", True
        elif backing != VDSO and not backing.inode:
            name.reason = "the kernel put it there, with no symbols"
        elif not (image := self.image_of(mapping)):
            name.reason, name.lacks_copy = "the file was not captured in time", True
        elif image.problem == NOT_ELF:
            name.reason, name.is_generated = _NO_JIT_SYMBOL, True
        elif not image.file:
            name.reason, name.lacks_copy = f"the file was not captured: {image.problem}", True
        else:
            offset = mapping.offset_of(address)
            return self.files.name(image.file, offset, path, "vdso" if backing == VDSO else "elf")
        return name

    def image_of(self, mapping: Mapping) -> Image | None:
        backing = mapping.backing
        if backing not in self._images:
            file = FileId.of(backing)
            images = self._segment.images(VDSO_KEY if backing == VDSO else file.key)
            self._images[backing] = images or self._segment.images(file.format_1_key)
        return image_at(self._images[backing], mapping.reported_ns)

    @cached_property
    def write_times(self) -> set[int]:
        """Gives the times at which mapped files were written to, which ends their names."""
        return self._segment.write_times()

    def resolve_pending(self) -> None:
        """Fills in every name that was waiting for the ELF worker."""
        self.files.resolve_pending()
        if mangled := self._mangled:
            self._mangled = []
            symbols = self._context.elf.demangle([name.symbol or "" for name in mangled])
            for name, symbol in zip(mangled, symbols, strict=True):
                name.symbol = symbol
        while self._choices:
            name, options = self._choices.pop()
            name.become(next((option for option in options if option.symbol), options[-1]))
