"""/proc/PID/maps as it was at a time."""

from collections.abc import Iterator

from perfmapd.maps.mapping import NO_DEVICE, Mapping
from perfmapd.maps.procmaps import spell_device, spell_path, spell_perms
from perfmapd.query.context import Context, Row
from perfmapd.query.instant import find_instant


def maps(context: Context, pid: int, at: str | None = None) -> Iterator[Row]:
    instant = find_instant(context, pid, at)
    exact = instant.is_exact
    if not (mappings := instant.timeline.mappings_at(instant.time_ns)):
        context.notes.append(f"nothing is known of the map of pid {pid} at that moment")
    for mapping in mappings:
        yield mapping_fields(mapping) | {"exact": exact}


def mapping_fields(mapping: Mapping) -> Row:
    is_known = mapping.backing.device != NO_DEVICE
    return {
        "start": hex(mapping.start),
        "end": hex(mapping.end),
        "perms": spell_perms(mapping.perms),
        "offset": mapping.offset,
        "device": spell_device(mapping.backing.device) if is_known else None,
        "inode": mapping.backing.inode if is_known else None,
        "path": spell_path(mapping.backing.path),
    }
