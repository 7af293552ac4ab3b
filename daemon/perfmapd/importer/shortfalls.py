"""Says what an import lacks, and how to get it."""

from collections.abc import Iterator

from perfmapd.importer.binaries import KERNEL, BinaryFinder
from perfmapd.importer.description import Description
from perfmapd.importer.reading import RecordPass
from perfmapd.query.context import Context
from perfmapd.query.dispatch import answer

_NOTABLE_SHARE = 0.01


def shortfalls(
    name: str,
    problem: str | None,
    description: Description,
    reading: RecordPass,
    binaries: BinaryFinder,
) -> Iterator[str]:
    """Yields a note for each thing that the file lacked, or that was not found for it."""
    if problem:
        yield f"warning: {name} is incomplete: {problem}. What it holds was imported"
    if count := reading.lost["malformed"]:
        yield f"warning: {count} records made no sense, and are left out"
    count = reading.lost["sample_ring"] + reading.lost["map_ring"]
    if reading.losses.lost_spans():
        yield (
            f"warning: perf lost {count} records, and some may have told of mappings. From "
            "each loss on, code that was mapped before it has no names. Record again with a "
            "larger -m or a lower -F"
        )
    elif count:
        yield f"warning: perf lost {count} records, all of them samples"
    if missing := sorted(binaries.missing):
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        yield (
            f"no file here has the build id of {', '.join(missing[:3])}{more}, so that code "
            "has no names. Unpack what `perf archive` makes in ~/.debug, and import again"
        )
    if overwritten := sorted(binaries.overwritten):
        yield (
            f"{', '.join(overwritten[:3])} was written to after it had been mapped, so the "
            "earlier code has no names. Record with --buildid-mmap"
        )
    is_listed = description.build_ids or reading.sideband.build_ids
    if binaries.unidentified and not is_listed and not binaries.trusts_paths:
        yield (
            "it has no build ids, so no binary is known to be the one that ran. Record with "
            "--buildid-mmap or, if none has changed since, import with --trust-paths"
        )


def what_has_no_name(context: Context, binaries: BinaryFinder) -> Iterator[str]:
    """Yields a report's own advice: on stripped code, on JIT code and on stacks."""
    rows = list(answer(context, "Report", {"by": "binary"}))
    yield from context.take_notes()
    share = max((row["self_share"] for row in rows if row["path"] == "[kernel]"), default=0)
    if share >= _NOTABLE_SHARE and binaries.unnamed_modules and KERNEL not in binaries.missing:
        yield (
            f"{share:.0%} of the samples are in kernel code with no name, which may be that of "
            "modules. To name those, import on the host that recorded it, before that reboots"
        )
