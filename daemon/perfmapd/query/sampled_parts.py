"""Finds where the samples of a selection's event come from."""

from collections.abc import Iterator

from perfmapd.errors import UsageError
from perfmapd.model.units import BYTE_EVENTS, WAIT_EVENTS
from perfmapd.query.context import Context
from perfmapd.query.functions.names import refuse_empty
from perfmapd.query.makers.byte_events import byte_parts
from perfmapd.query.selection import Part, Selection
from perfmapd.query.waits.parts import wait_parts


def sampled_parts(context: Context, selection: Selection) -> Iterator[Part]:
    """Yields the parts of a selection, whether its event was sampled or is worked out."""
    refuse_empty(selection.under)
    if selection.event in WAIT_EVENTS:
        return wait_parts(context, selection)
    if selection.states or selection.idle_threads:
        raise UsageError(
            "--state and --idle-threads are about waiting.\nAdd --wall, or --event off-cpu."
        )
    if selection.event in BYTE_EVENTS:
        return byte_parts(context, selection)
    return selection.parts(context)
