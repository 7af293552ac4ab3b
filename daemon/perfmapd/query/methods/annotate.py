"""Answers `annotate`: one function's source lines and instructions, with their samples."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from perfmapd.model.frames import KINDS_WITH_SOURCE, FrameKind
from perfmapd.native.elf import Place
from perfmapd.native.query.shares import NO_ROW, NodeSums
from perfmapd.numbered import Numbered
from perfmapd.query.context import Context
from perfmapd.query.emptiness import why_empty
from perfmapd.query.functions.bodies import LARGEST, Bodies, Listed
from perfmapd.query.functions.calls import Calls, Share
from perfmapd.query.functions.names import choose_function, is_called, refuse_empty
from perfmapd.query.functions.runners import Runners
from perfmapd.query.rows.reports import AnnotationRow
from perfmapd.query.sampled_parts import sampled_parts
from perfmapd.query.selection import Selection
from perfmapd.query.symbolize.stacks import Stacks, wants_data
from perfmapd.query.symbolize.tree_frames import CodeLocation, Detail, Frame
from perfmapd.symbols.code.disassembler import Disassembler

_NOWHERE: Place = (None, None, None)
_WHY_NO_CODE = {
    FrameKind.KERNEL: "the kernel's code is not kept",
    FrameKind.JIT: "its bytes were not kept. Those in a jitdump are, while there is room",
    FrameKind.NATIVE: f"its bounds are not known, or it is over {LARGEST >> 20} MiB",
}


class _Function(NamedTuple):
    """One of those that a name means, in one event."""

    event: str
    name: str
    path: str | None
    kind: FrameKind


def annotate(
    context: Context, selection: Selection, function: str, partial: bool | None = None
) -> Iterator[AnnotationRow]:
    refuse_empty(function)
    detail = Detail(lines=True, locations=True, kinds=selection.kinds, under=selection.under)
    stacks, runners = Stacks(context, detail), Runners()
    events: dict[str, NodeSums] = defaultdict(NodeSums)
    for part in sampled_parts(context, selection):
        for _ in stacks.rounds(part, wants_data(context, part)):
            nodes, totals = stacks.builder.nodes(), stacks.builder.totals()
            for event in {stacks.threads[total[0]].event for total in stacks.builder.leaves()}:
                events[event].add(nodes, totals, (t.event == event for t in stacks.threads))
            runners.add(part, stacks)
    if not events:
        context.notes += why_empty(context, selection, is_of_samples=True)
        return
    calls = {event: Calls(stacks.builder.nodes(), sums) for event, sums in sorted(events.items())}
    weights = sum((_weights(stacks.frames, own) for own in calls.values()), Counter())
    if not (sought := choose_function(function, weights, bool(partial), context.notes)):
        return
    names = sorted((name for name in weights if is_called(name, sought)), key=weights.__getitem__)
    with closing(Disassembler()) as disassembler:
        bodies = Bodies(context, disassembler)
        for event, own in calls.items():
            for name in reversed(names):
                labels: dict[_Function, list[int]] = defaultdict(list)
                for label, frame in enumerate(stacks.frames):
                    if name in _names_in(frame):
                        labels[_Function(event, name, frame.path, frame.kind)].append(label)
                for found, its in labels.items():
                    yield from _Annotation(context, found, own, stacks, its, runners).rows(bodies)


def _names_in(frame: Frame) -> list[str]:
    """Lists a frame's function, and those that are inlined there."""
    return [name for name in (frame.name, *(place[0] for place in frame.places)) if name]


def _weights(frames: list[Frame], calls: Calls) -> Counter[str]:
    """Weighs each function roughly: a recursive one may count twice."""
    weights: Counter[str] = Counter()
    for frame, share in zip(frames, calls.shares(calls.labels, len(frames)), strict=True):
        if share.total_period:
            weights.update(dict.fromkeys(_names_in(frame), share.total_count or 1))
    return weights


def _place_in(name: str, host: str | None, places: tuple[Place, ...]) -> Place | None:
    """Gives the place in one function, which is the host's own or one that is inlined in it."""
    if host == name:
        return places[-1] if places else _NOWHERE
    return next((place for place in places if place[0] == name), None)


class _Annotation:
    """The rows of one function."""

    def __init__(
        self,
        context: Context,
        function: _Function,
        calls: Calls,
        stacks: Stacks,
        labels: list[int],
        runners: Runners,
    ) -> None:
        self._context, self._function, self._calls = context, function, calls
        self._frame_count = len(stacks.frames)
        self._frames = {label: stacks.frames[label] for label in labels}
        self._whole = self._shares(dict.fromkeys(labels, 0), 1)[0]
        self._loaded_wall_ns, self._in_container = runners.of(calls, stacks, labels)

    def _shares(self, row_of: dict[int, int], row_count: int) -> list[Share]:
        rows = [row_of.get(label, NO_ROW) for label in range(self._frame_count)]
        return self._calls.shares(self._calls.rows(rows), row_count)

    def rows(self, bodies: Bodies) -> Iterator[AnnotationRow]:
        if self._whole.total_period:
            yield from self._lines()
            if self._function.kind not in KINDS_WITH_SOURCE:
                yield from self._instructions(bodies)

    def _lines(self) -> Iterator[AnnotationRow]:
        name = self._function.name
        lines: Numbered[tuple[str | None, int | None]] = Numbered()
        row_of = {
            label: lines[(_place_in(name, frame.name, frame.places) or _NOWHERE)[1:]]
            for label, frame in self._frames.items()
        }
        shares = dict(zip(lines, self._shares(row_of, len(lines)), strict=True))
        for file, line in sorted(shares, key=lambda key: (key[0] or "", key[1] or 0)):
            if shares[file, line].total_period:
                yield self._row("line", (None, file, line), shares[file, line])
        if list(shares) == [(None, None)]:
            self._context.notes.append(f"{name} has no source lines: none were found for its code")

    def _instructions(self, bodies: Bodies) -> Iterator[AnnotationRow]:
        """Yields each body's, the busiest first, and then the sampled places that are in none."""
        labels_of: dict[CodeLocation, list[int]] = defaultdict(list)
        for label, frame in self._frames.items():
            if frame.location:
                labels_of[frame.location].append(label)
        listings = []
        for listing, addresses in list(bodies.around(set(labels_of), self._function.path or "")):
            starts = [listed.address for listed in listing]
            row_of = {
                label: bisect_right(starts, address) - 1
                for location, address in addresses.items()
                for label in labels_of.pop(location, ())
            }
            if row_of:
                listings.append(list(self._listed(listing, row_of)))
        listings.sort(key=lambda rows: -sum(row["total_share"] for row in rows))
        yield from (row for rows in listings if any(r["total_share"] for r in rows) for row in rows)
        if labels_of:
            yield from self._unlisted(labels_of)

    def _listed(self, listing: list[Listed], row_of: dict[int, int]) -> Iterator[AnnotationRow]:
        host, shares = self._frames[next(iter(row_of))].name, self._shares(row_of, len(listing))
        for (address, code, text, places), share in zip(listing, shares, strict=True):
            place = _place_in(self._function.name, host, places)
            if place or share.total_period:
                row = self._row("instruction", place or _NOWHERE, share)
                row["start"], row["address"] = hex(listing[0].address), hex(address)
                row["bytes"], row["instruction"] = code.hex(), text
                row["inlined"] = places[0][0] if places and places[0] != place else None
                yield row

    def _unlisted(self, labels_of: dict[CodeLocation, list[int]]) -> Iterator[AnnotationRow]:
        function, locations = (
            self._function,
            sorted(labels_of, key=lambda location: location.position),
        )
        row_of = {
            label: row for row, location in enumerate(locations) for label in labels_of[location]
        }
        for location, share in zip(locations, self._shares(row_of, len(locations)), strict=True):
            if share.total_period:
                frame = self._frames[labels_of[location][0]]
                place = _place_in(function.name, frame.name, frame.places) or _NOWHERE
                yield {**self._row("instruction", place, share), "address": hex(location.position)}
        cause = _WHY_NO_CODE.get(function.kind, "it is no code")
        self._context.notes.append(f"{function.name} has addresses with no instruction: {cause}")

    def _row(self, kind: str, place: Place, share: Share) -> AnnotationRow:
        function, whole = self._function, self._whole.total_period
        return {
            "symbol": function.name,
            "path": function.path,
            "frame_kind": function.kind.value,
            "event": function.event,
            "kind": kind,
            "file": place[1],
            "line": place[2],
            "self": share.self_count,
            "total": share.total_count,
            "self_share": share.self_period / whole,
            "total_share": share.total_period / whole,
            "start": None,
            "address": None,
            "bytes": None,
            "instruction": None,
            "inlined": None,
            "loaded_wall_ns": self._loaded_wall_ns,
            "in_container": self._in_container,
        }
