"""The fields by which a row says which segment it is from, and by which clocks."""

from perfmapd.query.rows.profiles import ClockSyncRow, SegmentFields
from perfmapd.query.selection import Part


def segment_fields(part: Part) -> SegmentFields:
    summary = part.segment.summary
    setup = summary.setup
    return {"host": setup.host, "boot_id": setup.boot_id, "segment_ns": summary.started_ns}


def clock_sync_rows(part: Part) -> list[ClockSyncRow]:
    syncs = part.segment.summary.clock_syncs
    return [{"since_ns": sync.time_ns, "wall_offset_ns": sync.wall_offset_ns} for sync in syncs]
