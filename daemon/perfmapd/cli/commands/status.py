"""`perfmapctl status`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.clock import wall_clock
from perfmapd.cli.sources import Source
from perfmapd.cli.table import format_losses, format_size
from perfmapd.escapes import printable
from perfmapd.model.units import IMPORTED_DATA, LOWEST_THRESHOLD_NS
from perfmapd.query.rows.status import StatusRow
from perfmapd.times import SECOND, format_duration

HELP = "is it recording, with what, and what was lost"
EXAMPLES = ["perfmapctl status", "perfmapctl status --json | jq .lost_by_cause"]
_MANY_DAYS, _DAY_NS = 2, 86_400 * SECOND


def add_arguments(parser: ArgumentParser) -> None:
    pass


def ask(arguments: Namespace, source: Source) -> Iterable[StatusRow]:
    return [source.status()]


def _recording(row: StatusRow) -> str:
    if row["paused"]:
        return f"paused, and losing what is sampled: {row['paused']}"
    return "yes" if row["recording"] else "no"


def _disk(row: StatusRow) -> str | None:
    if row["disk_bytes"] is None:
        return None
    age = f", for at most {format_duration(row['max_age_ns'])}" if row["max_age_ns"] else ""
    return f"{format_size(row['disk_bytes'])} of {format_size(row['max_size'])}{age}"


def _forecast(row: StatusRow) -> str | None:
    if row["sample_days"] is None or row["history_days"] is None:
        return None if row["disk_bytes"] is None else "not known until a segment has ended"
    samples, history = (_days(days) for days in (row["sample_days"], row["history_days"]))
    return f"{samples} of samples and {history} of data mappings, at the present rate"


def _days(days: float) -> str:
    return f"{days:,.0f} days" if days >= _MANY_DAYS else format_duration(int(days * _DAY_NS))


def _history(row: StatusRow) -> str:
    own = (f"{wall_clock(u['since_wall_ns'])} for uid {u['uid']}" for u in row["history_by_user"])
    return "; ".join([f"{wall_clock(row['started_wall_ns'])}", *own])


def _data(row: StatusRow) -> str:
    if not row["data_method"]:
        return "off"
    period = row["data_period"] or 1
    rate = f"one fault in {period}" if period > 1 else "every fault"
    physical = "with" if row["records_physical"] else "without"
    is_imported = row["data_method"] == IMPORTED_DATA
    how = "as perf recorded them" if is_imported else f"{row['data_method']}; {rate}"
    return f"{how}; {physical} physical addresses"


def _call_graph(row: StatusRow) -> str:
    if not row["stack_size"]:
        return row["call_graph"]
    return f"{row['call_graph']}, in the top {format_size(row['stack_size'])} of a stack"


def _stacks(row: StatusRow) -> str | None:
    if not row["stack_size"] and not row["complete_stacks"]:
        return None
    return (
        f"{row['complete_stacks']} complete, {row['truncated_stacks']} truncated "
        f"({row['too_deep_stacks']} too deep), {row['fallback_stacks']} by frame pointers instead"
    )


def _python(row: StatusRow) -> str:
    if row["python_problem"]:
        return f"not read: {row['python_problem']}"
    return f"{row['python_stacks']}; lacking frames: {format_losses(row['lost_python_stacks'])}"


def _java(row: StatusRow) -> str:
    return f"{row['java_stacks']}; lacking frames: {format_losses(row['lost_java_stacks'])}"


def _map_stacks(row: StatusRow) -> str:
    if not row["takes_map_stacks"]:
        return "not taken" if row["unmap_hook"] else "not taken: they need the probe"
    return f"{row['map_stacks']}; {row['skipped_map_stacks']} skipped, over a budget"


def _waits(row: StatusRow) -> str:
    if not (threshold_ns := row["wait_threshold_ns"]):
        return "not recorded; see --off-cpu"
    source = "BPF" if row["wait_source"] == "bpf" else "the kernel's switch records"
    text = f"{row['waits']}, by {source}; those under {format_duration(threshold_ns)} are sampled"
    if threshold_ns > LOWEST_THRESHOLD_NS:
        text += f", since the budget has raised that from {format_duration(LOWEST_THRESHOLD_NS)}"
    return text


def show(rows: Iterable[StatusRow], arguments: Namespace, source: Source) -> Iterator[str]:
    (row,) = rows
    rate = f"at {row['frequency']} Hz" if row["frequency"] else f"every {row['period']}"
    lines = {
        "recording": _recording(row),
        "target": f"{row['target']}, on {row['host']}",
        "state directory": row["state_dir"],
        "disk": _disk(row),
        "will hold": _forecast(row),
        "holds from": wall_clock(row["started_wall_ns"]),
        "data mappings from": _history(row),
        "holds up to": wall_clock(row["tracked_wall_ns"]),
        "event": f"{row['event']} {rate}" + ("" if row["samples_kernel"] else ", user code only"),
        "data": _data(row),
        "call graph": _call_graph(row),
        "unmap source": f"{row['unmap_source']}: {row['unmap_reason']}",
        "samples": row["samples"] - row["data_samples"],
        "unwound stacks": _stacks(row),
        "Python stacks": _python(row),
        "Java stacks": _java(row),
        "data samples": row["data_samples"],
        "expired samples": row["expired_samples"],
        "missing samples": row["missing_samples"] or None,
        "map events": row["map_events"],
        "map stacks": _map_stacks(row),
        "waits": _waits(row),
        "processes": row["processes"],
        "crashes": row["crashes"] or None,
        "lost": format_losses(row["lost_by_cause"]),
        "worker failures": format_losses(row["worker_failures"]),
        "stalled now": ", ".join(row["stalled_workers"]) or None,
        "unsecured binaries": row["unsecured_binaries"],
        "unexplained changes": row["unexplained_changes"],
        "JIT functions": row["jit_functions"],
        "skipped JIT records": row["skipped_jit_records"],
        "refused JIT files": row["refused_jit_files"],
    }
    for name, value in lines.items():
        if value is not None:
            yield f"{name:21}{printable(str(value))}"
    for near in row["near_max_map_count"]:
        yield printable(
            f"{'warning':21}pid {near['pid']} ({near['comm']}) has {near['mappings']:,} mappings, "
            f"and vm.max_map_count is {near['limit']:,}"
        )
    for gap in row["gaps"]:
        since_ns, until_ns = gap["since_wall_ns"], gap["until_wall_ns"]
        length = format_duration(max(until_ns - since_ns, 0))
        span = f"{wall_clock(since_ns)} to {wall_clock(until_ns)}"
        extent = f"at {wall_clock(since_ns)}" if since_ns == until_ns else f"{span}, {length}"
        yield f"{'gap':21}{extent}: {gap['cause']}"
