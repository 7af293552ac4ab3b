"""Adds up one segment's samples by time and by whose they are."""

from perfmapd.native.query.load import Cells
from perfmapd.numbered import Numbered
from perfmapd.query.context import Context
from perfmapd.query.selection import Part
from perfmapd.query.symbolize.stacks import Stacks, wants_data
from perfmapd.query.symbolize.tree_frames import Detail
from perfmapd.store.load_file import Group, Rollup


def roll_up(context: Context, part: Part, step_ns: int) -> Rollup:
    stacks, cells = Stacks(context, Detail(depth=0)), Cells(step_ns)
    groups: Numbered[Group] = Numbered()
    clock_syncs = [(sync.time_ns, sync.wall_offset_ns) for sync in part.segment.summary.clock_syncs]
    for _ in stacks.rounds(part, wants_data(context, part)):
        group_of = [
            groups[thread.event, thread.program, thread.cgroup] for thread in stacks.threads
        ]
        is_timed = [thread.is_timed for thread in stacks.threads]
        cells.add_samples(stacks.builder.samples(), group_of, is_timed, clock_syncs)
    return Rollup(step_ns, groups.items_in_order, cells.take())
