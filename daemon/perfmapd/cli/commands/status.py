from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.clock import wall_clock
from perfmapd.cli.shell import printable
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Row

HELP = "is it recording, with what, and what was lost"


def add_arguments(parser: ArgumentParser) -> None:
    pass


def ask(arguments: Namespace, source: Source) -> Iterable[Row]:
    return [source.status()]


def spell_losses(by_cause: dict[str, int]) -> str:
    causes = ", ".join(f"{count} {cause}" for cause, count in by_cause.items() if count)
    return f"{sum(by_cause.values())} ({causes})" if causes else "0"


def _data(row: Row) -> str:
    if not row["data_method"]:
        return "off"
    rate = f"one fault in {row['data_period']}" if row["data_period"] > 1 else "every fault"
    physical = "with" if row["records_physical"] else "without"
    return f"{row['data_method']}; {rate}; {physical} physical addresses"


def show(rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]:
    (row,) = rows
    rate = f"at {row['frequency']} Hz" if row["frequency"] else f"every {row['period']}"
    lines = {
        "recording": "yes" if row["recording"] else "no",
        "target": f"{row['target']}, on {row['host']}",
        "state directory": row["state_dir"],
        "holds up to": wall_clock(row, row["tracked_ns"]),
        "event": f"{row['event']} {rate}" + ("" if row["samples_kernel"] else ", user code only"),
        "data": _data(row),
        "call graph": row["call_graph"],
        "unmap source": f"{row['unmap_source']}: {row['unmap_reason']}",
        "samples": row["samples"] - row["data_samples"],
        "data samples": row["data_samples"],
        "map events": row["map_events"],
        "processes": row["processes"],
        "lost": spell_losses(row["lost_by_cause"]),
        "unsecured binaries": row["unsecured_binaries"],
        "unexplained changes": row["unexplained_changes"],
        "JIT functions": row["jit_functions"],
        "skipped JIT records": row["skipped_jit_records"],
        "refused JIT files": row["refused_jit_files"],
    }
    for name, value in lines.items():
        yield f"{name:21}{printable(str(value))}"
