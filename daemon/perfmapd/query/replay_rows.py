"""Answers `replay`, with the maps that a journal gives, or with its events."""

import os
import re
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path
from typing import Any

from perfmapd.errors import PerfmapdError
from perfmapd.model.events import PfnsRead
from perfmapd.model.mapping import Mapping
from perfmapd.query.context import Context
from perfmapd.query.methods.memory.maps import mapping_fields
from perfmapd.query.methods.memory.maps import maps as map_of
from perfmapd.query.replay import journal_events, replayed
from perfmapd.query.rows.maps import JournalRow, ReplayedRow
from perfmapd.store.recording import Recording
from perfmapd.symbols.elf import ElfNamer

_ADDRESSES = {"start", "end", "to", "address", "stack_pointer", "heap", "heap_end", "stack_top"}


def maps(
    directory: Path, pids: list[int], at: str | None, note: Callable[[str], None]
) -> Iterator[ReplayedRow]:
    """Yields the maps of these pids or, with none, of every process recorded at that time."""
    with Recording(directory) as original, replayed(original) as scratch, Recording(scratch) as new:
        context = Context(new, ElfNamer())
        is_empty = True
        for pid in pids or _all_pids(context):
            try:
                rows = list(map_of(context, pid, at))
            except PerfmapdError:
                if pids:
                    raise
                continue
            for row in rows:
                is_empty = False
                yield {"pid": pid, **row}
        if is_empty and not pids:
            note("no process had a known map at that time. `perfmapctl ps` shows when each lived")
        for text in original.damage + (context.notes if pids else []):
            note(text)


def _all_pids(context: Context) -> list[int]:
    pids: set[int] = set()
    for segment in context.segments:
        pids.update(fact.pid for fact in segment.processes())
        segment.close()
    return sorted(pids)


def events(directory: Path, pids: list[int], note: Callable[[str], None]) -> Iterator[JournalRow]:
    """Yields the events of these pids, or of all.

    One that is of no process, such as a loss, is always included.
    """
    with Recording(directory) as recording:
        for event in journal_events(recording):
            fields = event._asdict()
            time_ns, pid = fields.pop("time_ns"), fields.pop("pid", None)
            if pids and pid not in (None, *pids):
                continue
            if isinstance(event, PfnsRead) and os.geteuid():  # physical addresses are for root
                del fields["frames"]
            name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(event).__name__).lower()
            yield {"time_ns": time_ns, "pid": pid, "event": name, "fields": _formatted(fields)}
        for text in recording.damage:
            note(text)


def _formatted(fields: dict[str, Any]) -> dict[str, object]:
    return {
        name: hex(value) if name in _ADDRESSES else _as_json(value)
        for name, value in fields.items()
    }


def _as_json(value: Any) -> object:
    if isinstance(value, Mapping):
        return mapping_fields(value)
    if hasattr(value, "_asdict"):
        return _formatted(value._asdict())
    if isinstance(value, list):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.name.lower() if isinstance(value, Enum) else value
