"""Answers `maps`: /proc/PID/maps as it was at a time."""

from collections.abc import Iterator

from perfmapd.model.mapping import NO_DEVICE, Backing, Mapping
from perfmapd.model.procmaps import format_device, format_path, format_perms
from perfmapd.query.context import Context
from perfmapd.query.instant import find_instant
from perfmapd.query.rows.maps import BackingFields, MappingFields, MappingRow


def maps(context: Context, pid: int, at: str | None = None) -> Iterator[MappingRow]:
    instant = find_instant(context, pid, at)
    exact = instant.is_exact
    if not (mappings := instant.timeline.mappings_at(instant.time_ns)):
        context.notes.append(f"nothing is known of the map of pid {pid} at that moment")
    for mapping in mappings:
        yield {**mapping_fields(mapping), "exact": exact}


def mapping_fields(mapping: Mapping) -> MappingFields:
    return {
        "start": hex(mapping.start),
        "end": hex(mapping.end),
        "perms": format_perms(mapping.perms),
        "offset": mapping.offset,
        **backing_fields(mapping.backing),
    }


def backing_fields(backing: Backing) -> BackingFields:
    is_known = backing.device != NO_DEVICE
    return {
        "device": format_device(backing.device) if is_known else None,
        "inode": backing.inode if is_known else None,
        "path": format_path(backing.path),
    }
