"""Is it recording, with what, and what was lost."""

from perfmapd.query.context import Context, Row


def status(context: Context) -> Row:
    summary = context.live or context.latest.summary
    totals = summary.totals if context.live else context.latest.totals()
    first = next(context.recording.oldest_first()).summary
    setup = summary.setup
    events = [event for event in setup.events if event not in setup.data_events]
    return {
        "recording": context.is_recording,
        "event": ",".join(events),
        "unmap_source": setup.unmap_source,
        "samples": totals.samples,
        "map_events": totals.map_events,
        "lost": sum(totals.lost.values()),
        "processes": totals.processes,
        "lost_by_cause": totals.lost,
        "unsecured_binaries": totals.unsecured_binaries,
        "unexplained_changes": totals.unexplained_changes,
        "skipped_samples": totals.skipped_samples,
        "jit_functions": totals.jit_functions,
        "skipped_jit_records": totals.skipped_jit_records,
        "refused_jit_files": totals.refused_jit_files,
        "events": events,
        "frequency": setup.frequency,
        "period": setup.period,
        "call_graph": setup.call_graph,
        "samples_kernel": setup.samples_kernel,
        "data_samples": totals.data_samples,
        "data_events": list(setup.data_events),
        "data_method": setup.data_method,
        "data_period": setup.data_period,
        "records_physical": setup.has_physical,
        "unmap_hook": setup.unmap_hook,
        "unmap_reason": setup.unmap_reason,
        "target": setup.target,
        "state_dir": str(context.recording.directory.absolute()),
        "host": setup.host,
        "started_ns": first.started_ns,
        "tracked_ns": summary.tracked_ns,
        "wall_offset_ns": summary.wall_offset_ns,
    }
