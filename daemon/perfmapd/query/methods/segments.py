"""Answers `Segments`: the parts of the recording, by which a client can read each sample once.

Neither clock would do for that. The wall clock can be set back, and each boot has its own
monotonic one.
"""

from collections.abc import Iterator

from perfmapd.model.units import BYTE_EVENTS, OFF_CPU
from perfmapd.query.context import Context
from perfmapd.query.rows.profiles import SegmentRow
from perfmapd.query.segment_fields import clock_sync_rows, segment_fields
from perfmapd.query.selection import Selection


def segments(context: Context, selection: Selection) -> Iterator[SegmentRow]:
    for part in selection.parts(context):
        summary = part.segment.summary
        setup = summary.setup
        events = [event for event in setup.events if event not in setup.data_events]
        if setup.wait_source:
            events.append(OFF_CPU)
        if setup.has_map_stacks:
            events += BYTE_EVENTS
        yield {
            **segment_fields(part),
            "number": part.segment.number,
            "run": summary.run,
            "since_ns": max(part.since_ns, summary.started_ns),
            "until_ns": min(part.until_ns, summary.tracked_ns),
            "eras": clock_sync_rows(part),
            "ended": summary.ending is not None,
            "events": events,
        }
